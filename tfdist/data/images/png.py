"""Decodes PNGs inside a graph with imagecodecs, which does under half of TensorFlow's work."""

from __future__ import annotations

import contextlib
import importlib.util
import struct
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.common.extras import require
from tfdist.data.images.ordinary import MAX_PIXELS

_START, _END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_HEADER = struct.Struct(">16xIIBB")
_CHANNELS_OF_KIND = {2: 3, 6: 4, 0: 1}
_LEAST_BYTES = 16 << 10  # For less, the call into Python costs more than it saves.


def quick_decoders(features: Any) -> dict[str, Any] | None:
    """Returns TFDS's `decoders` for those of `features` that may be large 8-bit images."""
    import tensorflow_datasets as tfds

    def suits(feature: Any) -> bool:
        if type(feature) is not tfds.features.Image or feature.np_dtype != np.uint8:
            return False
        return (tf.TensorShape(feature.shape).num_elements() or _LEAST_BYTES) >= _LEAST_BYTES

    if not (isinstance(features, tfds.features.FeaturesDict) and _is_installed()):
        return None
    decoder = tfds.decode.make_decoder()(_decode)
    return {name: decoder() for name, feature in features.items() if suits(feature)} or None


def _is_installed() -> bool:
    return importlib.util.find_spec("imagecodecs") is not None


def _decode(encoded: tf.Tensor, feature: Any) -> tf.Tensor:
    """Gives what `feature` would, and leaves to it all that is unusual or damaged."""

    def usually() -> tf.Tensor:
        return feature.decode_example(encoded)

    def quickly() -> tf.Tensor:
        # In an array, since eager execution would cut a single string at its first zero.
        pixels = tf.numpy_function(
            lambda one: _plain_pixels(one[0], feature.shape[-1]), [encoded[None]], tf.uint8
        )
        return tf.cond(tf.size(pixels) > 0, lambda: pixels, usually)

    is_png = tf.strings.substr(encoded, 0, len(_START)) == _START
    pixels = tf.cond(is_png & (tf.strings.length(encoded) >= _LEAST_BYTES), quickly, usually)
    pixels.set_shape(feature.shape)
    return pixels


def _plain_pixels(content: bytes, channels: int | None) -> np.ndarray:
    """Returns the pixels of a whole PNG that needs no conversion, or else none."""
    width, height, bits, kind = _HEADER.unpack_from(content)
    own = _CHANNELS_OF_KIND.get(kind, 0)
    if bits == 8 and own == channels and width * height <= MAX_PIXELS and content.endswith(_END):
        with contextlib.suppress(RuntimeError, ValueError):
            pixels = require("imagecodecs", "images").spng_decode(content)
            return pixels.reshape(height, width, own)
    return np.empty((0, 0, 0), np.uint8)
