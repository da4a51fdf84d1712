"""The quick decoder of TFDS's PNGs gives TensorFlow's pixels, or leaves the file to it."""

import io

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from tests.data.support import in_order, prepare_tfds
from tfdist.data import from_tfds
from tfdist.data.images import png

PIXELS = np.random.default_rng(0).integers(256, size=(150, 160, 4), dtype=np.uint8)


def saved(mode, kind="PNG", **options):
    Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FILES = [
    *map(saved, ["L", "RGB", "RGBA", "LA", "P", "1"]),
    saved("RGB", transparency=tuple(PIXELS[0, 0, :3].tolist())),
    saved("RGB", "JPEG", quality=100),
    bytes(imagecodecs.png_encode(PIXELS[..., :3] * np.uint16(257))),
]


@pytest.fixture
def quick_calls(monkeypatch):
    calls, decode = [], imagecodecs.spng_decode
    monkeypatch.setattr(imagecodecs, "spng_decode", lambda c: calls.append(c) or decode(c))
    return calls


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_pixels_are_tensorflows(channels, quick_calls):
    feature = tfds.features.Image(shape=(None, None, channels))
    for content in FILES[:-2] if channels == 4 else FILES:
        found = png._decode(tf.constant(content), feature)
        np.testing.assert_array_equal(found, feature.decode_example(content), strict=True)
    assert quick_calls[0] == FILES[{1: 0, 3: 1, 4: 2}[channels]]


@pytest.mark.parametrize("spoil", [lambda c: c[:-30], lambda c: c[:999] + b"????" + c[1003:]])
def test_damage_is_still_an_error(spoil):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Invalid PNG"):
        png._decode(tf.constant(spoil(FILES[1])), tfds.features.Image())


def test_a_data_set_uses_it(tmp_path, quick_calls):
    images = np.stack([PIXELS[..., :3], PIXELS[..., 1:]])
    features = {"image": tfds.features.Image(shape=images.shape[1:])}
    examples = {"train": [{"image": image} for image in images]}
    pipeline = from_tfds(prepare_tfds(tmp_path, "noise", examples, features, shards=1), 2)
    quick_calls.clear()
    np.testing.assert_array_equal(in_order(pipeline)["image"], images, strict=True)
    assert len(set(quick_calls)) == 2
