"""Runs the stages of one trace on any replica, and keeps what it has compiled for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist.engine.compiler import replaying
from tfdist.engine.compiler.functions import ReplicaFunction
from tfdist.engine.plan import StepPlan
from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Tensors
from tfdist.internals import graphs

# It takes a function that translates the handles which the trace has captured, and then tensors.
type StageFunction = Callable[..., Tensors]


class StageRunner:
    """Adds a call of a stage to the current graph. A TPU gets the stage's operations instead."""

    def __init__(
        self, trace: Any, variables: ReplicaVariables, plan: StepPlan, is_cut: bool
    ) -> None:
        self._trace, self._variables, self._plan, self._is_cut = trace, variables, plan, is_cut
        self._functions: dict[object, ReplicaFunction] = {}

    def __call__(
        self,
        stage: StageFunction | None,
        variables: ReplicaVariables,
        replica: int,
        given: Tensors,
        xla: bool | None = None,
    ) -> Tensors:
        """No stage stands for the whole trace. `xla` overrides the plan, for all of the stage."""
        if self._plan.loop.value == "tpu":
            if stage:
                return stage(functools.partial(variables.handle_on, 0), *given)
            return replaying.inlined(self._trace, variables, given)
        specs = replaying.specs_of(given) if stage else ()
        if (key := (stage, xla, specs)) not in self._functions:
            trace = self._trace
            if stage:
                trace = graphs.traced(lambda *each: stage(_same, *each), specs, inlined=False)
            own = self._variables, self._plan, self._is_cut
            self._functions[key] = ReplicaFunction(trace, *own, xla)
        return self._functions[key](replica, given)


def _same(handle: tf.Tensor) -> tf.Tensor:
    return handle
