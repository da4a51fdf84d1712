"""The folder in which XLA keeps compiled code."""

import os
import shutil
import types

import pytest

from tests.support import ON_GPU, python
from tfdist.machine import compiled_code

SCRIPT = """
import sys, keras, numpy as np, tensorflow as tf, tfdist
from tfdist.machine import compiled_code
from tfdist.machine import cuda_driver
if not cuda_driver.gpu_models():  # The CPU stands in.
    cuda_driver.gpu_models, compiled_code._FOR_A_GPU = lambda: ["a GPU"], "_JIT.pb"
keras.utils.set_random_seed(0)
with tfdist.one_device().scope():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
[tf.constant(each) for each in range(int(sys.argv[1]))]  # As restoring a checkpoint would.
print(tfdist.fit(model, np.ones((8, 3)), np.ones(8), batch_size=4, verbose=0).history)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDIST_CACHE_DIR", str(tmp_path / 'my "cache" \\ folder'))
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1 << 40))
    return tmp_path / 'my "cache" \\ folder' / "compiled"


def flags(gpus=("H200",), in_time=True):
    compiled_code.keep_on_disk(gpus, in_time)
    return os.environ["TF_XLA_FLAGS"]


@pytest.mark.processes
@pytest.mark.slow
def test_a_restart_compiles_nothing_and_a_damaged_file_is_replaced(root):
    def run(tensors):
        return python("-c", SCRIPT, tensors, CUDA_VISIBLE_DEVICES="0" if ON_GPU else "-1")

    first = run(0)
    assert first.returncode == 0, first.stderr
    (entry,) = root.glob("*/*.pb")
    written = entry.stat().st_mtime_ns
    assert run(5).stdout == first.stdout
    assert list(root.glob("*/*.pb")) == [entry] and entry.stat().st_mtime_ns == written

    entry.write_bytes(entry.read_bytes()[:1000])
    assert run(0).stdout == first.stdout and entry.stat().st_size > 1000


def test_each_kind_of_machine_and_setting_has_a_private_folder(root, monkeypatch):
    first = flags()
    assert flags(["H200", "H200"]) == first  # Also in a child, which inherits the flag.
    other_gpu = flags(["T4"])
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    assert len({first, other_gpu, flags()}) == len(list(root.iterdir())) == 3
    assert flags().count("--") == 1 and root.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("own", ["--tf_xla_persistent_cache_directory=", "flags.txt"])
def test_the_users_own_choice_stands(own, root, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", own)
    assert flags() == own and not root.exists()


def test_where_nothing_can_be_kept_the_cause_is_named(root, monkeypatch, caplog):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=0")
    assert flags(in_time=False) == "--tf_xla_auto_jit=0" and "strategy first" in caplog.text
    assert flags(["T4", "H200"]) == "--tf_xla_auto_jit=0" and "several models" in caplog.text
    assert flags().startswith("--tf_xla_auto_jit=0 --")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1 << 20))
    assert flags() == "--tf_xla_auto_jit=0" and "less than 2 GiB free" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: -1)
        assert flags() == "--tf_xla_auto_jit=0" and "another user" in caplog.text
    monkeypatch.setenv("TFDIST_CACHE_DIR", __file__)
    assert flags() == "--tf_xla_auto_jit=0" and "Not a directory" in caplog.text


def test_only_the_newest_of_tfdists_own_gpu_code_stays(root, monkeypatch):
    def write(name, content=b"\x0a\x00\x12\x08tfdist_0\x1a\x01x", time=None):
        (path := root / "0" / f"xla_compile_cache__{name}").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(content)
        os.utime(path, time and (time, time))
        return path

    kept = {write("2_GPU_JIT.pb", time=2), write("3_GPU_JIT.pb"), write("4_GPU_JIT.pb-host.tmp")}
    write("1_GPU_JIT.pb", time=1)
    write("5_CPU_JIT.pb")
    write("6_GPU_JIT.pb", b"\x0a\x00\x12\x08the user\x1a\x01x")
    write("7_GPU_JIT.pb", b"\x0a\x00\x12\x08tfdist_0")
    write("8_GPU_JIT.pb-host.tmp", time=1)
    monkeypatch.setattr(compiled_code, "_MOST_BYTES", 30)
    flags()
    assert set(root.glob("*/*")) == kept
