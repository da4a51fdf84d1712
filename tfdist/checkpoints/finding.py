"""Finds a run's latest checkpoint on the chief, and hands it to workers that may share no disk."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdist.checkpoints import values
from tfdist.checkpoints.identity import Identity, differences, short_name
from tfdist.checkpoints.phases import Phases
from tfdist.checkpoints.series import Series
from tfdist.strategies.workers import OtherWorkerError, Workers


def find(phases: Phases, identity: Identity, if_different: str) -> tuple[Series, Any]:
    """Returns where this run's checkpoints go, and the state in its latest, if any."""
    series = Series(phases.folder, phases.name)
    state = series.read_latest()
    if state is None or not (found := differences(state["identity"], identity)):
        series.check_writable()
        return series, state
    if if_different == "new":
        phases.folder = os.path.join(phases.folder, f"run-{short_name(identity)}")
        return find(phases, identity, "refuse")
    raise ValueError(
        f"The checkpoint in {series.folder} is of another run: {found}. Undo that to resume it. "
        "To start afresh beside it, pass another directory, or if_different='new'."
    )


def from_chief(workers: Workers, read: Callable[[], Any]) -> Any:
    """Calls `read` on the chief alone, and returns its result everywhere."""
    if workers.count == 1:
        return read()
    arrays: list[np.ndarray] = []
    try:
        encoded = values.encode(read(), arrays) if workers.is_chief else None
    except Exception as error:
        workers.meet("the checkpoint", str(error))
        raise
    if problem := workers.meet("the checkpoint", "")[0]:
        raise OtherWorkerError(f"On the chief: {problem}")
    (message,) = workers.broadcast([json.dumps([encoded, len(arrays)]).encode()])
    encoded, count = json.loads(message)
    arrays = [np.asarray(workers.broadcast(arrays[at : at + 1])[0]) for at in range(count)]
    return values.decode(encoded, arrays)
