"""No TPU is at hand. Its path runs on CPU replicas, and is traced under a real `TPUStrategy`."""

import functools
import time
import types

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests import cases
from tests.checkpoints.support import crash, new, plain_fit, rich_sgd_model
from tests.engine import meeting_rows, test_custom_step, test_invariance
from tests.support import assert_close, assert_fits_like_keras, build_on, compiled, mlp
from tfdist.callbacks import Checkpoint
from tfdist.engine.tpu.loop import TpuLoop
from tfdist.internals.graphs import operation_types, tracing
from tfdist.strategies import replicas

X, Y = cases.X, cases.Y


@pytest.fixture
def lockstep(monkeypatch):
    monkeypatch.setattr(replicas, "runs_in_lockstep", lambda _: True)


@pytest.fixture
def under_xla(lockstep, monkeypatch):
    """Compiles each step whole, as a TPU does, and checks that none of its shapes is open."""
    on_core = TpuLoop._on_core

    @tracing()  # A collection between the trace and the call would free the views of variables.
    def compiled_whole(self, seating, *inputs):
        function = tf.function(
            functools.partial(on_core, self, seating), jit_compile=True, autograph=False
        )
        graph = function.get_concrete_function(*inputs).graph
        tensors = [t for op in graph.get_operations() for t in op.outputs]
        assert not [t for t in tensors if t.dtype.is_floating and not t.shape.is_fully_defined()]
        return function(*inputs)

    monkeypatch.setattr(TpuLoop, "_on_core", compiled_whole)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("keras_metrics", marks=pytest.mark.slow),
        "mask_and_weights",
        "regularisers_and_dice",
    ],
)
def test_under_xla_with_static_shapes(under_xla, name):
    assert_fits_like_keras(**cases.CASES[name], on=tfdist.one_device(), micro_batch_size=6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "loss_scale_optimizer",
        "mask_and_weights",
        "layer_metric_and_dice",
        "position_embedding",
        "tensor_left_on_model",
        "synchronized_batch_norm",
    ],
)
def test_masked_cores_count_for_nothing(lockstep, name):
    """The last batch has 5 rows: 4 on one core, 1 on another, and masked copies elsewhere."""
    assert_fits_like_keras(**cases.CASES[name], on=4)


@pytest.mark.parametrize("name", ["rolled", "assigned_in_a_branch"])
def test_rows_that_mix_are_gathered_from_the_real_cores(lockstep, name):
    assert_fits_like_keras(**meeting_rows.CASES[name], on=4)


def test_evaluate_and_predict(lockstep):
    model, reference = (build_on(on, lambda: mlp(metrics=["mae"])) for on in (3, None))
    options = {"batch_size": 16, "verbose": 0}
    assert_close(tfdist.evaluate(model, X, Y, **options), reference.evaluate(X, Y, **options))
    predicted = tfdist.predict(model, X, micro_batch_size=3, **options)
    assert_close(predicted, reference.predict(X, **options))


@pytest.mark.slow
def test_dropout_and_batch_norm_as_on_one_plain_device(monkeypatch):
    expected = test_invariance.train_dropout_cnn(tfdist.one_device("cpu"))
    monkeypatch.setattr(replicas, "runs_in_lockstep", lambda _: True)
    assert_close(test_invariance.train_dropout_cnn(tfdist.mirrored(["cpu:0"])), expected)
    assert_close(test_invariance.train_dropout_cnn(3), test_invariance.train_dropout_cnn(1))


@pytest.mark.slow
def test_resuming(lockstep, tmp_path):
    crash(plain_fit, new(rich_sgd_model), tmp_path, 4)
    assert_close(
        plain_fit(new(rich_sgd_model), Checkpoint(tmp_path)), plain_fit(new(rich_sgd_model))
    )


@pytest.mark.parametrize("call", [tfdist.fit, tfdist.evaluate, tfdist.predict])
def test_a_call_returns_only_once_its_steps_have_run(lockstep, monkeypatch, call):
    """Here too steps run behind Python's back, and `sync_devices` does not wait for them."""
    finished, bind, seen = [], TpuLoop.bind, []

    def slowly(x):
        time.sleep(0.2)
        finished.append(len(x))
        return x

    def bind_behind(self, *arguments):
        run = bind(self, *arguments)

        def behind(*steps):
            finished.clear()
            tf.config.experimental.set_synchronous_execution(False)
            try:
                outputs = run(*steps)
                seen.append(sum(finished))
            finally:
                tf.config.experimental.set_synchronous_execution(True)
            return outputs

        return behind

    monkeypatch.setattr(TpuLoop, "bind", bind_behind)
    monkeypatch.setattr("tfdist.engine.tpu.loop._HOST_OPERATIONS", ())
    monkeypatch.setattr(tf.test.experimental, "sync_devices", lambda: None)
    slow = layers.Lambda(lambda x: tf.reshape(tf.numpy_function(slowly, [x], x.dtype), [-1, 4]))
    model = build_on(1, lambda: compiled(slow, layers.Dense(2)))
    call(model, *[X[:8], Y[:8]][: 1 if call is tfdist.predict else 2], verbose=0)
    assert seen == [8]


def test_what_a_tpu_cannot_take_is_refused(lockstep):
    with pytest.raises(TypeError, match="holds string, which a TPU cannot take"):
        tfdist.predict(build_on(2, mlp), np.array([["a"] * 4]))
    with pytest.raises(ValueError, match="has its own train_step"):
        tfdist.fit(build_on(2, test_custom_step.own_step), X, Y)
    picking = layers.Lambda(lambda x: x + tf.reduce_sum(tf.boolean_mask(x, x > 0)))
    with pytest.raises(ValueError, match="uses Where, which a TPU cannot run"):
        tfdist.fit(build_on(2, lambda: compiled(picking, layers.Dense(2))), X, Y)
    uneven = tfdist.data.from_arrays((X, Y), 16, groups=np.arange(len(X)) ** 2 // 100)
    with pytest.raises(ValueError, match="differ in shape"):
        tfdist.fit(build_on(1, mlp), uneven)


class StandIn:
    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(8)]
        devices = [types.SimpleNamespace(name=name) for name in names]
        return types.SimpleNamespace(
            devices=devices, num_cores=8, num_hosts=1, num_of_cores_per_host=8
        )


def test_a_real_tpu_strategy_gets_static_shapes_and_sums_on_its_cores(monkeypatch, tmp_path):
    def build():
        stack = layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(2)
        return compiled(*stack, optimizer="adam", metrics=["mae"])

    traced, seen = TpuLoop.traced, []

    def only_trace(self, seating, inputs):
        cores = self._strategy.experimental_local_results(self.distributed(inputs[1], 0))
        seen.append((cores, operation_types(traced(self, seating, inputs).graph)))
        return lambda *_: []

    monkeypatch.setattr(TpuLoop, "traced", only_trace)
    model = build_on(tf.distribute.TPUStrategy(StandIn()), build)
    tfdist.fit(model, X, Y, batch_size=32, shuffle=False, verbose=0)

    real = []
    for cores, operations in seen:
        assert {"TPUReplicateMetadata", "CrossReplicaSum"} <= operations and len(cores) == 8
        for seat in zip(*cores, strict=True):
            assert len({tuple(core["data"][0].shape) for core in seat}) == 1
            real += [core["data"][0] for core in seat if core["share"] > 0]
    assert list(map(len, real)) == [4] * 9 + [1]
    assert_close(np.concatenate(real), X, 0)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():  # No tensor was left behind.
        assert tf.summary.should_record_summaries()
