"""Keeps the workers of a cluster doing the same thing."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdist.feeds.base import Feed
from tfdist.internals import keras_api
from tfdist.internals.optimizer_api import current_rate, unwrapped
from tfdist.strategies.workers import Workers
from tfdist.training.descriptions import describe

_WEIGHTS = "the model's weights"
_FIXES = {
    "data": "Load the same data in the same order on each worker, and seed any shuffle or split of "
    "your own. Do not shard it: tfdist does.",
    "tables": "Adapt them to the same, whole data on every worker, or give all one vocabulary.",
    _WEIGHTS: "Load or set weights on every worker, not on the chief alone.",
}


def check_agreement(workers: Workers, call: str, facts: Mapping[str, Any]) -> None:
    """Raises on every worker if any differs from the chief. A fact of None matches anything."""
    chiefs, *others = workers.meet(f"the checks of tfdist.{call}", facts)
    for rank, theirs in enumerate(others, start=1):
        for name in {**chiefs, **theirs}:
            pair = chiefs.get(name, "absent"), theirs.get(name, "absent")
            if None in pair or _same(name, *pair):
                continue
            values = (
                "" if name == _WEIGHTS else f": worker 0 has {pair[0]}, worker {rank} has {pair[1]}"
            )
            fix = next(
                (fix for topic, fix in _FIXES.items() if topic in name),
                "Pass the same on every worker.",
            )
            raise ValueError(f"Workers 0 and {rank} disagree on {name}{values}. {fix}")


def check_rows(workers: Workers, what: str, feed: Feed) -> None:
    """Raises on every worker if any has other rows than the chief. Their order may differ."""
    own = json.dumps(feed.marks(), default=np.ndarray.tolist) if workers.is_chief else ""
    marks = json.loads(workers.broadcast([own.encode()])[0])
    marks = {k: np.reshape(v, (-1, 2)) if isinstance(v, list) else v for k, v in marks.items()}
    verdicts = workers.meet(f"the check of the {what}", workers.is_chief or feed.holds(marks))
    if False in verdicts:
        raise ValueError(
            f"Workers 0 and {verdicts.index(False)} disagree on the rows of the {what}, as the "
            f"model gets them. {_FIXES['data']} Give any function that makes or changes rows the "
            "same values and seeds on each worker."
        )


def _same(name: str, first: Any, second: Any) -> bool:
    if name == _WEIGHTS and len(first) == len(second):
        # Machines of different kinds may round an update differently.
        return bool(np.allclose(first, second, rtol=1e-4, atol=0, equal_nan=True))
    return bool(first == second)


def model_facts(model: keras.Model, compiled: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for index, layer in enumerate(keras_api.all_layers(model)):
        facts[f"the model's layer {index}"] = describe(layer)
    facts["the model's shapes"] = zlib.crc32(
        repr([(w.shape, w.trainable) for w in model.weights]).encode()
    )
    facts[_WEIGHTS] = [_checksum(weight) for weight in model.weights]
    if compiled:
        facts["the loss"] = json.dumps(keras.tree.flatten(model.loss), default=describe)
        if optimizer := unwrapped(model.optimizer):
            facts["the optimizer"] = describe(optimizer)
            facts["the learning rate"] = f"{current_rate(optimizer):.5g}"
    return facts


def _checksum(variable: keras.Variable) -> float:
    return float(np.abs(np.asarray(variable.numpy(), np.float64)).sum())


def follow_chief(model: keras.Model, workers: Workers) -> None:
    """Makes every worker's weights and optimizer equal to the chief's, to the last bit.

    A callback may have restored them on the chief alone.
    """
    if workers.count == 1:
        return
    variables = [*model.weights, *(model.optimizer.variables if model.optimizer else ())]
    checksums = workers.meet("the start or end of training", list(map(_checksum, variables)))
    for index, variable in enumerate(variables):
        if len({repr(each[index]) for each in checksums}) > 1:
            variable.assign(workers.broadcast([variable.numpy()])[0])
