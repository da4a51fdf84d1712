"""Reads the bounding boxes of many images from a CSV or a COCO file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.common.log import log
from tfdist.data.bad_files import some_of
from tfdist.data.classes import checked_names, encode_labels
from tfdist.data.files import storage
from tfdist.data.files.label_cells import check_spellings
from tfdist.data.files.listing import Path
from tfdist.data.files.references import image_finder, resolved
from tfdist.data.images.formats import EXTENSIONS

if TYPE_CHECKING:
    from tfdist.data.files.table import Table

# The names under which each column is found, the likeliest first.
_COLUMNS = {
    "path": ("path", "file", "filename", "file_name", "image", "image_id", "patientid", "id"),
    "left": ("left", "xmin", "x_min", "x1", "x"),
    "top": ("top", "ymin", "y_min", "y1", "y"),
    "right": ("right", "xmax", "x_max", "x2"),
    "bottom": ("bottom", "ymax", "y_max", "y2"),
    "width": ("width", "w"),
    "height": ("height", "h"),
    "class": ("class", "class_name", "label", "category", "class_id"),
}


class ImageBoxes(dict[str, np.ndarray]):
    """For each image's path, rows of (left, top, right, bottom, class id), with `class_names`."""

    class_names: list[str] | None = None


def read_boxes(
    file: Path,
    *,
    root: Path | None = None,
    columns: Mapping[str, str] | None = None,
    class_names: Sequence[str] | None = None,
    encoding: str = "utf-8",
    decimal: str = ".",
) -> ImageBoxes:
    """Reads each image's boxes from a CSV or a COCO file, for `from_large_images`.

    Args:
        file: A CSV file with a line for each box, or a COCO file whose name ends in ".json".
        root: The folder where the images' paths start. By default it is that of `file`.
        columns: The CSV file's own names for "path", "left", "top", "right", "bottom" (or "width"
            and "height") and "class", where the usual names do not find them.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        encoding: The encoding of the file's text.
        decimal: The decimal mark in a CSV file, which is "." or ",".

    Returns:
        A dict from each image's path to rows of (left, top, right, bottom, class id). Its attribute
        `class_names` names the ids.
    """
    file, class_names = storage.as_path(file), checked_names(class_names)
    if file.lower().endswith(".json"):
        names, rows, boxes, class_names = _from_coco(file, encoding, class_names)
    else:
        from tfdist.data.files.csv_file import CsvFile  # Arrow is slow to import.
        from tfdist.data.files.table import Table

        if unknown := set(columns or ()) - _COLUMNS.keys():
            raise ValueError(f"columns has {unknown.pop()!r}. Its keys are {', '.join(_COLUMNS)}.")
        table = Table([CsvFile(file, list((columns or {}).values()), encoding)], decimal)
        names, rows, boxes, class_names = _from_table(table, columns or {}, class_names)
    folder = os.path.dirname(file) if root is None else storage.as_path(root)
    given = resolved(names, folder)
    paths = list(map(image_finder(EXTENSIONS | {"npy", "svs"}), given))
    if missing := [path for path, found in zip(given, paths, strict=True) if not found]:
        raise FileNotFoundError(
            f"{file} names images that do not exist: {some_of(list(dict.fromkeys(missing)))}. "
            "Correct or remove those, or pass the images' folder as root."
        )
    rows_of: dict[Any, list[int]] = {path: [] for path in paths}
    for box, row in enumerate(rows):
        rows_of[paths[row]].append(box)
    result = ImageBoxes((path, boxes[own]) for path, own in rows_of.items())
    result.class_names = class_names
    return result


# The images' names, each box's place among those, the boxes, and the names of the classes.
type _Found = tuple[Sequence[str], Sequence[int], np.ndarray, list[str] | None]


