"""Writing a trained model for use without tfdist."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from tfdist import platforms
from tfdist.common.log import log
from tfdist.data.files import storage
from tfdist.internals import tf_api

KERAS_FILE = "model.keras"


def export(model: keras.Model, directory: str | os.PathLike[str] | None = None) -> str:
    """Writes a SavedModel into `directory`, and "model.keras" beside its files.

    Both load without tfdist. Only the chief writes, and it replaces an earlier export there.

    Args:
        model: A built Keras model.
        directory: A local or remote folder. By default it is the platform's folder for models.

    Returns:
        The folder.
    """
    folder = storage.folder_path(platforms.folder_or(platforms.folders().model, directory))
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"model={model!r} is not a built Keras model. Train it or call it first.")
    if not platforms.is_chief():
        return folder
    with tempfile.TemporaryDirectory(prefix="tfdist-") as local, tf_api.outside_strategy():
        model.save(os.path.join(local, KERAS_FILE))
        try:
            model.export(local, format="tf_saved_model", verbose=False)
        finally:  # The weights are not lost with a model that cannot be traced.
            # A server takes a folder as ready once it has "saved_model.pb".
            for path in sorted(Path(local).rglob("*"), key=lambda p: p.name == "saved_model.pb"):
                target = os.path.join(folder, path.relative_to(local))
                tf.io.gfile.makedirs(target if path.is_dir() else os.path.dirname(target))
                if path.is_file():
                    tf.io.gfile.copy(str(path), target, overwrite=True)
    log.info("Exported the model to %s.", folder)
    return folder
