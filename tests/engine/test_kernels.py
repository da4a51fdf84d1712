"""Triton compiles each program without a GPU, and TensorFlow hands the result to XLA."""

import importlib.metadata
import subprocess

import pytest
import tensorflow as tf

from tfdist.engine.kernels import building
from tfdist.engine.kernels.attention import Attention
from tfdist.engine.kernels.recurrent import Recurrence
from tfdist.internals import ptx
from tfdist.machine import cuda_driver

HOPPER = cuda_driver.Architecture(90, 227 * 1024, 87)
SMALL = Recurrence(3, 4, 16).programs()[:1]


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """The list of this machine's GPUs, which starts with one. Nothing has been compiled yet."""
    found = [HOPPER]
    monkeypatch.setattr(cuda_driver, "gpu_architectures", lambda: found)
    monkeypatch.setenv("TFDIST_CACHE_DIR", str(tmp_path))
    for cached in building._building, building._sources:
        cached.cache_clear()
    yield found
    building._building.cache_clear()


def test_xla_fills_in_the_lengths_of_a_kernels_arrays():
    parameters = ", ".join(f".param .u64 copy_param_{at}" for at in range(3))
    kernel = ptx.Kernel("copy", f'.entry copy({parameters})\n{{ .pragma "x"; ret; }}', 0)

    @tf.function(jit_compile=True, autograph=False, input_signature=[tf.TensorSpec([None, 3])])
    def copy(x):
        return ptx.launch(kernel, 1, 32, [x], [tf.zeros(tf.shape(x) * 2, tf.float16)])

    code = copy.experimental_get_compiler_ir(tf.zeros([5, 3]))("hlo")
    (call,) = (line for line in code.splitlines() if "__gpu$xla.gpu.ptx" in line)
    assert "(f16[60]{0}, s32[1]{0}) custom-call(f32[15]{0}" in call


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [HOPPER, cuda_driver.Architecture(86, 99 * 1024, 83)])
def test_every_program_compiles(gpus, gpu):
    gpus[:] = [gpu]
    attention = Attention("bfloat16", 64, 64, True, False, True)
    programs = [*attention.programs(), *Recurrence(4, 8, 64).programs()]
    building.start(programs)
    assert building.obstacle(programs) is None
    assert f".target sm_{gpu.capability}" in building._building(programs[0]).result().ptx


@pytest.mark.slow
def test_a_kernel_is_compiled_once_unless_its_file_is_cut_short(gpus, tmp_path, monkeypatch):
    runs, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    first = building._built(SMALL[0])
    assert (building._built(SMALL[0]), len(runs)) == (first, 1)
    (stored,) = tmp_path.glob("compiled/*.json")
    stored.write_text(stored.read_text()[:100])
    assert (building._built(SMALL[0]), len(runs)) == (first, 2)


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        ([HOPPER._replace(capability=75)], "compute capability 8.0"),
        ([HOPPER, HOPPER._replace(capability=80)], "of one kind"),
        pytest.param([HOPPER._replace(shared_bytes=8)], "shared memory", marks=pytest.mark.slow),
    ],
)
def test_gpus_that_do_not_fit_are_named(gpus, found, reason):
    gpus[:] = found
    assert reason in building.obstacle(SMALL)


def test_without_triton_the_reason_names_the_extra(gpus, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    assert "extra `gpu`" in building.obstacle(SMALL)
