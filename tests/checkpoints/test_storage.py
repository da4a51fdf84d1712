"""What is refused, what is written, and what survives damage."""

import itertools
import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from tests.checkpoints.support import (
    At,
    X,
    Y,
    contents,
    crash,
    new,
    plain_fit,
    rewinder,
    rich_fit,
    rich_sgd_model,
)
from tests.support import assert_close, compiled, mlp, one_weight, weight_of
from tfdist.callbacks import Checkpoint, Warmup
from tfdist.checkpoints import file_format, manager
from tfdist.checkpoints.series import Series


def scaled_loss(factor):
    return lambda y, prediction: factor * (y - prediction) ** 2


def base(units=6, activation="tanh", regularizer=None, rate=0.05, momentum=0.9, **options):
    stack = layers.Dense(units, activation, kernel_regularizer=regularizer), layers.Dense(2)
    options.setdefault("loss", scaled_loss(1))
    options.setdefault("optimizer", optimizers.SGD(rate, momentum))
    return compiled(*stack, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    plain_fit(new(base, 1), Checkpoint(folder))
    return folder


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"rate": 0.1}, {}, "learning_rate was 0.05 and is now 0.1"),
        ({"momentum": 0.5}, {}, "momentum was 0.9 and is now 0.5"),
        ({"optimizer": "adam"}, {}, "the optimizer was SGD and is now Adam"),
        ({"units": 7}, {}, "units of layer 2 was 6 and is now 7"),
        ({"activation": "relu"}, {}, "activation of layer 2 was tanh"),
        ({"regularizer": "l2"}, {}, r"kernel_regularizer .* L2\(l2=0.01"),
        ({"loss": "mae"}, {}, "loss 0 was <lambda> and is now mae"),
        ({"loss": scaled_loss(2)}, {}, "factor of loss 0 was 1"),
        ({"metrics": ["mae"]}, {}, "metric count"),
        ({}, {"seed": 5}, "seed was 1 and is now 5"),
        ({}, {"y": Y[::-1]}, "the content of the data"),
        ({}, {"validation_split": 0.2}, "number of rows in the data was 22"),
        ({}, {"shuffle": False}, "shuffling"),
    ],
)
def test_another_run_is_refused(stored, model, options, message):
    before = contents(stored)
    with pytest.raises(ValueError, match=f"of another run: .*{message}.*if_different='new'"):
        plain_fit(new(lambda: base(**model), 1), Checkpoint(stored), **options)
    assert contents(stored) == before


def test_starting_afresh_beside_it(stored, caplog):
    before = contents(stored)
    expected = plain_fit(new(base, 1), Warmup(4))
    for more in ([], [At(0)]):
        beside = Checkpoint(stored, if_different="new")
        assert_close(plain_fit(new(base, 1), Warmup(4), beside, *more), expected, 1e-6)
    assert contents(stored) == before and len(list(stored.glob("run-*/*"))) == 1


def test_damage_anywhere_is_noticed(tmp_path):
    state = {"a": [np.arange(3, dtype="int8"), np.float16(2), (1, {"b"})], 5: np.ones((0, 2))}
    file_format.write(path := str(tmp_path / "a [1]"), state)
    assert repr(file_format.read(path)) == repr(state | {5: np.ones((0, 2))})
    whole = Path(path).read_bytes()
    for at in range(0, len(whole), 3):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            Path(path).write_bytes(content)
            with pytest.raises(file_format.DamagedError):
                file_format.read(path)


def test_the_one_before_a_damaged_one_is_used_and_other_files_stay(tmp_path, caplog):
    rewind = rewinder(new(mlp, 1))
    expected = plain_fit(rewind())
    others = {"notes.txt", "phase1.000001.tfdist.bak", "phase1.1.tfdist", "model.keras"}
    for name in others:
        (tmp_path / name).touch()
    crash(plain_fit, rewind(), tmp_path, 5)
    assert set(contents(tmp_path)) == others | {"phase1.000004.tfdist", "phase1.000005.tfdist"}
    os.truncate(tmp_path / "phase1.000005.tfdist", 2000)
    assert_close(plain_fit(rewind(), Checkpoint(tmp_path)), expected, 0)
    assert "000005.tfdist is incomplete or damaged" in caplog.text and "2, step 1" in caplog.text

    for path in tmp_path.glob("phase1.00000?.tfdist"):
        os.truncate(path, 2000)
    with pytest.raises(ValueError, match="Every checkpoint of this run is damaged"):
        plain_fit(rewind(), Checkpoint(tmp_path))
    assert others < set(contents(tmp_path))


