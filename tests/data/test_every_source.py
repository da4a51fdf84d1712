"""The promises about order, on each kind of source. Every row holds its own number."""

import itertools

import numpy as np
import pytest
import tensorflow_datasets as tfds
import tifffile
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.data.support import batches, prepare_tfds, save, write_records
from tfdist import data

MOST = 48


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    """For each source: from (rows, batch_size, options) to a pipeline whose `x` shows the row."""
    root = tmp_path_factory.mktemp("sources")
    numbers = [{"x": number} for number in range(MOST)]
    for kind in ("tfrecord", "array_record", "parquet"):
        prepare_tfds(root, kind, {"train": numbers}, {"x": tfds.features.Scalar(np.int64)}, kind)

    def directory(n, *rest, **options):
        for row in range(n):
            save(root / f"images{n}" / "class" / f"{row}.png", row)
        return data.from_directory(root / f"images{n}", *rest, **options).map(lambda x, _: x)

    def csv(n, *rest, **options):
        (root / "table.csv").write_text("x\n" + "\n".join(map(str, range(n))))
        return data.from_csv(root / "table.csv", *rest, **options)

    def records(n, *rest, **options):
        bounds = [0, n // 5, n // 5, n // 2, n]
        paths = [
            write_records(
                root / f"{n}-{i}.tfrecord", [b"%d" % r for r in range(*span)], "GZIP" * (i % 2)
            )
            for i, span in enumerate(itertools.pairwise(bounds))
        ]
        return data.from_tfrecords(paths, *rest, **options).map(lambda record: int(record))

    def tiles(n, *rest, **options):
        paths = [root / f"{n}-{i}.tif" for i in range(min(n, 3))]
        for path, part in zip(paths, np.array_split(np.arange(n), len(paths)), strict=True):
            tifffile.imwrite(path, np.kron(part[None], np.ones((2, 2), int)).astype("uint8"))
        return data.from_large_images(paths, *rest, tile_size=2, **options)

    def series(n, *rest, **options):
        parts = [np.r_[part, -1] for part in np.array_split(np.arange(n), min(n, 3))]
        return data.from_series(parts, *rest, lags=1, **options).map(lambda x, _: x)

    def from_tfds(kind):
        return lambda n, *rest, **options: data.from_tfds(
            kind, *rest, split=f"train[:{n}]", data_dir=root, **options
        ).map(lambda example: example["x"])

    return {
        "arrays": lambda n, *rest, **options: data.from_arrays(np.arange(n), *rest, **options),
        "files": lambda n, *rest, **options: data.from_files(
            list(map(str, range(n))), *rest, **options
        ).map(lambda path: int(path)),
        "directory": directory,
        "csv": csv,
        "tfrecords": records,
        "tiles": tiles,
        "series": series,
        **{kind: from_tfds(kind) for kind in ("tfrecord", "array_record", "parquet")},
    }


@st.composite
def layouts(draw):
    """The number of rows, a batch size, `groups`, and each row's group."""
    if draw(st.booleans()):
        size = draw(st.integers(1, 4))
        rows = size * draw(st.integers(1, MOST // size))
        return rows, size * draw(st.integers(1, 8)), size, np.arange(rows) // size
    ids = np.array(draw(st.lists(st.integers(0, 15), min_size=1, max_size=MOST)))
    return len(ids), int(np.bincount(ids).max()) + draw(st.integers(0, 12)), ids, ids


def rows_of(pipeline, *position):
    found = batches(pipeline, *position)
    return [[int(np.ravel(row)[0]) for row in batch] for batch in found]


@pytest.mark.parametrize(
    "kind",
    [
        "arrays",
        "files",
        "directory",
        "csv",
        "tfrecords",
        "tiles",
        "series",
        "tfrecord",
        "array_record",
        "parquet",
    ],
)
@settings(max_examples=6, phases=[Phase.generate])
@given(layouts(), st.integers(1, 8) | st.integers(1, 64), st.integers(0, 99), st.data())
def test_each_row_once_in_whole_groups_on_any_shards(builders, kind, layout, shards, seed, draws):
    rows, batch_size, groups, ids = layout
    pipeline = builders[kind](rows, batch_size, groups=groups, seed=seed)
    epoch = rows_of(pipeline, 2)
    assert sorted(itertools.chain(*epoch)) == list(range(rows))
    assert epoch == rows_of(
        data.from_arrays(np.arange(rows), batch_size, groups=groups, seed=seed), 2
    )

    start = draws.draw(st.integers(0, pipeline.steps_per_epoch - 1))
    slices = [rows_of(pipeline, 2, shard, shards, start) for shard in range(shards)]
    assert {len(each) for each in slices} == {pipeline.steps_per_epoch - start}
    assert [list(itertools.chain(*step)) for step in zip(*slices, strict=True)] == epoch[start:]
    for piece in itertools.chain(*slices):
        for group, members in itertools.groupby(piece, ids.__getitem__):
            assert list(members) == list(np.flatnonzero(ids == group))
