"""Faults are planted in the doctor's children, through `sitecustomize`."""

import json

import pytest

from tests.support import ROOT, python
from tfdist import cuda_driver, installation
from tfdist.diagnostics import doctor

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
    tfdist.multi_worker = lambda: [faulthandler.dump_traceback_later(1, exit=True), time.sleep(99)]
"""


def examine(tmp_path, planted, *flags, **environment):
    (tmp_path / "sitecustomize.py").write_text(planted)
    return python("-m", "tfdist", "doctor", *flags, PYTHONPATH=f"{tmp_path}:{ROOT}", **environment)


def test_a_sound_machine():
    result = python("-m", "tfdist", "doctor")
    assert result.returncode == 0 and result.stdout.endswith("This machine can train.\n")
    for check in ("training on 2 replica(s)", "sum between two processes", "computation on CPU:0"):
        assert f"ok       {check}: " in result.stdout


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
    monkeypatch.setattr(installation, "versions", lambda: {"tensorflow": 1, "tensorflow-cpu": 2})
    statuses = {finding.check: finding.status for finding in doctor._described() if finding.fix}
    assert statuses == {"versions": "warning", "driver": "failed", "shared memory": "warning"}
