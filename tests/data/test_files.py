import os
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdist
from tests.data.support import batches, in_order, save
from tests.support import assert_close, build_on, mlp, regression_data
from tfdist.data import BadFileError, from_arrays, from_files
from tfdist.data.files.natural_order import naturally_sorted

TURNS = ("", "_rot90", "_rot180", "_rot270")


def names(pipeline):
    return [os.path.basename(path).decode() for path in in_order(pipeline)]


def stem(path):
    return re.sub(r"(_rot\d+)?\.png", "", os.path.basename(path))


def test_a_pattern_sorts_naturally_and_a_list_keeps_its_order(tmp_path):
    expected = [f"{name}{turn}.png" for name in ("x", "x2", "x010", "Y") for turn in TURNS]
    expected = expected[:1] + expected[4:12] + expected[1:4] + expected[12:]
    for name in expected:
        save(tmp_path / name)
    assert names(from_files(tmp_path / "*.png", 4)) == expected
    assert names(from_files([tmp_path / name for name in expected[::-1]], 4)) == expected[::-1]
    grouped = from_files(str(tmp_path), 8, groups=stem, group_size=4)
    for batch in batches(grouped):
        for group in batch.reshape(-1, 4):
            assert [os.path.basename(p).decode() for p in group] == [
                f"{stem(group[0].decode())}{turn}.png" for turn in TURNS
            ]


@settings(max_examples=200)
@given(st.lists(st.text("abA0019é/._- ", min_size=1, max_size=20), max_size=12))
def test_natural_order_agrees_with_a_plain_definition(paths):
    def key(path):
        text = path.lower().replace("/", "\1").replace(".", "\2")
        return re.sub(r"\d+", lambda m: chr(48 + len(str(int(m[0])))) + str(int(m[0])), text), path

    assert naturally_sorted(paths).tolist() == sorted(paths, key=key)


def test_folders_as_people_keep_them(tmp_path):
    root = tmp_path / "scans [2020]"
    for name in ("b c.JPG", "é.jpg", "deep/er/a.Jpg", "._b.jpg", "Thumbs.db", "notes.txt"):
        save(root / name)
    for name in ("__MACOSX/a.jpg", ".thumbnails/a.jpg", "@eaDir/a.jpg"):
        save(root / name)
    (root / "deep" / "loop").symlink_to(root)
    assert names(from_files(root / "*.jpg", 2)) == ["b c.JPG", "é.jpg"]
    assert names(from_files(root / "**/*.jpg", 2)) == ["b c.JPG", "a.Jpg", "é.jpg"]
    assert names(from_files(root / "d*/*/?.jpg", 2)) == ["a.Jpg", "é.jpg"]
    assert names(from_files(root, 2)) == ["b c.JPG", "a.Jpg", "notes.txt", "é.jpg"]


def test_a_missing_file_names_its_group():
    paths = [f"{name}{turn}.png" for name in "abc" for turn in TURNS]
    paths.remove("b_rot90.png")
    with pytest.raises(ValueError, match=r"'b' has 3.*b.png, b_rot180.png, b_rot270.png"):
        from_files(paths, 4, groups=stem, group_size=4)
    with pytest.raises(ValueError, match="group_size=4 names the incomplete"):
        from_files(paths, 4, groups=4)


def test_class_names():
    train = from_files(["cat/1", "dog/1", "ant/1"], 2, labels=os.path.dirname)
    assert train.class_names == ["ant", "cat", "dog"] and "'ant', 'cat', 'dog'" in repr(train)
    test = from_files(["dog/2"], 2, labels=["dog"], class_names=train.class_names)
    assert in_order(train)[1].tolist() == [1, 2, 0] and in_order(test)[1].tolist() == [2]


