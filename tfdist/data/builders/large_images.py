"""Tiles of images that are too large to load, as a source."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfdist.common.arguments import one_of, optional_whole_number
from tfdist.data.bad_files import BadFiles
from tfdist.data.builders.files import FileSource, Labels, pipeline_of
from tfdist.data.classes import checked_names
from tfdist.data.files.listing import Paths, find_files
from tfdist.data.files.pairing import pair_by_name
from tfdist.data.images.box_files import ImageBoxes
from tfdist.data.images.boxes import Boxes, GivenBoxes
from tfdist.data.images.decoding import checked_size
from tfdist.data.images.masks import Color, Colors, MaskCoding
from tfdist.data.images.tiles import TileOptions, Tiles
from tfdist.data.pipeline import Pipeline
from tfdist.data.subsets import PerRow


def from_large_images(
    paths: Paths,
    batch_size: int,
    *,
    tile_size: int | Sequence[int] = 256,
    stride: int | Sequence[int] | None = None,
    tiles_per_image: int | None = None,
    channels: int | None = None,
    normalize: bool | Sequence[float] = False,
    with_position: bool = False,
    labels: Labels | None = None,
    masks: Paths | Callable[[str], Any] | None = None,
    colors: Colors | None = None,
    void: Color | None = None,
    boxes: GivenBoxes | None = None,
    max_boxes: int = 100,
    near_boxes: float = 0.0,
    min_visible: float = 0.0,
    class_names: Sequence[str] | None = None,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline of tiles from TIFF, DICOM and `.npy` files, reading only what each needs.

    Args:
        paths: A list, which keeps its order, or a pattern or a folder, whose files are sorted
            naturally.
        batch_size: The number of rows in a step, over all replicas together.
        tile_size: The side of a tile, or its (height, width).
        stride: The distance from one tile to the next. By default it is `tile_size`.
        tiles_per_image: Samples this many tiles at new places in each epoch, instead of covering
            the image. Then no file is opened before its turn.
        channels: 1 or 3 converts between grey and colour. By default, channels stay as stored.
        normalize: True maps the file's window, the range of its bits or else that of its values to
            between 0 and 1. A pair (low, high) maps that range instead.
        with_position: Whether `x` is a dict of "tile", "image" (its number) and "offset" (top,
            left).
        labels: A label for each image, or a function of the path.
        masks: A list in the order of `paths`, a function of the path, or a pattern or folder whose
            files are paired by name.
        colors: The colours of each class in colour-coded masks, as a list or as a dict by class
            name.
        void: The value or colour of mask pixels that have no class. They get the id 255.
        boxes: For each image, rows of (left, top, right, bottom) and perhaps a class. Pass a list,
            a dict by path as `read_boxes` returns it, or a function of the path.
        max_boxes: A tile's boxes are padded to [max_boxes, 5], with the class -1.
        near_boxes: The share of the `tiles_per_image` that are placed around a box.
        min_visible: A tile leaves out a box of which it holds less than this share.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of tiles, or of `(tile, y)`. Tiles are floats of [height, width, channel],
        rescaled as the file says and bright where high. `y` is the label, the mask or the boxes, or
        a dict of those if there are several.
    """
    one_of("channels", channels, (None, 1, 3))
    if tiles_per_image is not None and stride is not None:
        raise ValueError("Both stride and tiles_per_image were given. Pass one of them.")
    if masks is None and (colors is not None or void is not None):
        raise ValueError("colors and void are for masks. Pass those as masks.")
    for name, share in ("near_boxes", near_boxes), ("min_visible", min_visible):
        if not 0 <= share <= 1 or (share and boxes is None):
            raise ValueError(f"{name}={share!r} is not valid. Pass boxes, and a share from 0 to 1.")
    if near_boxes and tiles_per_image is None:
        raise ValueError("near_boxes is for sampled tiles. Pass tiles_per_image too.")
    box_names = None if masks is not None or labels is not None else checked_names(class_names)
    if isinstance(boxes, ImageBoxes) and boxes.class_names:
        if box_names not in (None, boxes.class_names):
            raise ValueError(
                f"class_names={class_names!r} differ from those of the boxes, "
                f"{boxes.class_names}. Pass them to read_boxes."
            )
        box_names = boxes.class_names
        class_names = box_names if masks is None and labels is None else class_names
    images, bad_files = find_files(paths), BadFiles(max_bad_files)
    count = len(images)
    mask_of: Callable[[int], str] | None = None
    if masks is not None:
        images, mask_of = _with_masks(images, masks, bad_files)
        listed = any(isinstance(each, Sequence | np.ndarray) for each in (labels, boxes))
        if len(images) < count and listed:
            raise ValueError(
                "Some images have no mask. Pass labels and boxes as functions of the path."
            )
    coding = MaskCoding(colors, void, class_names)
    files = FileSource(images, labels, coding.class_names, bad_files)
    tile = checked_size("tile_size", tile_size)
    options = TileOptions(
        size=tile,
        stride=tile if stride is None else checked_size("stride", stride),
        per_image=optional_whole_number("tiles_per_image", tiles_per_image),
        near_boxes=float(near_boxes),
        channels=channels,
        normalize=_checked_range(normalize),
        with_position=with_position,
        mask_of=mask_of,
        coding=coding,
        boxes=None if boxes is None else Boxes(boxes, images, max_boxes, min_visible, box_names),
    )
    return pipeline_of(Tiles(files, options), batch_size, groups, group_size, shuffle, seed)


def _checked_range(normalize: Any) -> bool | tuple[float, float]:
    if not np.ndim(normalize):
        return bool(normalize)
    if np.shape(normalize) != (2,) or not normalize[0] < normalize[1]:
        raise ValueError(f"normalize={normalize!r} is not valid. Pass True, or (low, high).")
    return float(normalize[0]), float(normalize[1])


def _with_masks(
    images: np.ndarray, masks: Any, bad_files: BadFiles
) -> tuple[np.ndarray, Callable[[int], str]]:
    if callable(masks):
        return images, lambda image: os.fspath(masks(os.fspath(images[image])))
    found = find_files(masks, "masks")
    if isinstance(masks, str | os.PathLike | set) and len(images) + len(found) > 2:
        # A pattern for the images may match the masks too.
        own = set(found)
        candidates = [path for path in map(os.fspath, images) if path not in own]
        images, found = pair_by_name(candidates, list(found), bad_files)
    elif len(found) != len(images):
        raise ValueError(f"masks has {len(found)} paths for {len(images)} images. Pass one each.")
    return images, lambda image: os.fspath(found[image])
