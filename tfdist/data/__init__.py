"""Pipelines whose order is a function of the seed, the batch size and the groups."""

from tfdist.data.albumenting import albumentations
from tfdist.data.auditing import Audit, audit
from tfdist.data.bad_files import BadFileError
from tfdist.data.builders.arrays import from_arrays
from tfdist.data.builders.directory import from_directory
from tfdist.data.builders.files import from_files
from tfdist.data.builders.large_images import from_large_images
from tfdist.data.builders.series import from_series
from tfdist.data.builders.tables import from_csv, from_parquet
from tfdist.data.builders.tfds import from_tfds
from tfdist.data.builders.tfrecords import from_tfrecords
from tfdist.data.images.box_files import read_boxes
from tfdist.data.pipeline import Pipeline
from tfdist.data.stitching.boxes import stitch_boxes
from tfdist.data.stitching.masks import stitch_masks

__all__ = [
    "Audit",
    "BadFileError",
    "Pipeline",
    "albumentations",
    "audit",
    "from_arrays",
    "from_csv",
    "from_directory",
    "from_files",
    "from_large_images",
    "from_parquet",
    "from_series",
    "from_tfds",
    "from_tfrecords",
    "read_boxes",
    "stitch_boxes",
    "stitch_masks",
]
