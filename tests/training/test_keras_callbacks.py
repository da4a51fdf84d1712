import copy
import csv
import gc
import weakref

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import tfdist
from tests.cases import X, Y
from tests.support import assert_close, build_on, compiled, mlp, regression_data
from tfdist.training.events import needs_every_step

OPTIONS = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def recording(events):
    callback = callbacks.Callback()
    for hook in dir(callback):
        if hook.startswith("on_") and not hook.startswith("on_batch"):
            setattr(
                callback,
                hook,
                lambda *a, hook=hook, **k: events.append((hook, copy.deepcopy([*a, *k.values()]))),
            )
    return callback


def test_every_hook_hears_what_it_would_in_keras():
    def run(model, api):
        events = []
        api.fit(
            model, X, Y, validation_data=(X[:9], Y[:9]), callbacks=[recording(events)], **OPTIONS
        )
        api.evaluate(model, X, Y, callbacks=[recording(events)], verbose=0)
        api.predict(model, X, callbacks=[recording(events)], verbose=0)
        return events

    ours = run(build_on(2, lambda: mlp(metrics=["mae"])), tfdist)
    theirs = run(build_on(None, lambda: mlp(metrics=["mae"])), keras.Model)
    assert [hook for hook, _ in ours] == [hook for hook, _ in theirs]
    for logs in (arguments[1] for hook, arguments in ours if hook == "on_epoch_end"):
        assert logs.pop("examples_per_second") > 0
        assert logs.pop("learning_rate") == pytest.approx(0.05)
    assert_close([arguments for _, arguments in ours], [arguments for _, arguments in theirs])


def test_stopping_in_mid_epoch():
    model = build_on(2, mlp)
    stop = callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: setattr(model, "stop_training", step == 2)
    )
    history = tfdist.fit(model, X, Y, callbacks=[stop], **OPTIONS)
    assert (model.optimizer.iterations.numpy(), history.epoch) == (3, [0])


def test_stock_callbacks_write_what_they_do_in_keras(tmp_path):
    def run(model, fit, folder):
        folder.mkdir()
        stock = [
            callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
            callbacks.CSVLogger(folder / "log.csv"),
        ]
        fit(model, X, Y, callbacks=stock, **OPTIONS)
        with open(folder / "log.csv") as file:
            rows = [
                {name: float(value) for name, value in row.items() if value != "NA"}
                for row in csv.DictReader(file)
            ]
        return rows, keras.saving.load_model(folder / "1.keras").get_weights()

    ours = run(build_on(2, mlp), tfdist.fit, tmp_path / "ours")
    assert all(row.pop("examples_per_second") > 0 for row in ours[0])
    assert_close(ours, run(build_on(None, mlp), keras.Model.fit, tmp_path / "theirs"))


def test_only_batch_hooks_leave_the_fast_path(tmp_path):
    class Watching(callbacks.ModelCheckpoint):
        def on_train_batch_begin(self, batch, logs=None):
            pass

    path = tmp_path / "model.keras"
    fast = [
        callbacks.ModelCheckpoint(path),
        callbacks.TensorBoard(tmp_path),
        callbacks.CSVLogger(path),
        callbacks.ReduceLROnPlateau(),
        callbacks.ProgbarLogger(),
        callbacks.LambdaCallback(on_epoch_end=print),
        tfdist.callbacks.Warmup(8),
        tfdist.callbacks.EarlyStopping(),
    ]
    slow = [
        callbacks.ModelCheckpoint(path, save_freq=5),
        callbacks.TensorBoard(tmp_path, update_freq=2),
        callbacks.TerminateOnNaN(),
        Watching(path),
    ]
    assert [each for each in fast + slow if needs_every_step(each, "train")] == slow


def test_progress_bar(capsys):
    history = tfdist.fit(build_on(2, mlp), X, Y, **{**OPTIONS, "verbose": 1})
    shown = capsys.readouterr().out
    assert "Epoch 2/2" in shown and "5/5" in shown
    assert f"loss: {history.history['loss'][-1]:.4f}" in shown


def test_a_second_call_traces_nothing_and_the_model_can_be_freed():
    traces = []

    class Counted(layers.Layer):
        def call(self, x):
            traces.append(1)
            return x

    model = build_on(2, lambda: compiled(Counted(), layers.Dense(2)))
    tfdist.fit(model, X, Y, validation_data=(X, Y), **OPTIONS)
    traces.clear()
    tfdist.fit(model, X[:30], Y[:30], **OPTIONS)
    tfdist.evaluate(model, X, Y, verbose=0)
    assert not traces
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_callbacks_serve_a_k_fold_loop_as_copies_or_reused():
    def folds(callbacks_for_fold):
        for fold in range(2):
            held = np.arange(len(X)) % 2 == fold
            model = build_on(2, mlp)
            tfdist.fit(
                model,
                X[~held],
                Y[~held],
                validation_data=(X[held], Y[held]),
                callbacks=callbacks_for_fold(),
                **OPTIONS,
            )
            yield model.get_weights()

    shared = [tfdist.callbacks.Warmup(4, epochs=1), tfdist.callbacks.EarlyStopping()]
    from_copies = list(folds(lambda: copy.deepcopy(shared)))
    assert_close(list(folds(lambda: shared)), from_copies, atol=0)
    assert_close(list(folds(lambda: copy.deepcopy(shared))), from_copies, atol=0)


def test_a_keras_tuner_search(tmp_path):
    keras_tuner = pytest.importorskip("keras_tuner")

    class Search(keras_tuner.HyperModel):
        def build(self, hp):
            return mlp(keras.optimizers.SGD(hp.Choice("rate", [1e-6, 0.05])))

        def fit(self, hp, model, *data, **options):
            return tfdist.fit(model, *data, **options)

    tuner = keras_tuner.GridSearch(
        Search(),
        "val_loss",
        directory=tmp_path,
        distribution_strategy=tfdist.mirrored(2),
        max_consecutive_failed_trials=1,
    )
    x, _ = regression_data(64)
    ours = [tfdist.callbacks.Warmup(4, epochs=1), tfdist.callbacks.EarlyStopping(patience=2)]
    tuner.search(x, x[:, :2], validation_split=0.25, callbacks=ours, **{**OPTIONS, "epochs": 6})
    assert tuner.get_best_hyperparameters()[0]["rate"] == 0.05


@pytest.mark.slow
def test_a_keras_tuner_search_on_attached_models_finds_what_it_finds_in_keras(tmp_path):
    keras_tuner = pytest.importorskip("keras_tuner")
    x, _ = regression_data(37)

    def search(folder, wrap, strategy=None):
        def build(hp):
            keras.utils.set_random_seed(1)
            return wrap(mlp(keras.optimizers.SGD(hp.Choice("rate", [1e-6, 0.05, 0.01]))))

        tuner = keras_tuner.GridSearch(
            build, "val_loss", directory=tmp_path / folder, distribution_strategy=strategy
        )
        options = {"batch_size": 16, "epochs": 3, "shuffle": False, "verbose": 0}
        tuner.search(x, x[:, :2], validation_split=0.25, **options)
        trials = tuner.oracle.get_best_trials(3)
        found = [(trial.hyperparameters["rate"], trial.score) for trial in trials]
        return found, tuner.get_best_models()[0].predict(x, verbose=0)

    # Stock Keras fails on these batches, which three replicas do not divide.
    found = search("attached", tfdist.attach, tfdist.mirrored(3))
    assert_close(found, search("stock", lambda model: model))
    assert [rate for rate, _ in found[0]] == [0.05, 0.01, 1e-6]
