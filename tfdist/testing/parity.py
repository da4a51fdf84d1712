"""Checks that tfdist trains a model as Keras does on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tfdist.callbacks import Checkpoint, Warmup
from tfdist.common.arguments import whole_number
from tfdist.data.examples import present
from tfdist.engine.cache import ModelCache
from tfdist.feeds.inputs import DEFAULT_BATCH_SIZE, is_batched


def assert_trains_the_same(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    replicas: int = 2,
    atol: float = 1e-5,
    **fit_options: Any,
) -> None:
    """Trains a model from `build_model` with Keras on one device and with tfdist, and compares.

    A model that draws random numbers or has BatchNorm cannot match Keras, and neither can a run
    with an augmented pipeline, a `Warmup` or a `Checkpoint`. For those, tfdist on one replica is
    the reference, with the same `micro_batch_size`. Rows come unshuffled. Use SGD: Adam magnifies
    rounding errors. This calls `keras.utils.set_random_seed`.

    Args:
        build_model: Returns a new, compiled model.
        x: Data that comes in the same order each time it is read.
        y: The targets, if `x` is arrays.
        replicas: How many replicas tfdist trains on. So many devices must exist.
        atol: The tolerance, both absolute and relative.
        **fit_options: Passed on to `tfdist.fit`.

    Raises:
        AssertionError: A weight or a logged value differs. The message names the first.
    """
    whole_number("replicas", replicas, minimum=2)
    if isinstance(x, Iterator):
        raise TypeError("x is a generator, but it must be read twice. Pass arrays or a dataset.")
    options = {"verbose": 0, **fit_options, "shuffle": False}
    own = {
        "seed": options.pop("seed", 0),
        "micro_batch_size": options.pop("micro_batch_size", None),
    }
    model = _built(build_model, tfdist.mirrored(replicas))
    like_keras = _can_match_keras(model, x, y, options)
    if not like_keras:
        own["micro_batch_size"] = own["micro_batch_size"] or _share(
            x, options.get("batch_size"), replicas
        )
    history = tfdist.fit(model, x, y, **own, **options).history
    if like_keras:
        reference = _built(build_model, tf.distribute.get_strategy())
        reference.jit_compile = False
        one_history = reference.fit(**_for_keras({"x": x, "y": y, **options})).history
    else:
        reference = _built(build_model, tfdist.mirrored(1))
        one_history = tfdist.fit(reference, x, y, **own, **options).history

    weights, one_weights = model.weights, reference.weights
    source = "Keras on one device" if like_keras else "one"
    pairs = [
        (f"Weight {b.path!r}", a.numpy(), b.numpy())
        for a, b in zip(weights, one_weights, strict=True)
    ]
    pairs += [(f"History {name!r}", history[name], one_history[name]) for name in one_history]
    for name, several, one in pairs:
        if not np.isfinite(one).all():
            raise AssertionError(f"{name} is not finite, even on one replica.")
        message = f"{name} differs between {replicas} replicas (actual) and {source} (desired)."
        np.testing.assert_allclose(several, one, rtol=atol, atol=atol, err_msg=message)


def _built(build_model: Callable[[], keras.Model], strategy: tf.distribute.Strategy) -> keras.Model:
    keras.utils.set_random_seed(0)
    with strategy.scope():
        return build_model()


def _can_match_keras(model: keras.Model, x: Any, y: Any, options: dict[str, Any]) -> bool:
    if isinstance(x, tfdist.data.Pipeline) and x.source.is_random:
        return False
    if any(
        isinstance(c, (Checkpoint, Warmup)) for c in keras.tree.flatten(options.get("callbacks"))
    ):
        return False
    tfdist.explain(model, x, y, **options | {"verbose": 0})
    return not any(
        each.prepared.traits.depends_on_micro_batches
        for each in ModelCache.of(model).loops.values()
    )


def _for_keras(arguments: dict[str, Any]) -> dict[str, Any]:
    """A pipeline becomes its batches, in source order."""
    for name, data in arguments.items():
        if isinstance(data, tfdist.data.Pipeline):
            arguments[name] = data.replace(shuffle=False).dataset()
    return arguments


def _share(x: Any, batch_size: int | None, replicas: int) -> int:
    if isinstance(x, tfdist.data.Pipeline):
        return x.order.share_size(replicas)
    if is_batched(x):
        first = x[0] if isinstance(x, keras.utils.PyDataset) else next(iter(x))
        batch_size = len(present(first)[0])
    return -(-(batch_size or DEFAULT_BATCH_SIZE) // replicas)
