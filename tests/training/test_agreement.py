"""Workers whose data, tables or callbacks differ either agree again or stop with the cause."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import tfdist
from tests.checkpoints.support import X, Y
from tests.checkpoints.test_other_runs import Indexed, looking_up, rows
from tests.support import build_on, compiled, mlp, one_weight, weight_of
from tests.training.test_cluster import rank
from tfdist.strategies.workers import OtherWorkerError
from tfdist.testing import run_on_cluster

pytestmark = pytest.mark.processes


def batches(order):
    return ((X[part], Y[part]) for part in np.array_split(order, 3))


def check_rows_and_tables():
    strategy, own = tfdist.get_strategy(), rank()
    model, part = build_on(strategy, mlp), np.arange(own, len(X), 2)
    slices = tf.data.Dataset.from_tensor_slices((X[part], Y[part]))
    filtered = rows().enumerate().filter(lambda n, _: n % 2 == own).map(lambda _, row: row)
    for data, steps in [
        (slices.shuffle(9).map(lambda x, y: (x + tf.random.normal([]), y)).batch(4), None),
        (filtered.shuffle(9).batch(4), None),
        (filtered.batch(4).repeat(), 2),
        (Indexed(order=np.r_[part, part]), None),
        (batches(part), None),
        (itertools.cycle(batches(part)), 2),
        (tfdist.data.from_arrays((X, Y), 8).map(lambda x, y: (x * (1 + own), y)), None),
    ]:
        with pytest.raises(ValueError, match=r"disagree on the rows of the data.*Do not shard"):
            tfdist.evaluate(model, data, steps=steps, verbose=0)
    classifier = build_on(strategy, lambda: compiled(layers.Dense(1)))
    with pytest.raises(ValueError, match="disagree on class_weight"):
        tfdist.fit(classifier, X, X[:, 0] > 0, class_weight={1: 2 + own})
    with pytest.raises(ValueError, match="disagree on the look-up tables"):
        tfdist.predict(build_on(strategy, lambda: looking_up(own)), np.full((2, 4), 5))

    order = np.random.default_rng(own).permutation(len(X))
    for data in Indexed(order=order), Indexed(noise=1), batches(order), rows().shuffle(22, own):
        data = data.batch(8) if isinstance(data, tf.data.Dataset) else data
        assert len(tfdist.predict(model, data, verbose=0)) == len(X)


def check_assignments():
    strategy, ones = tfdist.get_strategy(), np.ones((4, 1), "float32")

    def run(worker, hook):
        factor = tf.Variable(1.0)
        model = build_on(
            strategy, lambda: one_weight(optimizers.SGD(1.0), loss=lambda _, p: factor * p[:, 0])
        )

        def assign(number, logs=None):
            if number == 1:
                model.set_weights([np.array([[100.0]])])
                factor.assign(2.0)

        own = [callbacks.LambdaCallback(**{hook: assign})] * (rank() == worker)
        tfdist.fit(model, ones, ones, batch_size=2, epochs=3, callbacks=own, verbose=0)
        return weight_of(model)

    assert run(0, "on_epoch_end") == 100 - 2 * 2
    assert run(1, "on_epoch_begin") == 100 - 4 * 2
    assert run(1, "on_train_batch_begin") == 100 - 2


def check_a_caught_error():
    model = build_on(tfdist.get_strategy(), mlp)
    fail = callbacks.LambdaCallback(
        on_train_batch_begin=lambda n, logs: n < rank() * 2 or {}["key"]
    )
    with pytest.raises((KeyError, OtherWorkerError), match="key"):
        tfdist.fit(model, X, Y, batch_size=4, callbacks=[fail] * rank(), verbose=0)
    with pytest.raises(OtherWorkerError, match=r"worker 1 failed with KeyError.*Start all workers"):
        tfdist.fit(model, X, Y, verbose=0)


@pytest.mark.slow
def test_on_two_workers():
    def check():
        check_rows_and_tables()
        check_assignments()
        check_a_caught_error()
        return rank()

    assert run_on_cluster(check) == [0, 1]