def _from_table(table: Table, given: Mapping[str, str], class_names: list[str] | None) -> _Found:
    column = {key: next(filter(table.has, usual), "") for key, usual in _COLUMNS.items()}
    column |= given
    # Beside corners, "width" and "height" are those of the image.
    has_corners = column["right"] and column["bottom"] and "width" not in given
    sides = ["left", "top", *(("right", "bottom") if has_corners else ("width", "height"))]
    if missing := [key for key in ("path", *sides) if not column[key]]:
        raise ValueError(
            f"{table.path} has no column {missing[0]!r}; it has {some_of(table.names)}. Name its "
            "columns path, left, top, right and bottom, or pass columns={'path': its name, ...}."
        )
    read = [column[key] for key in ("path", *sides, "class") if column[key]]
    log.info("Reading boxes from the columns %s.", ", ".join(read))
    corners = np.stack([table.numbers(column[side], blank="0") for side in sides], axis=1)
    blank = np.stack([table.text(column[side], blank="") == "" for side in sides], axis=1)
    for row, side in np.argwhere(blank & ~blank.all(axis=1, keepdims=True))[:1]:
        fix = "Fill it in, or leave all four empty for an image without boxes."
        raise table.error_at(column[sides[side]], row, fix)
    if not has_corners:
        corners[:, 2:] += corners[:, :2]
    has_box = ~blank.all(axis=1)
    for row, side in np.argwhere(corners[:, 2:] < corners[:, :2])[:1]:
        fix = "The box ends before it starts. If that is a size, name it width or height."
        raise table.error_at(column[sides[2 + side]], row, fix)
    rows, ids = np.flatnonzero(has_box), np.zeros(has_box.sum())
    if (name := column["class"]) and len(rows):
        labels = table.text(name, blank="")[rows]
        for row in rows[labels == ""][:1]:
            raise table.error_at(name, row, "Fill in the box's class.")
        are_ids = np.array([each.removesuffix(".0").isdecimal() for each in labels])
        if are_ids.all() and not set(labels) <= set(class_names or ()):
            ids = labels.astype(float)
        else:
            if class_names is None:
                for row in rows[~are_ids][: int(are_ids.mean() > 0.5)]:
                    raise table.error_at(name, row, "Other lines have a class's number there.")
                check_spellings(table, name, labels, rows)
            ids, class_names = encode_labels(labels, len(rows), class_names)
    names = table.text(column["path"]).tolist()
    return names, rows.tolist(), np.column_stack([corners[rows], ids]), class_names


def _from_coco(file: str, encoding: str, class_names: list[str] | None) -> _Found:
    content = storage.read_bytes(file)
    try:
        coco = json.loads(content if encoding == "utf-8" else content.decode(encoding))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON in {encoding}: {error}.") from error
    try:
        names = [image["file_name"] for image in coco["images"]]
        places = {image["id"]: place for place, image in enumerate(coco["images"])}
        categories = {each["id"]: each["name"].strip() for each in coco["categories"]}
        # A crowd's box holds many objects, and COCO scores none of them.
        single = [
            each for each in coco.get("annotations", ()) if not float(each.get("iscrowd") or 0)
        ]
        found = [(each["image_id"], each["category_id"]) for each in single]
        corners = np.array([each["bbox"] for each in single], float).reshape(len(single), 4)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file} is not a COCO file ({error!r}). It needs images with an id and a file_name, "
            "categories with an id and a name, and annotations with an image_id, a category_id "
            "and a bbox of four numbers."
        ) from error
    if len(places) < len(names):
        raise ValueError(f"{file} gives several images one id. Give each its own.")
    for image, category in found:
        if image not in places or category not in categories:
            raise ValueError(
                f"{file} has a box with image_id {image!r} and category_id {category!r}, but does "
                "not list both among its images and categories. Add them, or remove the box."
            )
    for box in np.flatnonzero(~(np.isfinite(corners).all(axis=1) & (corners[:, 2:] >= 0).all(1)))[
        :1
    ]:
        raise ValueError(
            f"{file} has the bbox {single[box]['bbox']} for image_id {found[box][0]!r}. Give it "
            "four numbers: left, top, width and height."
        )
    corners[:, 2:] += corners[:, :2]
    # All of them, so that the ids are the same in a file that has no box of some class.
    class_names = class_names or sorted(checked_names(dict.fromkeys(categories.values())) or ())
    labels = [categories[category] for _, category in found]
    ids = encode_labels(labels, len(labels), class_names)[0] if labels else np.zeros(0)
    return names, [places[i] for i, _ in found], np.column_stack([corners, ids]), class_names