def test_a_loss_that_is_not_finite_replaces_nothing(tmp_path, caplog):
    x = np.ones((8, 1))
    x[5] = np.inf
    options = {"x": x, "y": x, "batch_size": 1, "shuffle": False}
    plain_fit(new(lambda: one_weight(optimizers.SGD(1.0)), 1), Checkpoint(tmp_path, 1), **options)
    assert caplog.text.count("the loss or a weight is not finite") == 1
    crash(
        plain_fit, model := new(lambda: one_weight(optimizers.SGD(1.0)), 1), tmp_path, 5, **options
    )
    assert weight_of(model) == -5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs a device that is full.")
def test_a_full_disk_costs_neither_the_run_nor_a_checkpoint(tmp_path, caplog):
    (tmp_path / "phase1.000001.tfdist").touch()  # Its first save was cut short.
    write, saves = file_format.write, itertools.count()

    def write_once(path, state):
        """Saves run behind the training, so the disk fills after a save, not at a step."""
        write("/dev/full" if next(saves) else path, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_format, "write", write_once)
        result = plain_fit(new(mlp, 1), Checkpoint(tmp_path, 3))
    assert "No space left on device" in caplog.text and len(contents(tmp_path)) == 1
    assert_close(plain_fit(new(mlp, 1), Checkpoint(tmp_path), At(2)), result, 1e-6)


def test_two_runs_do_not_write_over_each_other(tmp_path):
    first, second = Series(str(tmp_path), "phase1"), Series(str(tmp_path), "phase1")
    first.add({"run": 1})
    with pytest.raises(FileExistsError, match="another run"):
        second.add({"run": 2})
    assert second.read_latest() == {"run": 1}


def test_saving_by_time_is_on_by_default_and_remote_folders_work(tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "_MOST_SECONDS", 0)
    folder = f"ram://{tmp_path.name}"
    with pytest.raises(ZeroDivisionError):
        plain_fit(new(mlp, 1), Checkpoint(folder), At(5, lambda: 1 / 0))
    assert_close(plain_fit(new(mlp, 1), Checkpoint(folder), At(0)), plain_fit(new(mlp, 1)), 1e-6)


FORMAT_1 = Path(__file__).parent / "format1"


def test_a_stored_checkpoint_of_format_1_opens(tmp_path, caplog):
    """It was stopped at step 4. Neither it nor `weights.json` may ever be written anew."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    stored = file_format.read(str(tmp_path / "phase1.000004.tfdist"))
    model = new(rich_sgd_model)
    crash(rich_fit, model, tmp_path, 4)
    weights = json.loads((FORMAT_1 / "weights.json").read_text())
    assert_close(model.get_weights(), list(map(np.array, weights)), 0)
    _, history, _ = rich_fit(new(rich_sgd_model), Checkpoint(tmp_path), At(3))
    assert (
        history["val_loss"][0] == stored["history"][0][1]["val_loss"] and len(history["loss"]) > 2
    )


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "VERSION", 99)
        Series(str(tmp_path), "phase1").add({})
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade tfdist"):
        plain_fit(new(mlp, 1), Checkpoint(tmp_path))


def test_bad_input(tmp_path):
    for options in (
        {},
        {"directory": "a", "every_steps": 0},
        {"directory": "a", "every_seconds": -1},
    ):
        with pytest.raises(ValueError, match="is not valid"):
            Checkpoint(**options)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot be written"):
        plain_fit(new(mlp, 1), Checkpoint(tmp_path / "file"))
    with pytest.raises(RuntimeError, match=r"Call tfdist\.fit"):
        mlp().fit(X, Y, callbacks=[Checkpoint(tmp_path)])
    with pytest.raises(ValueError, match="BackupAndRestore"):
        plain_fit(new(mlp, 1), Checkpoint(tmp_path), keras.callbacks.BackupAndRestore(tmp_path))
