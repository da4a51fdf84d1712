"""A prepared TensorFlow Datasets split as a source."""

from __future__ import annotations

import abc
import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.bad_files import BadFiles
from tfdist.data.builders.files import pipeline_of
from tfdist.data.builders.tfrecords import RecordSource
from tfdist.data.classes import checked_names
from tfdist.data.examples import objects
from tfdist.data.files import storage
from tfdist.data.files.listing import Path
from tfdist.data.functions import UserFunction
from tfdist.data.images.png import quick_decoders
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.shards import ShardedSource
from tfdist.data.source import Draws, Source, Subset
from tfdist.data.subsets import PerRow
from tfdist.data.transforms import Mapped


def from_tfds(
    name: Any,
    batch_size: int,
    *,
    split: str = "train",
    data_dir: Path | None = None,
    as_supervised: bool | None = None,
    decoders: Any = None,
    class_names: Sequence[str] | None = None,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline of a data set that TFDS has prepared. It downloads nothing.

    Args:
        name: The data set's name, the folder of one version of it, or its builder.
        batch_size: The number of rows in a step, over all replicas together.
        split: The split to read, such as "test" or "train[:80%]".
        data_dir: The folder in which TFDS keeps its data sets, if it is not the default one.
        as_supervised: Whether examples are `(x, y)` instead of dicts. By default they are, if the
            data set names such a pair.
        decoders: Other ways to decode features, as `tfds.load` takes them.
        class_names: The label's names, in the order of the ids that you want.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of `(x, y)`, or of dicts of features.
    """
    info = _prepared_builder(name, data_dir).info
    if as_supervised and not info.supervised_keys:
        raise ValueError(f"{info.name} has no supervised keys. Pass as_supervised=False.")
    keys = None if as_supervised is False else info.supervised_keys
    label = keys[1] if keys and isinstance(keys[1], str) else "label"
    names = None
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        names = list(info.features[label].names)
    wanted = checked_names(class_names) or names
    if wanted != names and not (names and set(names) <= set(wanted or ())):
        raise ValueError(f"class_names={wanted} must hold all classes of {info.name}: {names}.")
    new_ids = np.array([*(wanted.index(each) for each in names), -1]) if names and wanted else None
    decoders = quick_decoders(info.features) if decoders is None else decoders

    def decode(record: bytes) -> Any:
        example = info.features.deserialize_example(record, decoders=decoders)
        if wanted != names:  # A withheld label is -1, and stays so.
            example[label] = tf.gather(new_ids, example[label] % (len(names or ()) + 1))
        example = tf.nest.map_structure(example.__getitem__, keys) if keys else example
        return tf.nest.map_structure(_dense, example)

    source = Mapped(_records(info, split, BadFiles(max_bad_files)), UserFunction("map", decode))
    source.class_names = wanted
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


def _dense(feature: Any) -> Any:
    return feature.to_tensor() if isinstance(feature, tf.RaggedTensor) else feature


def _prepared_builder(name: Any, data_dir: Path | None) -> Any:
    import tensorflow_datasets as tfds  # Slow to import.
    from tensorflow_datasets.core import read_only_builder

    if isinstance(name, tfds.core.DatasetBuilder):
        if name.is_prepared():
            return name
        name, data_dir = name.name, name.data_dir
    elif storage.exists(os.path.join(storage.as_path(name), "dataset_info.json")):
        return tfds.builder_from_directory(storage.as_path(name))
    else:
        # `tfds.builder` would ask a server about a data set that is not on disk.
        folder = None if data_dir is None else storage.as_path(data_dir)
        with contextlib.suppress(tfds.core.DatasetNotFoundError, ValueError):
            return read_only_builder.builder_from_files(os.fspath(name), data_dir=folder)
    raise FileNotFoundError(
        f"No prepared data set {name!r} is in {data_dir or 'the default folder of TFDS'}. "
        f"Run tfds.builder({name!r}).download_and_prepare() once, or pass its data_dir."
    )


def _records(info: Any, split: str, bad_files: BadFiles) -> Source:
    try:
        parts = info.splits[split].file_instructions
    except (AssertionError, KeyError, ValueError) as error:
        raise ValueError(
            f"split={split!r} is not valid ({error}). {info.name} has {', '.join(info.splits)}."
        ) from error
    if not parts:
        raise ValueError(f"The data is empty: split={split!r} has no rows. Pass a larger one.")
    counts = {part.filename: part.examples_in_shard for part in parts}
    paths, sizes = list(counts), list(counts.values())
    kind = info.file_format.value if info.file_format else "tfrecord"
    kinds = {"tfrecord": None, "array_record": _ArrayRecords, "parquet": _Parquet}
    if kind not in kinds:
        raise ValueError(f"{info.name} is stored as {kind}. Prepare it as one of {list(kinds)}.")
    reader: Any = kinds[kind]
    source = reader(paths, sizes, bad_files) if reader else RecordSource(paths, bad_files, sizes)
    firsts = dict(zip(paths, np.cumsum(sizes) - sizes, strict=True))
    rows = [firsts[part.filename] + part.skip + np.arange(part.take) for part in parts]
    return Subset(source, np.concatenate(rows))


class _ReadByShard(ShardedSource):
    """The base of sources whose records a library reads, from one file at a time."""

    @abc.abstractmethod
    def read_shard(self, shard: int, records: Indices) -> np.ndarray: ...

    def load(self, rows: Indices, draws: Draws) -> np.ndarray:
        shards = self._shards(rows)
        bounds = np.r_[0, np.flatnonzero(np.diff(shards)) + 1, len(rows)]
        return np.concatenate(
            [
                self.read_shard(shards[start], rows[start:stop] - self._firsts[shards[start]])
                for start, stop in itertools.pairwise(bounds)
            ]
        )


class _ArrayRecords(_ReadByShard):
    """A source of the serialised records in ArrayRecord files."""

    def read_shard(self, shard: int, records: Indices) -> np.ndarray:
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(self.paths[shard], "readahead_buffer_size:0,max_parallelism:0")
        try:
            return objects(reader.read(records.tolist()))
        finally:
            reader.close()


class _Parquet(_ReadByShard):
    """A source of the serialised records in the first column of Parquet files."""

    def read_shard(self, shard: int, records: Indices) -> np.ndarray:
        import pyarrow.parquet

        with storage.open_file(self.paths[shard]) as file:
            table = pyarrow.parquet.ParquetFile(file)
            sizes = np.array(
                [table.metadata.row_group(i).num_rows for i in range(table.num_row_groups)]
            )
            group_of = np.repeat(np.arange(len(sizes)), sizes)
            needed = np.unique(group_of[records])
            places = np.cumsum(np.isin(group_of, needed)) - 1
            column = table.read_row_groups(needed.tolist(), use_threads=False).column(0)
        return objects(column.take(places[records]).to_pylist())
