"""The examples of the migration page and the how-to pages do what those pages say."""

import contextlib
import io
import itertools

import numpy as np
import pytest

from recipes import box_scores
from tests.data.support import in_order, save
from tests.pages import DOCS, assert_shows, blocks
from tests.support import ON_GPU, assert_close

pytestmark = pytest.mark.skipif(ON_GPU, reason="The pages show a CPU's output.")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page):
    """Runs a page's Python blocks as one script, and returns its variables.

    A block of text that follows a block that prints is its output.
    """
    variables = {"__name__": "page"}
    found = [*blocks((DOCS / page).read_text()), ("", "")]
    for (language, code), (following, shown) in itertools.pairwise(found):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, page, "exec"), variables)
            if "print(" in code:
                assert following == "text"
                assert_shows(shown, printed.getvalue())
    return variables


def squares(size, *corners):
    """Returns a mask with a square of 16 pixels at each (left, top)."""
    mask = np.zeros((size, size), np.uint8)
    for left, top in corners:
        mask[top : top + 16, left : left + 16] = 1
    return mask


def test_moving_to_tfdist():
    page = run("migrating.md")
    for moved in ("model", "trainer"):
        assert_close(page[moved].weights[:2], page["network"].get_weights())


def test_groups():
    assert run("how-to/groups.md")["data"].num_rows == 16


def test_batch_size():
    small, large, scaled = (each[-1] for each in run("how-to/batch-size.md")["losses"].values())
    assert scaled < 1.2 * small and large > 2 * small


def test_segmenting(tmp_path):
    for number in range(10):
        mask = squares(32, (number, 15 - number))
        save(tmp_path / f"scans/images/{number}.png", 255 * mask)
        save(tmp_path / f"scans/masks/{number}.png", mask)
    save(tmp_path / "slides/a.tif", 255 * (large := squares(80, (20, 20), (50, 40))))
    page = run("how-to/segment.md")
    assert np.mean(page["masks"] == in_order(page["held_out"])[1][..., 0]) > 0.95
    assert np.mean(np.load("slides/a.tif.npy") == large) > 0.97


@pytest.mark.slow
def test_detecting(tmp_path):
    corners = [(40, 30), (100, 90), (20, 120)]
    save(tmp_path / "slides/a.tif", 255 * squares(160, *corners))
    lines = [f"a.tif,{left},{top},{left + 16},{top + 16}" for left, top in corners]
    (tmp_path / "slides/boxes.csv").write_text("\n".join(["path,left,top,right,bottom", *lines]))
    page = run("how-to/detect.md")
    assert box_scores.average_precisions(page["found"], page["boxes"])[0] > 0.9


@pytest.mark.slow
@pytest.mark.processes
def test_asking_for_advice():
    page = run("how-to/slow-gpu.md")
    losses = page["history"].history["loss"]
    assert page["advice"].best.device == "cpu" and losses[-1] < losses[0] / 5


@pytest.mark.slow
def test_fine_tuning(tmp_path):
    pytest.importorskip("keras_hub"), pytest.importorskip("huggingface_hub")
    lines = ["A fine film.,1", "A dull film.,0"] * 10
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *lines]))
    page = run("how-to/fine-tune.md")
    first, second = page["model"].history.history["val_loss"]
    assert second < first and page["scores"].shape == (1, 2)
