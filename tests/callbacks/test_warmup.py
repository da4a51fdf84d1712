import keras
import numpy as np
import pytest
from keras import optimizers

import tfdist
from tests import cases
from tests.support import assert_close, build_on, mlp, one_weight, weight_of
from tfdist.callbacks import Warmup

ONES = np.ones((8, 1), "float32")  # Two steps an epoch, each with a gradient of 1.
OPTIONS = {"batch_size": 4, "verbose": 0}


def steps_taken(optimizer, callbacks, epochs=3, calls=1):
    model, weights = build_on(2, lambda: one_weight(optimizer())), [0.0]
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: weights.append(weight_of(model))
    )
    for _ in range(calls):
        tfdist.fit(model, ONES, ONES, epochs=epochs, callbacks=[*callbacks, watch], **OPTIONS)
    return -np.diff(weights)


@pytest.mark.parametrize(
    ("warmup", "rates"),
    [
        (Warmup(1, epochs=2), [1, 1.75, 2.5, 3.25, 4, 4]),
        (Warmup(1, steps=3), [1, 2, 3, 4, 4, 4]),
        (Warmup(1, epochs=0), [4] * 6),
        (Warmup(1, epochs=1, rule="sqrt"), [1, 1.5, 2, 2, 2, 2]),
        (Warmup(1, steps=3, rule="none"), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Warmup(8), [0.5] * 6),
    ],
)
def test_rates_by_hand(warmup, rates):
    assert steps_taken(lambda: optimizers.SGD(1.0), [warmup]) == pytest.approx(rates)


def test_momentum_is_corrected_inside_the_compiled_loop(each_strategy, caplog):
    model = build_on(each_strategy, lambda: one_weight(optimizers.SGD(0.1, momentum=0.5)))
    history = tfdist.fit(model, ONES, ONES, epochs=3, callbacks=[Warmup(1, steps=3)], **OPTIONS)
    # Goyal's form: the velocity holds plain gradients, and each step applies its own rate.
    velocities = 2 - 0.5 ** np.arange(6)
    assert weight_of(model) == pytest.approx(-0.1 * velocities @ [1, 2, 3, 4, 4, 4])
    assert history.history["learning_rate"] == pytest.approx([0.2, 0.4, 0.4])
    assert "learning_rate 0.1 -> 0.4 over 3 steps" in caplog.text


@pytest.mark.parametrize(
    ("tuned", "scaled"),
    [
        (
            lambda: optimizers.Adam(0.01, epsilon=0.1, use_ema=True, ema_momentum=0.9),
            lambda: optimizers.Adam(
                0.02, 0.9**4, 0.999**4, 0.05, use_ema=True, ema_momentum=0.9**4
            ),
        ),
        (
            lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(0.01, epsilon=0.1)),
            lambda: optimizers.RMSprop(0.02, rho=0.9**4, epsilon=0.05),
        ),
    ],
)
def test_adaptive_optimizers_equal_ones_scaled_by_hand(tuned, scaled, caplog):
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    model, reference = build_on(2, lambda: mlp(tuned())), build_on(None, lambda: mlp(scaled()))
    config = model.optimizer.get_config()
    tfdist.fit(model, cases.X, cases.Y, callbacks=[Warmup(2, epochs=0)], **options)
    reference.fit(cases.X, cases.Y, **options)
    assert_close(model.get_weights(), reference.get_weights())
    assert model.optimizer.get_config() == config
    assert "0.9 -> 0.6561" in caplog.text and "epsilon 0.1 -> 0.05" in caplog.text


def test_plateau_cuts_and_the_ramp_both_apply():
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, mode="max")
    steps = steps_taken(lambda: optimizers.SGD(1.0), [Warmup(1, steps=6), plateau], epochs=4)
    assert steps == pytest.approx(
        np.array([1, 1.5, 2, 2.5, 3, 3.5, 4, 4]) * [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    )


def test_schedules_and_the_ramp_both_apply():
    expected = np.array([1, 2, 3, 4, 4, 4]) * [1, 1, 0.1, 0.1, 0.1, 0.1]
    schedule = optimizers.schedules.PiecewiseConstantDecay([1], [1.0, 0.1])
    assert steps_taken(lambda: optimizers.SGD(schedule), [Warmup(1, steps=3)]) == pytest.approx(
        expected, abs=1e-6
    )
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch else 1.0)
    assert steps_taken(
        lambda: optimizers.SGD(1.0), [Warmup(1, steps=3), scheduler]
    ) == pytest.approx(expected, abs=1e-6)


