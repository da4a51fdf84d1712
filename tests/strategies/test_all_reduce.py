"""CPU devices stand in for separate GPUs. NCCL does not run there, so it is really broken."""

import subprocess

import pytest
import tensorflow as tf

import tfdist
from tests.support import assert_fits_like_keras, mlp, regression_data
from tfdist.strategies import all_reduce, replicas

CPUS = ("/device:CPU:0", "/device:CPU:1")


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDIST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(all_reduce, "are_whole_gpus", lambda _: True)
    monkeypatch.setattr(replicas, "are_whole_gpus", lambda _: True)
    monkeypatch.setattr(all_reduce, "_names_in_a_child", list)
    all_reduce.working_method.cache_clear()
    yield
    all_reduce.working_method.cache_clear()


def probe_with(monkeypatch, program):
    monkeypatch.setattr(all_reduce, "_PROBE", "import os, sys, time\n" + program)
    all_reduce.working_method.cache_clear()
    return all_reduce.working_method(CPUS)


@pytest.mark.processes
@pytest.mark.slow
def test_without_nccl_training_goes_on_and_says_so(two_gpus, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    split = "import tfdist; tfdist.virtual_devices(2)"
    monkeypatch.setattr(all_reduce, "_PROBE", split + all_reduce._PROBE)
    assert_fits_like_keras(mlp, *regression_data(), on=tfdist.mirrored(2))
    assert "summed on the first device, which is slower, because summing with NCCL" in caplog.text


def test_a_hang_and_a_crash_fall_back(two_gpus, monkeypatch, caplog):
    monkeypatch.setattr(all_reduce, "_SECONDS_TO_ANSWER", 2)
    program = "time.sleep(60) if sys.argv[1] == 'NCCL' else os.abort()"
    assert probe_with(monkeypatch, program) == all_reduce.HOST
    assert "no answer in 2 s" in caplog.text and "exit code -6" in caplog.text


def test_only_success_is_remembered_and_only_for_the_same_settings(two_gpus, monkeypatch):
    assert probe_with(monkeypatch, "sys.exit(1)") == all_reduce.HOST
    assert probe_with(monkeypatch, "") == all_reduce.NCCL
    assert probe_with(monkeypatch, "sys.exit(1)") == all_reduce.NCCL
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert probe_with(monkeypatch, "sys.exit(1)") == all_reduce.HOST


def test_a_child_that_finds_no_room_proves_nothing(two_gpus, monkeypatch):
    tf.constant(0)
    assert probe_with(monkeypatch, "sys.exit('CUDA_ERROR_OUT_OF_MEMORY')") == all_reduce.NCCL


def test_logical_devices_need_no_trial(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    assert all_reduce.working_method.__wrapped__(CPUS) == all_reduce.FIRST_DEVICE
