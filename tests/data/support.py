"""Small files to read, and ways to read pipelines."""

from unittest import mock

import numpy as np
import tensorflow as tf
from PIL import Image

from tfdist.data.examples import each_leaf


def batches(pipeline, *position, **named):
    return list(pipeline.dataset(*position, **named).as_numpy_iterator())


def whole(pipeline, epoch=0):
    """An epoch's rows, joined."""
    return each_leaf(lambda *parts: np.concatenate(parts), *batches(pipeline, epoch))


def in_order(pipeline):
    return whole(pipeline.for_evaluation())


def save(path, pixels=None, **options):
    """`pixels` may be an array, an image, or one grey value."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels is None:
        path.touch()
        return path
    if isinstance(pixels, int):
        pixels = np.full((4, 4), pixels, np.uint8)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def paletted(ids, colors):
    image = Image.fromarray(np.asarray(ids, np.uint8))
    image.putpalette(np.ravel(colors).tolist())
    return image


def write_records(path, records, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def write_dicom(path, pixels, kind="MONOCHROME2", bits=None, compression=None, **attributes):
    import pydicom

    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    header.BitsStored = bits or header.BitsStored
    header.HighBit = header.BitsStored - 1
    header.update(attributes)
    if compression:
        header.compress(compression)
    header.save_as(path, enforce_file_format=True)
    return path


def prepare_tfds(folder, name, examples, features, file_format="tfrecord", shards=3, **options):
    """`examples` has a list of dicts for each split."""
    import tensorflow_datasets as tfds

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features_dict = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(
                builder=self, features=features_dict, disable_shuffling=True, **options
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in examples}

        def _generate_examples(self, split):
            yield from enumerate(examples[split])

    Builder.name = name
    config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
    with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        builder = Builder(data_dir=folder, file_format=file_format)
        builder.download_and_prepare(download_config=config)
    return builder
