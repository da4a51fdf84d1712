import math
import types

import keras
import numpy as np
import pytest

import tfdist
from tests.support import assert_replicas_agree, build_on, one_weight, weight_of
from tfdist.callbacks import EarlyStopping, Warmup, early_stopping
from tfdist.training.events import needs_every_step

ONES = np.ones((4, 1), "float32")  # One step an epoch, which lowers the weight by 1.


@pytest.fixture(scope="module")
def shared_model():
    return build_on(3, lambda: one_weight(keras.optimizers.SGD(1.0), metrics=["mae"]))


@pytest.fixture
def run(shared_model):
    def run(scores, *callbacks, **options):
        shared_model.set_weights([np.zeros((1, 1))])
        score = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda e, logs: logs.update(score=scores[e])
        )
        history = tfdist.fit(
            shared_model,
            ONES,
            ONES,
            batch_size=4,
            epochs=len(scores),
            verbose=0,
            callbacks=[score, *callbacks],
            **options,
        )
        assert_replicas_agree(shared_model)
        return len(history.epoch), round(weight_of(shared_model), 4)

    return run


def stopping(**options):
    return EarlyStopping("score", mode="min", **options)


def test_the_best_weights_come_back(run):
    assert run([3, 1, 2, 2, 0], stopping(patience=2)) == (4, -2)
    assert run([3, 1, 2], stopping(patience=2)) == (3, -2)
    assert run([3, 1, 2, 2, 0], stopping(patience=2, restore_best_weights=False)) == (4, -4)
    assert run([3, 2.9, 2.8, 0], stopping(patience=2, min_delta=0.5)) == (3, -1)


def test_nan_is_never_the_best(run):
    assert run([math.nan, 2, 1, math.nan, math.nan, 0], stopping(patience=2)) == (5, -3)


def test_warm_up_uses_no_patience_but_may_hold_the_best_epoch(run):
    # The rates are 1, 4/3, 5/3 and then 2. Only the fourth and fifth epochs count against patience.
    assert run([1, 2, 2, 2, 2, 0], stopping(patience=2), Warmup(2, epochs=3)) == (5, -1)
    assert run([1, 2, 2, 2, 2, 0], Warmup(2, epochs=3), stopping(patience=0)) == (4, -1)


def test_epochs_without_validation_do_not_count(run):
    callback = EarlyStopping("val_mae", mode="min", patience=1)
    assert run([0] * 9, callback, validation_data=(ONES, ONES), validation_freq=2) == (4, -2)


def test_a_missing_monitor_is_an_error(run):
    with pytest.raises(ValueError, match="monitor='val_loss' needs validation"):
        run([0], EarlyStopping())
    with pytest.raises(ValueError, match=r"monitor='val_acc' does not exist.*'val_mae'"):
        run([0], EarlyStopping("val_acc"), validation_data=(ONES, ONES))


ONES = np.ones((4, 1), "float32")


@pytest.mark.parametrize("fit", [tfdist.fit, keras.Sequential.fit])
def test_a_target_and_validation_that_skips_epochs(fit):
    model = one_weight(keras.optimizers.SGD(1.0))  # After epoch n, the validation loss is -n.
    options = {"epochs": 20, "validation_data": (ONES, ONES), "validation_freq": 2, "verbose": 0}
    history = fit(model, ONES, ONES, callbacks=[EarlyStopping(target=-5, min_delta=9)], **options)
    assert len(history.epoch) == 6 and weight_of(model) == -6
    with pytest.raises(ValueError, match="needs validation"):
        fit(model, ONES, ONES, callbacks=[EarlyStopping()], verbose=0)


@pytest.mark.parametrize("fit", [tfdist.fit, keras.Sequential.fit])
def test_a_time_budget_ends_an_epoch(fit, monkeypatch):
    model = one_weight(keras.optimizers.SGD(1.0))
    clock = types.SimpleNamespace(monotonic=lambda: int(model.optimizer.iterations))
    monkeypatch.setattr(early_stopping, "time", clock)
    ones, budget = np.ones((2000, 1)), EarlyStopping("loss", max_seconds=100)
    history = fit(model, ones, ones, batch_size=1, epochs=9, callbacks=[budget], verbose=0)
    assert history.epoch == [0] and 100 <= -weight_of(model) < 1000


def test_a_subclass_with_a_batch_hook_sees_every_step():
    steps = []

    class Watching(EarlyStopping):
        def on_train_batch_end(self, batch, logs=None):
            steps.append(batch)

    with tfdist.one_device().scope():
        model = one_weight(keras.optimizers.SGD(1.0))
    ones = np.ones((50, 1))
    tfdist.fit(model, ones, ones, batch_size=1, callbacks=[Watching("loss")], verbose=0)
    assert steps == list(range(50)) and not needs_every_step(EarlyStopping(), "train")
