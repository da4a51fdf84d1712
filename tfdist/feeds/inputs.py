"""Reads the data arguments of `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfdist.common.arguments import optional_whole_number
from tfdist.data import examples as bulk
from tfdist.data import frames
from tfdist.data.builders.arrays import ArraySource, as_arrays
from tfdist.data.examples import present
from tfdist.data.pipeline import Pipeline
from tfdist.feeds.base import Feed
from tfdist.feeds.batches import Batches
from tfdist.feeds.class_weights import ClassWeights, WeightedSource
from tfdist.feeds.pipeline import PipelineFeed
from tfdist.feeds.sequences import SequenceFeed
from tfdist.feeds.stream import StreamFeed
from tfdist.feeds.streams import open_stream
from tfdist.strategies.replicas import Replicas

DEFAULT_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Names:
    """What the caller calls its arguments, for errors."""

    arrays: tuple[str, str, str] = ("x", "y", "sample_weight")
    batch_size: str = "batch_size"
    steps: str = "steps"


TRAINING = Names(steps="steps_per_epoch")
VALIDATION = Names(
    ("validation_data[0]", "validation_data[1]", "validation_data[2]"),
    "validation_batch_size",
    "validation_steps",
)


def is_batched(x: Any) -> bool:
    """Whether `x` makes its own batches."""
    kinds = (
        Pipeline,
        tf.data.Dataset,
        keras.utils.PyDataset,
        Iterator,
        tf.distribute.DistributedDataset,
    )
    # Torch's and Grain's go by name, since neither need be installed.
    bases = {(each.__module__.partition(".")[0], each.__name__) for each in type(x).__mro__}
    is_grain = not bases.isdisjoint({("grain", "MapDataset"), ("grain", "IterDataset")})
    return isinstance(x, kinds) or is_grain or any(name == "DataLoader" for _, name in bases)


def open_feed(
    data: tuple[Any, Any, Any],
    replicas: Replicas,
    names: Names,
    *,
    batch_size: int | None,
    steps: int | None,
    shuffle_seed: int | None = None,
    class_weight: Mapping[Any, float] | None = None,
    run_length: int = 1,
    steered: bool = False,
) -> Feed:
    """`data` is `(x, y, sample_weight)`. Without `shuffle_seed`, rows come in source order.

    Arrays that divide into runs of `run_length` keep those whole. With `steered`, the user's
    callbacks may change the data before it is read.
    """
    x = data[0]
    steps = optional_whole_number(names.steps, steps)
    batch_size = optional_whole_number(names.batch_size, batch_size)
    weights = None if class_weight is None else ClassWeights(class_weight)
    shuffle = shuffle_seed is not None
    if not is_batched(x):
        source = ArraySource(_packed(checked_arrays(data, names)))
        batch_size = batch_size or DEFAULT_BATCH_SIZE
        divides = source.num_rows % run_length == batch_size % run_length == 0
        groups = run_length if divides else None
        x = Pipeline(source, batch_size, groups=groups, seed=shuffle_seed)
    else:
        _refuse_beside_batches(data, batch_size, names)
        if not isinstance(x, Pipeline):
            name, carry_on = names.arrays[0].removesuffix("[0]"), names is TRAINING
            most = None if carry_on else steps
            stream = open_stream(name, x, shuffle=shuffle, most=most, steered=steered)
            steps = _within_limit(steps, stream.length)
            if steps is None and stream.is_endless:
                raise ValueError(
                    f"{name} never ends, and {names.steps} is None. Pass {names.steps}."
                )
            transform = (lambda batch: batch) if weights is None else weights.add_to
            return StreamFeed(Batches(stream, steps, carry_on), replicas, transform)
    x = x if names is TRAINING else x.for_evaluation()
    x = x.replace(
        source=x.source if weights is None else WeightedSource(x.source, weights),
        shuffle=shuffle and x.shuffle,
        given_seed=replicas.workers.meet("the choice of an order", x.seed)[0],
    )
    return (SequenceFeed if x.padding else PipelineFeed)(
        x,
        replicas,
        steps=_within_limit(steps, x.steps_per_epoch),
        carry_on=names is TRAINING,
        read_often=names in (TRAINING, VALIDATION),
        steered=steered,
    )


def for_inputs_of(model: keras.Model, x: Any) -> Any:
    """Gives each input of a model its own column, if `x` is a DataFrame that has them all."""
    inputs = getattr(model, "input", None) if frames.is_frame(x) else None
    if isinstance(inputs, Mapping) and (len(inputs) > 1 or inputs.keys() <= set(x.columns)):
        names = list(inputs)
    elif isinstance(inputs, list | tuple) and len(inputs) > 1:
        names = [each.name for each in inputs]
    else:
        return x
    if missing := [name for name in names if name not in x.columns]:
        raise ValueError(
            f"x has no column {missing[0]!r}, which is an input of model {model.name!r}. Name "
            "each input after a column, or pass an array for each."
        )
    columns = frames.as_dict(x[names], "x")
    return columns if isinstance(inputs, Mapping) else tuple(columns.values())


def hold_out(data: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    """Splits off the last rows, as Keras's `validation_split` does."""
    if is_batched(data[0]):
        raise ValueError(
            f"validation_split={fraction} works on arrays only, and x is a "
            f"{type(data[0]).__name__}. Pass validation_data instead."
        )
    arrays = checked_arrays(data, TRAINING)
    rows = len(present(arrays)[0])
    kept = math.floor(rows * (1.0 - fraction))
    if not 0 < kept < rows:
        raise ValueError(
            f"validation_split={fraction} leaves one side of the {rows} rows empty. "
            "Pass a fraction between 0 and 1 that leaves rows on both."
        )

    def part(rows: slice) -> Any:
        return tf.nest.map_structure(lambda array: None if array is None else array[rows], arrays)

    return part(slice(kept)), part(slice(kept, None))


