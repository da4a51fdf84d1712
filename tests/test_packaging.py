"""The package as users get it, away from this folder."""

import configparser
import os
import re
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT
from tfdist.machine import installation


def run(*command, folder, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env={**os.environ, "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": "-1", **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def repository(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "tfdist", source / "tfdist", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@invalid commit -m test"):
        run("git", *words.split(), folder=source)
    return source


@pytest.mark.processes
@pytest.mark.slow
def test_from_a_wheel_and_from_git(tmp_path):
    """It borrows the dependencies that are here."""
    source, pip = repository(tmp_path), (sys.executable, "-m", "pip", "--disable-pip-version-check")
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(*pip, "wheel", *offline, source, folder=tmp_path)
    origins = {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        run(*pip, "install", *offline, "--no-compile", "--target", name, origin, folder=tmp_path)
        files = [
            {p.relative_to(top) for p in top.glob("tfdist/**/*.py")}
            for top in (tmp_path / name, ROOT)
        ]
        assert files[0] == files[1]
        own = {"folder": tmp_path, "PYTHONPATH": str(tmp_path / name)}
        where = sys.executable, "-c", "import tfdist; print(tfdist.__file__)"
        assert str(tmp_path / name) in run(
            f"{name}/bin/tfdist", "launch", "--workers=1", "--", *where, **own
        )
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    assert "Held-out accuracy" in run(sys.executable, "-m", "recipes.classify", "--epochs=1", **own)


@pytest.mark.slow
@pytest.mark.processes
def test_an_install_without_the_lock_runs_the_readmes_example(tmp_path):
    """It takes today's releases from the package index, as a user does."""
    run(sys.executable, "-m", "venv", "fresh", folder=tmp_path)
    origin = f"git+{repository(tmp_path).as_uri()}"
    run("fresh/bin/python", "-m", "pip", "install", origin, folder=tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    script = example + "print(history.history['val_accuracy'][-1])"
    assert float(run("fresh/bin/python", "-c", script, folder=tmp_path).split()[-1]) > 0.9


def wanted(*extras):
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lists = [config["options.extras_require"][extra] for extra in extras]
    lines = "\n".join([config["options"]["install_requires"], *lists]).splitlines()
    return list(filter(None, lines))


def written(name):
    return [line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")]


def test_a_tpu_gets_every_other_requirement():
    expected = [each.replace("tensorflow>", "tensorflow-tpu>") for each in wanted()]
    assert written("requirements-tpu.txt") == expected


def test_the_lock_pins_all_that_is_wanted_and_holds_no_address():
    locked = {each.name: each for each in map(Requirement, written("requirements.lock"))}
    assert all(re.fullmatch(r"==[\w.]+", str(each.specifier)) for each in locked.values())
    assert "://" not in (ROOT / "requirements.lock").read_text()
    for each in map(Requirement, wanted("dev", "benchmarks")):
        assert str(locked[canonicalize_name(each.name)].specifier)[2:] in each.specifier


def test_make_takes_the_newest_python_that_tensorflow_has():
    assert (ROOT / ".python-version").read_text() == f"{installation.NEWEST_PYTHON}\n"
