"""Paths as a source, one for each row."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfdist.common.arguments import optional_whole_number
from tfdist.data.bad_files import BadFiles, some_of
from tfdist.data.classes import checked_names, encode_labels
from tfdist.data.examples import objects
from tfdist.data.files.listing import Paths, find_files
from tfdist.data.ids import number_ids
from tfdist.data.permutation import Indices
from tfdist.data.pipeline import Pipeline
from tfdist.data.source import Columns, Draws, Source, checksum_of
from tfdist.data.subsets import PerRow, per_row

_NAMES_COMPARED = 1 << 16

Labels = ArrayLike | Callable[[str], Any]


def from_files(
    paths: Paths,
    batch_size: int,
    *,
    labels: Labels | None = None,
    class_names: Sequence[str] | None = None,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline of paths, for `map` to load.

    Args:
        paths: A list, which keeps its order, or a pattern or a folder, whose files are sorted
            naturally.
        batch_size: The number of rows in a step, over all replicas together.
        labels: A label for each path, or a function of the path. Strings become class ids.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of paths, or of `(path, label)` if there are labels.
    """
    source = FileSource(find_files(paths), labels, class_names, BadFiles(max_bad_files))
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


class FileSource(Source):
    """A source whose rows are paths, each perhaps with a label. It opens no file."""

    def __init__(
        self,
        paths: np.ndarray,
        labels: Labels | None,
        class_names: Sequence[str] | None,
        bad_files: BadFiles,
        more_columns: Columns | None = None,
    ) -> None:
        self._paths, self.num_rows = paths, len(paths)
        self._more_columns = more_columns or {}
        self.bad_files = bad_files
        self._labels, self.class_names = None, checked_names(class_names)
        if labels is not None:
            given = list(map(labels, self.paths())) if callable(labels) else labels
            self._labels, self.class_names = encode_labels(given, len(paths), class_names)

    def paths(self, rows: Indices | slice = slice(None)) -> np.ndarray:
        return objects(list(map(os.fspath, self._paths[rows])))

    def load(self, rows: Indices, draws: Draws) -> Any:
        paths = self.paths(rows)
        return paths if self._labels is None else (paths, self._labels[rows])

    def columns(self) -> Columns:
        labels = self._labels
        known: Columns = {} if labels is None else {"label": lambda: labels}
        return {**self._more_columns, "path": self.paths, **known}

    def labels(self) -> np.ndarray | None:
        return self._labels

    def row_names(self, rows: Indices) -> np.ndarray:
        return self.paths(rows)

    def file_of(self, row: int) -> str:
        return str(os.fspath(self._paths[row]))

    def checksum(self) -> int:
        # Only the names, since each machine may keep the files in another folder.
        some = self.paths(np.s_[:: self.num_rows // _NAMES_COMPARED + 1])
        return checksum_of([objects(list(map(os.path.basename, some))), self._labels])


def pipeline_of(
    source: Source,
    batch_size: int,
    groups: int | PerRow | None,
    group_size: int | None,
    shuffle: bool,
    seed: int | None,
) -> Pipeline:
    """Makes a pipeline of `source`. `groups` may also be a column's name or a function of paths."""
    ids = per_row(source, groups) if isinstance(groups, str) or callable(groups) else groups
    if (group_size := optional_whole_number("group_size", group_size)) is not None:
        if ids is None or np.isscalar(ids):
            raise ValueError(
                f"group_size={group_size} checks groups that have ids, but groups={groups!r}. "
                "Pass a function of the path, a column's name or an id for each row as groups."
            )
        _check_complete(source, ids, group_size)
    return Pipeline(source, batch_size, groups=ids, shuffle=shuffle, seed=seed)


def _check_complete(source: Source, ids: Any, size: int) -> None:
    codes = number_ids(ids, source.num_rows, "groups")
    sizes = np.bincount(codes)
    if not len(wrong := np.flatnonzero(sizes != size)):
        return
    names = np.asarray(ids, object)[np.unique(codes, return_index=True)[1][wrong]]
    listed = [f"{name!r} has {count}" for name, count in zip(names, sizes[wrong], strict=True)]
    members = [
        source.file_of(row) or f"row {row}" for row in np.flatnonzero(codes == wrong[0]).tolist()
    ]
    raise ValueError(
        f"{len(wrong)} group(s) do not have group_size={size} rows: {some_of(listed)}. The first "
        f"holds {some_of(members)}. Complete those groups, or remove them."
    )
