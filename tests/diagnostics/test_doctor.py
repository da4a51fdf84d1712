"""Faults are planted in the doctor's children, through `sitecustomize`."""

import json

import pytest
from packaging.version import Version

from tests.support import ROOT, python
from tfdist.diagnostics import doctor
from tfdist.diagnostics.versions import check_versions
from tfdist.machine import cuda_driver, installation

pytestmark = pytest.mark.processes

FAULTS = """
import os, sys
if "tfdist.diagnostics.checks" in sys.orig_argv:
    import time, tensorflow as tf
    convolve = tf.nn.conv2d
    tf.nn.conv2d = lambda *arguments: convolve(*arguments) + 1
    reduce = tf.distribute.ReductionToOneDevice.batch_reduce_implementation
    tf.distribute.ReductionToOneDevice.batch_reduce_implementation = (
        lambda self, _, *more: reduce(self, tf.distribute.ReduceOp.MEAN, *more)
    )
    import faulthandler, tfdist
    fit = tfdist.fit
    tfdist.fit = lambda model, x, y, **more: os.abort() if len(x) > 8 else fit(model, x, y, **more)
    give_up = lambda: faulthandler.dump_traceback_later(1, exit=True)
    tfdist.multi_worker = lambda: [tfdist.is_chief() and give_up(), time.sleep(99)]
"""


def examine(tmp_path, planted, *flags, **environment):
    (tmp_path / "sitecustomize.py").write_text(planted)
    return python("-m", "tfdist", "doctor", *flags, PYTHONPATH=f"{tmp_path}:{ROOT}", **environment)


@pytest.mark.slow
def test_a_sound_machine():
    result = python("-m", "tfdist", "doctor")
    assert result.returncode == 0 and result.stdout.endswith("This machine can train.\n")
    for check in ("training on 2 replica(s)", "sum between two processes", "computation on CPU:0"):
        assert f"ok       {check}: " in result.stdout


@pytest.mark.slow
def test_each_planted_fault_is_named_and_the_rest_go_on(tmp_path):
    result = examine(tmp_path, FAULTS, "--json", TF_CONFIG="{'cluster': 1}")
    report = json.loads(result.stdout)
    failed = {c["check"]: c["detail"] for c in report["checks"] if c["status"] != "ok" and c["fix"]}
    assert result.returncode == 1 and not report["ok"]
    assert "TF_CONFIG" in failed.pop("cluster")
    assert failed == {
        "computation on CPU:0": "ArithmeticError: a convolution is off by 1",
        "sum on the first device": "ArithmeticError: 3 of 3 sums are wrong",
        "training on 2 replica(s)": "its process was ended by signal 6 (Aborted)",
        "sum between two processes": "no answer in 180 s",
    }


@pytest.mark.parametrize(
    ("module", "detail"),
    [("import time; time.sleep(99)", "no answer in 2 s"), ("import libcudart", "libcudart")],
)
def test_tensorflow_that_does_not_load(tmp_path, module, detail):
    (tmp_path / "keras.py").write_text(module)
    result = examine(tmp_path, "", "--timeout=2")
    assert result.returncode == 1 and detail in result.stdout
    assert "Failed: TensorFlow.\n- TensorFlow: " in result.stdout


def test_the_driver_shared_memory_and_two_builds(monkeypatch):
    monkeypatch.setattr(cuda_driver, "gpu_memory", list)
    monkeypatch.setattr(cuda_driver, "gpus_present", lambda: 4)
    monkeypatch.setattr(installation, "shared_memory_bytes", lambda: 64 << 20)
    monkeypatch.setattr(installation, "versions", lambda: {**SOUND, "tensorflow-cpu": "2.22"})
    statuses = {finding.check: finding.status for finding in doctor._described() if finding.fix}
    assert statuses == {"versions": "warning", "driver": "failed", "shared memory": "warning"}


SOUND = {"keras": "3.16.0", "numpy": "2.5.5", "tensorflow": "2.22.1"}


@pytest.mark.parametrize(
    ("changes", "name", "status", "words"),
    [
        ({"numpy": "2.6.0"}, "numpy", "failed", "-m pip install 'numpy<2.6,>=2.5"),
        ({"keras": "3.12.0"}, "keras", "failed", "-m pip install 'keras>=3.16"),
        ({"keras": None}, "keras", "failed", "-m pip install 'keras>=3.16"),
        ({"tensorflow": None, "tensorflow-cpu": "2.19"}, "tensorflow-cpu", "failed", "-cpu>=2.20"),
        ({"keras-hub": "0.32.0", "tokenizers": "0.23.3"}, "keras-hub", "warning", "-hub>=0.34"),
        ({"keras-hub": "0.34.1", "tokenizers": "1.0.1"}, "tokenizers", "warning", "'tokenizers<1,"),
    ],
)
def test_a_package_that_does_not_fit_is_named_with_its_command(
    monkeypatch, changes, name, status, words
):
    installed = {name: version for name, version in (SOUND | changes).items() if version}
    monkeypatch.setattr(installation, "versions", lambda: installed)
    (finding,) = [each for each in check_versions() if each.status != "ok"]
    assert (finding.check, finding.status) == (name, status) and words in finding.fix


def test_a_python_for_which_there_is_no_tensorflow(monkeypatch):
    monkeypatch.setattr(installation, "versions", lambda: {"numpy": "2.6.0"})
    monkeypatch.setattr(installation, "python_version", lambda: Version("3.15"))
    (finding,) = [each for each in check_versions() if each.status != "ok"]
    assert finding.check == "Python" and "no build for Python 3.15" in finding.detail
    assert "uv venv --seed --python 3.14" in finding.fix
