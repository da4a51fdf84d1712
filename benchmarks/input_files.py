"""Writes the files that `benchmarks.inputs` reads, once for each folder."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.common.extras import require

LARGE_SIDE = 32768  # Of 16 bits each, that makes 2 GiB.
_BAND = 256
_SHARDS = 8


def once(write: Callable[..., None]) -> Callable[..., Path]:
    @functools.wraps(write)
    def written(root: Path, *options: Any) -> Path:
        folder = root / "-".join([write.__name__, *map(str, options)])
        done = folder.with_suffix(".done")
        if not done.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write(folder, *options)
            done.touch()
        return folder

    return written


def small_images(rows: int = 60_000) -> tuple[np.ndarray, np.ndarray]:
    """Returns random images and their labels, in Fashion-MNIST's shapes."""
    random = np.random.default_rng(0)
    return random.integers(256, size=(rows, 28, 28, 1), dtype=np.uint8), np.arange(rows) % 10


@once
def jpegs(folder: Path, count: int, height: int, width: int) -> None:
    """Writes crops of scikit-learn's two photographs, which compress as real images do."""
    pillow = require("PIL.Image", "images")
    photos = require("sklearn.datasets", "recipes").load_sample_images().images
    for number in range(count):
        crop = pillow.fromarray(photos[number % 2][number % 50 :, number % 97 :])
        (folder / str(number % 10)).mkdir(exist_ok=True)
        crop.resize((width, height)).save(folder / f"{number % 10}/{number}.jpg", quality=90)


@once
def records(folder: Path, count: int, size: int) -> None:
    random = np.random.default_rng(0)
    for shard in range(_SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for row in range(count // _SHARDS):
                example = tf.train.Example()
                example.features.feature["x"].bytes_list.value.append(random.bytes(size))
                example.features.feature["y"].int64_list.value.append(row % 10)
                writer.write(example.SerializeToString())


@once
def prepared(folder: Path, count: int, side: int) -> None:
    import tensorflow_datasets as tfds

    photo = require("sklearn.datasets", "recipes").load_sample_images().images[0]
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(side, side, 3)),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
    )
    shards = np.array_split(np.arange(count), _SHARDS)
    for shard, rows in enumerate(shards):
        name = f"crops-train.tfrecord-{shard:05}-of-{_SHARDS:05}"
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for row in rows.tolist():
                crop = photo[row % 199 :, row % 311 :][:side, :side]
                writer.write(features.serialize_example({"image": crop, "label": row % 10}))
    split = tfds.core.SplitInfo("train", list(map(len, shards)), num_bytes=count * side * side * 3)
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=[split],
        supervised_keys=("image", "label"),
        version="1.0.0",
    )


def _band() -> np.ndarray:
    return np.random.default_rng(0).integers(4096, size=(_BAND, LARGE_SIDE), dtype=np.uint16)


@once
def large_tiff(folder: Path) -> None:
    tiles = np.split(_band(), LARGE_SIDE // _BAND, axis=1) * (LARGE_SIDE // _BAND)
    require("tifffile", "images").imwrite(
        folder / "scan.tif", iter(tiles), shape=(LARGE_SIDE,) * 2, dtype="u2", tile=(_BAND,) * 2
    )


@once
def large_dicom(folder: Path) -> None:
    pydicom = require("pydicom", "images")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(band := _band(), "MONOCHROME2", 12)
    header.Rows = LARGE_SIDE
    del header.PixelData
    header.save_as(folder / "scan.dcm", enforce_file_format=True)
    with open(folder / "scan.dcm", "ab") as file:
        file.write(struct.pack("<HH2s2xI", 0x7FE0, 0x0010, b"OW", 2 * LARGE_SIDE**2))
        for _ in range(LARGE_SIDE // _BAND):
            file.write(band.data)