def validation_arguments(validation_data: Any) -> tuple[Any, Any, Any]:
    if not isinstance(validation_data, tuple | list):
        return validation_data, None, None
    if not 1 <= len(validation_data) <= 3:
        raise ValueError(
            f"validation_data has {len(validation_data)} items. "
            "Pass (x, y), (x, y, sample_weight), a Pipeline or a dataset."
        )
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(tuple(validation_data))
    return x, y, sample_weight


def checked_arrays(data: tuple[Any, Any, Any], names: Names, is_batch: bool = False) -> Any:
    """`(x, y, sample_weight)` as NumPy arrays. Like Keras, it makes a pandas Series a column."""

    def shaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: shaped(item) for key, item in value.items()}
        if bulk.is_nested(value):
            return bulk.like(value, list(map(shaped, value)))
        return value.to_frame() if hasattr(value, "to_frame") else value

    return as_arrays(tuple(map(shaped, data)), *names.arrays, is_batch=is_batch)


def _within_limit(steps: int | None, length: int | None) -> int | None:
    """Applies `keras.config.set_max_steps_per_epoch` to `steps`, or else to the data's `length`."""
    most = keras.config.max_steps_per_epoch()
    if not most or most >= (steps or length or math.inf):
        return steps
    warnings.warn(f"Limiting steps_per_epoch to {most}", stacklevel=2)
    return int(most)


def _packed(arrays: tuple[Any, Any, Any]) -> Any:
    x, y, sample_weight = arrays
    return arrays if sample_weight is not None else keras.utils.pack_x_y_sample_weight(x, y)


def _refuse_beside_batches(
    data: tuple[Any, Any, Any], batch_size: int | None, names: Names
) -> None:
    kind = type(data[0]).__name__
    if isinstance(data[0], tf.distribute.DistributedDataset):
        raise TypeError(f"{names.arrays[0]} is already distributed. Pass the dataset it came from.")
    for name, value in zip(names.arrays[1:], data[1:], strict=True):
        if value is not None:
            raise ValueError(
                f"{name} was given beside a {kind}. Leave it out, and let the {kind} yield it."
            )
    if batch_size is not None and isinstance(data[0], Pipeline):
        raise ValueError(
            f"{names.batch_size}={batch_size} was given beside a Pipeline, which has its own "
            f"({data[0].batch_size}). Leave it out, or pass it to the pipeline's builder."
        )
