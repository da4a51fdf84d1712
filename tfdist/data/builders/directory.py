"""Folders of images as a source."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfdist.common.log import log
from tfdist.data.bad_files import BadFiles, some_of
from tfdist.data.builders.files import FileSource, pipeline_of
from tfdist.data.classes import named_classes
from tfdist.data.examples import objects
from tfdist.data.files import layouts, storage
from tfdist.data.files.listing import Path, files_under, find_files, visible
from tfdist.data.files.natural_order import naturally_sorted
from tfdist.data.files.pairing import pair_by_name
from tfdist.data.images.decoding import Decoder
from tfdist.data.images.formats import EXTENSIONS, is_image
from tfdist.data.images.masks import Color, Colors, MaskCoding
from tfdist.data.images.sources import Images, ImagesAndMasks
from tfdist.data.pipeline import Pipeline
from tfdist.data.source import Source
from tfdist.data.subsets import PerRow


def from_directory(
    directory: Path,
    batch_size: int,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = 3,
    class_names: Sequence[str] | None = None,
    masks: Path | Callable[[str], Any] | None = None,
    colors: Colors | None = None,
    void: Color | None = None,
    groups: int | PerRow | None = None,
    group_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    max_bad_files: int = 0,
) -> Pipeline:
    """Makes a pipeline of the images in a folder, with their classes or masks.

    Args:
        directory: A folder that holds a folder for each class, or the folders "images" and "masks",
            or just images.
        batch_size: The number of rows in a step, over all replicas together.
        image_size: The side, or the (height, width), to resize to. Without it, images keep their
            sizes, which may differ only if `batch_size` is 1.
        channels: 1 gives grey, 3 RGB and 4 RGBA. None keeps the file's own.
        class_names: The name of each class id. By default, these are the sorted names that occur.
        masks: A folder or a pattern whose files are paired with the images by name, or a function
            from an image's path to its mask's.
        colors: The colours of each class in colour-coded masks, as a list or as a dict by class
            name.
        void: The value or colour of mask pixels that have no class. They get the id 255.
        groups: Rows that must stay together and in order. Pass a run length, an id for each row, a
            column's name, or a function from a path to its group's id.
        group_size: How many rows each group must have. An error names the incomplete groups.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
        max_bad_files: How many missing or damaged files may be left out, with their groups. One
            more raises `BadFileError`.

    Returns:
        A pipeline of `(image, class id)`, of `(image, mask)`, or of images alone. Images are floats
        from 0 to 255.
    """
    decoder, bad_files = Decoder(image_size, channels), BadFiles(max_bad_files)
    folder = _existing("directory", directory)
    if masks is None and (pair := layouts.image_and_mask_folders(folder)):
        folder, masks = pair
    singly = batch_size == 1
    source: Source
    if masks is not None:
        images, mask_paths = _paired(folder, masks, bad_files)
        files = FileSource(images, None, None, bad_files)
        coding = MaskCoding(colors, void, class_names)
        source = ImagesAndMasks(files, decoder, mask_paths, coding, singly)
    elif colors is not None or void is not None:
        raise ValueError("colors and void are for masks. Pass the folder of those as masks.")
    else:
        source = Images(_labelled_by_folder(folder, class_names, bad_files), decoder, singly)
    return pipeline_of(source, batch_size, groups, group_size, shuffle, seed)


def _paired(folder: str, masks: Any, bad_files: BadFiles) -> tuple[np.ndarray, np.ndarray]:
    paths = _images_under(folder)
    if callable(masks):
        found = objects([os.fspath(masks(path)) for path in paths])
    elif storage.is_folder(storage.as_path(masks)):
        found = _images_under(storage.as_path(masks))
    else:
        found = find_files(masks, "masks")
    taken = set(map(os.path.abspath, found))  # The masks may lie among the images.
    own = np.array([os.path.abspath(path) not in taken for path in paths])
    if not own.any():
        raise ValueError(
            f"masks={masks!r} gives all the images too. Pass the masks' own folder, or a pattern "
            "such as '**/*_mask.png'."
        )
    if callable(masks):
        return paths[own], found[own]
    return pair_by_name(list(paths[own]), list(found), bad_files)


def _labelled_by_folder(
    folder: str, class_names: Sequence[str] | None, bad_files: BadFiles
) -> FileSource:
    paths = _images_under(folder)
    layouts.refuse_masks_among(paths, folder, class_names or ())
    start = len(os.path.join(folder, ""))
    labels = np.array([path[start : path.find("/", start) + 1][:-1] for path in paths], object)
    loose = labels == ""
    if loose.all():
        return FileSource(paths, None, class_names, bad_files)
    if loose.any():
        log.warning(
            "Leaving out images that are in no class's folder: %s.", some_of(list(paths[loose]))
        )
    # An empty folder still is a class, as it is in Keras: the ids after it must not shift.
    names = named_classes(visible(folder)[1]) if class_names is None else class_names
    return FileSource(paths[~loose], labels[~loose], names, bad_files)


def _existing(name: str, path: Path) -> str:
    folder = storage.as_path(path)
    if not storage.is_folder(folder):
        raise FileNotFoundError(f"{name}={folder!r} is not a folder. Pass one that holds images.")
    return folder


def _images_under(folder: str) -> np.ndarray:
    images = []
    others: collections.Counter[str] = collections.Counter()
    for path in files_under(folder):
        if is_image(path):
            images.append(path)
        else:
            others[os.path.splitext(path)[1] or "without an extension"] += 1
    ignored = some_of([f"{count} {kind}" for kind, count in others.most_common()])
    if not images:
        raise FileNotFoundError(
            f"{folder} holds no image ({', '.join(sorted(EXTENSIONS))}), and {ignored or 'no'} "
            "other files. For other formats, use from_large_images, or from_files with `.map`."
        )
    if others:
        log.warning("Ignoring files in %s that are not images: %s.", folder, ignored)
    return naturally_sorted(images)