def test_repeated_calls_continue_the_ramp():
    steps = steps_taken(lambda: optimizers.SGD(1.0), [Warmup(1, steps=3)], epochs=1, calls=3)
    assert steps == pytest.approx([1, 2, 3, 4, 4, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_batch_size": 0}, "base_batch_size=0"),
        ({"epochs": -1}, "epochs=-1"),
        ({"epochs": 2, "steps": 3}, "both given"),
        ({"rule": "cubic"}, "rule='cubic'.*'linear'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Warmup(**{"base_batch_size": 8, **options})


def test_what_it_cannot_do_is_an_error():
    with pytest.raises(ValueError, match="knows no rule for SignDescent"):
        tfdist.fit(
            build_on(1, lambda: mlp(cases.SignDescent(0.1))),
            cases.X,
            cases.Y,
            callbacks=[Warmup(8)],
        )
    with pytest.raises(ValueError, match="needs the length of an epoch"):
        tfdist.fit(build_on(1, mlp), iter([(cases.X, cases.Y)]), callbacks=[Warmup(8)])
    with pytest.raises(RuntimeError, match="Pass it the global one as batch_size="):
        build_on(None, mlp).fit(cases.X, cases.Y, callbacks=[Warmup(8)])


def stock_steps(optimizer, callbacks, replicas, **options):
    model = build_on(replicas, lambda: one_weight(optimizer(), **options))
    history = model.fit(ONES, ONES, epochs=3, callbacks=callbacks, **OPTIONS)
    return model, history.history


@pytest.mark.parametrize("replicas", [None, 2])
def test_under_stock_fit(replicas):
    warmup = Warmup(1, steps=3, batch_size=4)
    model, history = stock_steps(lambda: optimizers.SGD(0.1, momentum=0.5), [warmup], replicas)
    velocities = 2 - 0.5 ** np.arange(6)
    assert weight_of(model) == pytest.approx(-0.1 * velocities @ [1, 2, 3, 4, 4, 4])
    assert history["learning_rate"] == pytest.approx([0.2, 0.4, 0.4])


def test_under_stock_fit_with_schedules_and_several_steps_a_call():
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch else 1.0)
    callbacks = [scheduler, Warmup(1, steps=3, batch_size=4)]
    model, _ = stock_steps(lambda: optimizers.SGD(1.0), callbacks, None, steps_per_execution=2)
    assert weight_of(model) == pytest.approx(-(2 + 2) - 0.1 * 4 * 4)
    schedule = optimizers.schedules.PiecewiseConstantDecay([1], [1.0, 0.1])
    model, _ = stock_steps(lambda: optimizers.SGD(schedule), callbacks[1:], None)
    assert weight_of(model) == pytest.approx(-(1 + 2) - 0.1 * (3 + 4 + 4 + 4))


def test_an_interrupted_stock_fit_leaves_nothing_scaled():
    model = build_on(None, lambda: one_weight(optimizers.SGD(1.0)))
    crash = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(ONES, ONES, callbacks=[Warmup(1, 0, batch_size=4), crash], **OPTIONS)
    model.fit(ONES, ONES, **OPTIONS)
    assert weight_of(model) == pytest.approx(-4 - 4 - 1 - 1)


@pytest.mark.parametrize("fit", [tfdist.fit, keras.Sequential.fit])
def test_adamw_in_either_fit(fit):
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    model = build_on(1, lambda: mlp(optimizers.AdamW(0.01, weight_decay=0.5)))
    reference = build_on(None, lambda: mlp(optimizers.AdamW(0.02, 0.5, 0.9**4, 0.999**4, 5e-8)))
    fit(model, cases.X, cases.Y, callbacks=[Warmup(2, 0, batch_size=8)], **options)
    reference.fit(cases.X, cases.Y, **options)
    assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.parametrize(
    ("warmup", "warning"),
    [
        (Warmup(1, epochs=3), "has 6 steps to go, but this fit has only 4"),
        (Warmup(1, epochs=1, useful_batch_size=3), "past the useful batch size (3)"),
        (Warmup(1, epochs=2), None),
    ],
)
def test_warnings(warmup, warning, caplog):
    steps_taken(lambda: optimizers.SGD(1.0), [warmup], epochs=2)
    warned = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert [warning in each for each in warned] == [True] * bool(warning)