def test_class_ids_that_shift_are_refused():
    def pipeline(*labels):
        return from_files(labels, 2, labels=labels).map(lambda _, y: (np.ones(4), np.ones(2)))

    model = build_on(1, mlp)
    with pytest.raises(ValueError, match=r"class_names=train.class_names"):
        tfdist.fit(model, pipeline("a", "b", "c"), validation_data=pipeline("a", "c"), verbose=0)
    tfdist.fit(model, pipeline("a", "b", "c"), validation_data=pipeline("a", "b"), verbose=0)
    with pytest.raises(ValueError, match="ids differ"):
        tfdist.evaluate(model, pipeline("b", "c"), verbose=0)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ("nowhere/*.png", {}, "matches no file"),
        ([], {}, "is empty"),
        (["a", None], {}, r"paths\[1\] is None"),
        (["a"], {"labels": [0, 1]}, "2 labels for 1 rows"),
        (["a", "b"], {"labels": ["x", None]}, r"labels\[1\] is None"),
        (["a"], {"labels": ["x"], "class_names": ["y"]}, "not in class_names"),
        (["a"], {"class_names": ["y", "y"]}, "distinct"),
        (["a"], {"group_size": 4}, "groups=None"),
        (["a"], {"max_bad_files": -1}, "max_bad_files=-1"),
    ],
)
def test_bad_input(paths, options, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        from_files(paths, 4, **options)


@pytest.fixture
def with_bad_files(tmp_path):
    """Rows 0 and 21 are damaged and row 10 is missing."""
    x, y = regression_data(24)
    paths = [tmp_path / f"{row}.npy" for row in range(24)]
    for path, row in zip(paths, x, strict=True):
        np.save(path, row)
    paths[0].write_bytes(b"junk")
    paths[21].write_bytes(b"")
    paths[10].unlink()
    return lambda batch_size=8, **options: from_files(
        paths, batch_size, labels=y, seed=0, **options
    ).map(lambda path, y: (np.load(path), y))


def test_a_bad_file_is_an_error_that_names_it(with_bad_files):
    with pytest.raises(BadFileError, match=r"/0\.npy.*max_bad_files=N"):
        with_bad_files()
    with pytest.raises(BadFileError, match=r"10\.npy does not exist.*max_bad_files=1, after"):
        tfdist.evaluate(build_on(2, mlp), with_bad_files(max_bad_files=1), verbose=0)
    with pytest.raises(tf.errors.OpError, match=r"21\.npy.*max_bad_files=2"):
        batches(with_bad_files(max_bad_files=2, shuffle=False))


@pytest.mark.parametrize(("batch_size", "groups"), [(8, None), (8, 2), (2, 2)])
def test_bad_files_are_left_out_with_their_groups(with_bad_files, batch_size, groups, caplog):
    x, y = regression_data(24)
    lost = [0, 1, 10, 11, 20, 21] if groups else [0, 10, 21]
    steps = batches(from_arrays(np.arange(24), batch_size, groups=groups, seed=0))
    steps = [np.array([row for row in rows if row not in lost], int) for rows in steps]
    pipeline = with_bad_files(batch_size, groups=groups, max_bad_files=3)

    halves = [batches(pipeline, 0, shard, 2) for shard in range(2)]
    for rows, first, second in zip(steps, *halves, strict=True):
        assert_close(np.concatenate([first[0], second[0]]), x[rows], atol=0)
    assert sorted(map(os.path.basename, pipeline.bad_files)) == ["0.npy", "10.npy", "21.npy"]
    assert caplog.text.count("Leaving out") == 3

    reference, model = build_on(None, mlp), build_on(2, mlp)
    for rows in filter(len, steps):
        reference.train_on_batch(x[rows], y[rows])
    tfdist.fit(model, pipeline, micro_batch_size=2, verbose=0)
    assert_close(model.get_weights(), reference.get_weights())
    predictions, kept = tfdist.predict(model, pipeline, verbose=0), np.sort(np.concatenate(steps))
    assert np.isnan(predictions[lost]).all()
    assert_close(predictions[kept], reference.predict(x[kept], verbose=0))
