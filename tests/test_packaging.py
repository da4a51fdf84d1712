"""The package as users get it, away from this folder. It borrows the dependencies that are here."""

import configparser
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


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


@pytest.mark.processes
def test_from_a_wheel_and_from_git(tmp_path):
    source, pip = tmp_path / "source", (sys.executable, "-m", "pip", "--disable-pip-version-check")
    shutil.copytree(ROOT / "tfdist", source / "tfdist", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@invalid commit -m test"):
        run("git", *words.split(), folder=source)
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


def test_a_tpu_gets_every_other_requirement():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    wanted = {
        each for each in config["options"]["install_requires"].split() if each != "tensorflow>=2.20"
    }
    assert wanted < set((ROOT / "requirements-tpu.txt").read_text().splitlines())
