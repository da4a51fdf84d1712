"""CSV and Parquet files as a source: a list of files, or a table of features."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.common.log import log
from tfdist.data.bad_files import BadFiles, some_of
from tfdist.data.builders.arrays import ArraySource
from tfdist.data.builders.files import FileSource, pipeline_of
from tfdist.data.examples import objects
from tfdist.data.files import feature_cells, storage
from tfdist.data.files.feature_cells import Blank, Features
from tfdist.data.files.label_cells import Named, several_labels, single_labels
from tfdist.data.files.listing import Path, Paths, find_files
from tfdist.data.files.references import image_finder, resolved
from tfdist.data.images.decoding import Decoder
from tfdist.data.images.formats import EXTENSIONS
from tfdist.data.images.sources import Images
from tfdist.data.pipeline import Pipeline
from tfdist.data.source import Columns, Source
from tfdist.data.subsets import PerRow

if TYPE_CHECKING:
    from tfdist.data.files.table import Table

_CSV = tuple(kind + end for kind in (".csv", ".tsv") for end in ("", ".gz", ".bz2", ".zst"))
_PARQUET = ".parquet", ".parq", ".pq"

type _Unlabelled = tuple[None, Sequence[str] | None]


def from_csv(
    file: Paths,
    batch_size: int,
    *,
    path: str | None = None,
    features: Features | None = None,
    as_dict: bool = False,
    label: str | Sequence[str] | None = None,
    label_separator: str | None = None,
    blank: Blank = None,
    class_names: Sequence[str] | None = None,
    root: Path | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = 3,
    encoding: str = "utf-8",
    decimal: str = ".",
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline with a row for each line of one or more CSV files.

    Any column can serve as `groups`, or as `by` in `split`.

    Args:
        file: One file, or several as a list, a pattern or a folder. Columns are matched by name.
        batch_size: The number of rows in a step, over all replicas together.
        path: The column that holds paths. Without `features`, it is by default the one named
            "path".
        features: The columns that make `x`. A list of columns of numbers makes a matrix, and one
            column of text makes strings. A dict from columns to `int`, `float`, `bool` or `str`
            makes a dict. Without paths, the default is all columns but the label and `groups`.
        as_dict: Whether `x` is a dict with an array for each feature, of the type that its cells
            have.
        label: The column of labels, or several columns of numbers. By default it is the one named
            "label", unless that is empty. Pass `[]` for no labels.
        label_separator: The mark between several classes in one cell. With it, `y` has a 1 or a 0
            for each class.
        blank: What an empty label or feature stands for, such as 0, or a dict of that by column. An
            empty feature of text is by default the empty text.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        root: The folder where relative paths start. By default it is that of the file which lists
            them.
        image_size: With a side or (height, width), the listed files are decoded as `from_directory`
            does it, and their names may lack the extension.
        channels: For decoded images, 1 gives grey, 3 RGB and 4 RGBA. None keeps the file's own.
        encoding: The encoding of the file's text.
        decimal: The decimal mark in a CSV file, which is "." or ",".
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of `(x, y)`, or of `x` without labels. `x` is a path, an image or the features.
    """
    from tfdist.data.files.csv_file import CsvFile  # Arrow is slow to import.
    from tfdist.data.files.table import Table

    wanted = _wanted(path, features, label, groups)
    table = Table([CsvFile(each, wanted, encoding) for each in _files(file, _CSV)], decimal)
    named = _labels(table, label, label_separator, blank, class_names)
    if path or (not features and not as_dict and table.has("path")):
        source = _listed_files(table, path, named, root, image_size, channels, max_bad_files)
    else:
        source = _rows(table, features, as_dict, label, named, blank, groups, image_size)
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


