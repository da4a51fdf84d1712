"""The tutorial's script and commands, taken from its page, print what the page shows."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.pages import DOCS, assert_shows, blocks
from tests.support import ROOT

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.processes

PAGE = (DOCS / "tutorial.md").read_text()
SECTIONS = {each.partition("\n")[0]: each for each in re.split(r"^## ", PAGE, flags=re.M)}
_RESULT = re.compile(r"Held-out loss ([\d.]+)")
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": "-1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / "train.py").write_text(dict(blocks(PAGE))["python"])
    return folder


def follow(title, folder):
    """Runs a section's commands, and returns the held-out loss that the last one prints."""
    session = dict(blocks(SECTIONS[title]))["console"]
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        program, *words = shlex.split(command.replace("-- python", f"-- {sys.executable}"))
        result = subprocess.run(
            [sys.executable, *(["-m", program] if program == "tfdist" else []), *words],
            cwd=folder,
            env=os.environ | _ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert bool(result.returncode) == ("--crash" in words), result.stdout
        assert_shows(shown, result.stdout)
    return float(_RESULT.search(result.stdout)[1])


@pytest.fixture(scope="module")
def loss_on_one_device(folder):
    return follow("One device", folder)


@pytest.mark.parametrize(
    ("title", "written"),
    [
        pytest.param("Several devices", "two/model", marks=pytest.mark.slow),
        pytest.param("Two workers", "cluster/model", marks=pytest.mark.slow),
        ("A crash", "crashed/progress.png"),
        pytest.param(
            "A Vertex AI job", "vertex/storage/my-bucket/digits/model", marks=pytest.mark.slow
        ),
    ],
)
def test_each_step_ends_as_one_device_does(title, written, folder, loss_on_one_device):
    assert follow(title, folder) == pytest.approx(loss_on_one_device, abs=2e-4)
    assert (folder / written).exists()
