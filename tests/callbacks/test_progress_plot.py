import csv

import keras
import pytest
import tensorflow as tf
from keras import callbacks, optimizers

import tfdist
from tests.checkpoints.support import At, CrashError, X, Y, new, rich_fit
from tests.support import mlp
from tfdist.callbacks import Checkpoint, ProgressPlot, Warmup, plots

pytest.importorskip("matplotlib")


def test_a_resumed_run_is_plotted_whole_with_its_marks(tmp_path):
    def run(*more):
        plot = ProgressPlot(tmp_path / "new" / "run.png")
        return plot, rich_fit(new(), plot, Checkpoint(tmp_path, 1), *more)[1]

    with pytest.raises(CrashError):
        run(At(7))
    plot, history = run()
    panels = {panel.get_title(): panel for panel in plots.by_epoch(plot.curves).axes}
    assert list(panels) == ["loss", "mae", "learning_rate", "examples_per_second"]
    lines = {line.get_label(): line for line in panels["loss"].lines}
    assert list(lines["validation"].get_ydata()) == history["val_loss"]
    assert lines["restart"].get_xdata()[0] == pytest.approx(2 + 1 / 3)
    assert f"best epoch ({history['val_loss'].index(min(history['val_loss'])) + 1})" in lines
    assert panels["loss"].patches[0].get_width() == pytest.approx(4 / 3)
    assert plot.curves.seconds == sorted(plot.curves.seconds)
    assert (tmp_path / "new" / "run.png").read_bytes().startswith(b"\x89PNG")


def test_runs_against_time_also_from_stock_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {"_costs $1 or $\\": ProgressPlot(), "stock": ProgressPlot()}
    for fit, plot in zip((tfdist.fit, keras.Sequential.fit), runs.values(), strict=True):
        fit(mlp(), X, Y, validation_data=(X, Y), epochs=2, callbacks=[plot], verbose=0)
    figure = ProgressPlot.compare(runs, "both.svg")
    assert [panel.get_title() for panel in figure.axes] == ["val_loss"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(runs)
    assert list(figure.axes[0].lines[1].get_xdata()) == runs["stock"].curves.seconds
    assert {path.name for path in tmp_path.iterdir()} == {"progress.png", "both.svg"}
    with pytest.raises(ValueError, match="have not all logged 'iou'"):
        ProgressPlot.compare(runs, metric="iou")
    with pytest.raises(ValueError, match=r"End it with one of \.png"):
        ProgressPlot("folder")


def test_loggers_get_the_throughput_and_the_rate_in_effect(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "old").write_text("epoch,learning_rate,loss\n")
    own = [
        Warmup(4, epochs=0),
        callbacks.ReduceLROnPlateau("loss"),
        callbacks.CSVLogger(tmp_path / "new"),
        callbacks.CSVLogger(tmp_path / "old", append=True),
        callbacks.TensorBoard(tmp_path),
    ]
    history = tfdist.fit(mlp(optimizers.SGD(0.01)), X, Y, batch_size=8, callbacks=own, verbose=0)
    assert history.history.keys() == {"loss", "learning_rate"}
    rows = [next(csv.DictReader((tmp_path / n).read_text().splitlines())) for n in ("new", "old")]
    (events,) = (tmp_path / "train").iterdir()
    board = {
        v.tag: v.tensor
        for e in tf.compat.v1.train.summary_iterator(str(events))
        for v in e.summary.value
    }
    rates = [*(row["learning_rate"] for row in rows), tf.make_ndarray(board["epoch_learning_rate"])]
    assert [*map(float, rates), *history.history["learning_rate"]] == pytest.approx([0.02] * 4)
    assert float(rows[0]["examples_per_second"]) > 0 and "epoch_examples_per_second" in board