def from_parquet(
    file: Paths,
    batch_size: int,
    *,
    path: str | None = None,
    features: Features | None = None,
    as_dict: bool = False,
    label: str | Sequence[str] | None = None,
    label_separator: str | None = None,
    blank: Blank = None,
    class_names: Sequence[str] | None = None,
    root: Path | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = 3,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline with a row for each row of one or more Parquet files.

    Only the columns in use are read. They keep their types, and a null or NaN counts as an empty
    cell. A column of lists is a feature with a further axis. Folders with names such as "year=2020"
    give their files that column.

    Args:
        file: One file, or several as a list, a pattern or a folder. Columns are matched by name.
        batch_size: The number of rows in a step, over all replicas together.
        path: The column that holds paths. Without `features`, it is by default the one named
            "path".
        features: The columns that make `x`. A list of columns of numbers makes a matrix, and one
            column of text makes strings. A dict from columns to `int`, `float`, `bool` or `str`
            makes a dict. Without paths, the default is all columns but the label and `groups`.
        as_dict: Whether `x` is a dict with an array for each feature, of the type that its cells
            have.
        label: The column of labels, or several columns of numbers. By default it is the one named
            "label", unless that is empty. Pass `[]` for no labels.
        label_separator: The mark between several classes in one cell. With it, `y` has a 1 or a 0
            for each class.
        blank: What an empty label or feature stands for, such as 0, or a dict of that by column. An
            empty feature of text is by default the empty text.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        root: The folder where relative paths start. By default it is that of the file which lists
            them.
        image_size: With a side or (height, width), the listed files are decoded as `from_directory`
            does it, and their names may lack the extension.
        channels: For decoded images, 1 gives grey, 3 RGB and 4 RGBA. None keeps the file's own.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of `(x, y)`, or of `x` without labels. `x` is a path, an image or the features.
    """
    from tfdist.data.files.parquet_file import ParquetFile  # Arrow is slow to import.
    from tfdist.data.files.table import Table

    wanted = _wanted(path, features, label, groups)
    table = Table([ParquetFile(each, _start_of(file, each)) for each in _files(file, _PARQUET)])
    table.require(wanted)
    named = _labels(table, label, label_separator, blank, class_names)
    if path or (not features and not as_dict and table.has("path")):
        source = _listed_files(table, path, named, root, image_size, channels, max_bad_files)
    else:
        source = _rows(table, features, as_dict, label, named, blank, groups, image_size)
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


def _files(file: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """A folder may hold other files too, such as Spark's "_SUCCESS"."""
    paths = list(map(storage.as_path, find_files(file, "file")))
    if isinstance(file, str | os.PathLike) and storage.is_folder(storage.as_path(file)):
        paths = [each for each in paths if each.lower().endswith(suffixes)]
        if not paths:
            raise FileNotFoundError(
                f"{os.fspath(file)} holds no {suffixes[0]} file. Pass a pattern for other names."
            )
    return paths


def _start_of(file: Paths, path: str) -> str:
    """The part of a file's path that the user wrote out."""
    if not isinstance(file, str | os.PathLike):
        return path
    given = storage.as_path(file)
    return given if path.startswith(given) else os.path.dirname(os.path.commonprefix([given, path]))


def _wanted(path: str | None, features: Features | None, label: Any, groups: Any) -> list[str]:
    if path is not None and features is not None:
        raise ValueError("Both path and features were given. Pass one of them.")
    return [*_listed(path), *_listed(features), *_listed(label), *_grouping(groups)]


def _listed(names: Features | None) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _grouping(groups: Any) -> list[str]:
    return [groups] if isinstance(groups, str) else []


def _columns(table: Table) -> Columns:
    return {name: functools.partial(table.values, name) for name in table.names}


def _listed_files(
    table: Table,
    path: str | None,
    named: Named | _Unlabelled,
    root: Path | None,
    image_size: int | Sequence[int] | None,
    channels: int | None,
    max_bad_files: int,
) -> Source:
    by_file = np.split(table.text(path or "path"), table.starts[1:])
    folders = (
        os.path.dirname(each.path) if root is None else storage.as_path(root)
        for each in table.files
    )
    paths = np.concatenate(list(map(resolved, by_file, folders)))
    paths = paths if image_size is None else _with_extensions(paths)
    files = FileSource(paths, named[0], named[1], BadFiles(max_bad_files), _columns(table))
    return files if image_size is None else Images(files, Decoder(image_size, channels))


def _rows(
    table: Table,
    features: Features | None,
    as_dict: bool,
    label: str | Sequence[str] | None,
    named: Named | _Unlabelled,
    blank: Blank,
    groups: Any,
    image_size: object,
) -> Source:
    if image_size is not None:
        raise ValueError(f"image_size needs paths. Pass path=, one of {some_of(table.names)}.")
    taken = [*(_listed(label) or ["label"]), *_grouping(groups)]
    features = features or _other_columns(table, taken, as_dict)
    x: Any
    if as_dict or isinstance(features, Mapping):
        types = features if isinstance(features, Mapping) else dict.fromkeys(_listed(features))
        x = {name: feature_cells.column(table, name, types[name], blank) for name in types}
        found = [f"{k} ({'text' if v.dtype == object else v.dtype})" for k, v in x.items()]
        log.info("x is a dict of %s.", some_of(found))
    elif isinstance(features, str) and not (
        feature_cells.is_numeric(table, features) or table.is_empty(features)
    ):
        x = feature_cells.column(table, features, None, blank)
    else:
        x = feature_cells.matrix(table, _listed(features), blank)
    y, class_names = named
    source = ArraySource(x if y is None else (x, y), _columns(table))
    source.class_names = None if class_names is None else list(class_names)
    return source


def _other_columns(table: Table, taken: list[str], as_dict: bool) -> list[str]:
    names = [name for name in table.names if not any(table.same(name, each) for each in taken)]
    text = [] if as_dict else [n for n in names if not feature_cells.is_numeric(table, n, 0)]
    if text or not names:
        raise ValueError(
            f"Column {(text if names else taken)[0]!r} of {table.path} cannot be a feature. Pass "
            f"path= or features=[...], and label=, from its columns: {some_of(table.names)}. "
            "For features of text, pass as_dict=True."
        )
    log.info("The features are the columns %s.", some_of(names))
    return names


def _labels(
    table: Table,
    label: str | Sequence[str] | None,
    separator: str | None,
    blank: Blank,
    class_names: Sequence[str] | None,
) -> Named | _Unlabelled:
    names = _listed(label)
    if label is None and table.has("label") and not table.is_empty("label"):
        names = ["label"]
    if separator is not None and (len(names) != 1 or not separator):
        raise ValueError(
            f"label_separator={separator!r} is not valid. Pass a mark such as '|', and one "
            "column as label."
        )
    if not names:
        return None, class_names
    if len(names) > 1:
        return feature_cells.matrix(table, names, blank), class_names
    if table.holds_lists(names[0]):
        return feature_cells.column(table, names[0], None, blank), class_names
    feature_cells.fill(table, names[0], blank, required=not separator)
    if separator:
        return several_labels(table, names[0], separator, class_names)
    return single_labels(table, names[0], class_names)


def _with_extensions(paths: np.ndarray) -> np.ndarray:
    find = image_finder(EXTENSIONS)

    def is_complete(path: str) -> bool:  # An accent may be spelt otherwise in the file's name.
        return path.isascii() and path.rpartition(".")[2].lower() in EXTENSIONS

    return objects([path if is_complete(path) else find(path) or path for path in paths])
