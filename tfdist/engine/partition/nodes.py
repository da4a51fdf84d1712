"""The pieces of work into which a traced step is taken apart."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist.engine.analysis import effects, rules
from tfdist.engine.tracing import in_update


class Place(enum.Enum):
    """Where a node runs."""

    PART = enum.auto()  # Once for each micro-batch.
    WHOLE = enum.auto()  # Once for the batch, or again wherever that is cheaper than sending it.
    SUM = enum.auto()  # It adds up the micro-batches' values.
    GATHER = enum.auto()  # It joins them along their first axis.


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    position: int = 0

    @property
    def spec(self) -> tf.TensorSpec | None:
        if self.node.spec is not None or self.node.operation is None:
            return self.node.spec
        return tf.TensorSpec.from_tensor(self.node.operation.outputs[self.position], "value")


@dataclasses.dataclass(eq=False)
class Node:
    """An operation of the trace, or a step that puts parts together or takes a whole apart.

    Attributes:
        given: For an input of the step, its name. For something that it captured, that tensor.
        follows: Nodes that must run before it in its own stage, such as earlier random draws.
        spec: Its output, where no operation tells that. For an exchange, a micro-batch's part.
        is_pure: Whether running it again gives the same, as long as no variable has changed.
        must_run: Whether it has an effect.
        is_shared: Whether each replica can run it, and not just the first of each worker.
        is_cheap: Whether it is rather computed again than kept, as XLA needs for shapes.
        is_small: Whether it is rather kept than computed again, however scarce memory is.
        joins_rows: Whether it gathers whole rows, and not just a number from each micro-batch.
        measures: Whether it takes the shape or the size of its input.
        holds_replicated: For the handle of a variable that all replicas hold, what is in it.
        stands_for: Another node, whose outputs this one gives.
        time: When it runs. Stages on the whole batch have even times, and the others odd ones.
    """

    place: Place
    compute: Callable[..., Sequence[tf.Tensor]] | None
    inputs: Sequence[Value] = ()
    operation: tf.Operation | None = None
    given: Any = None
    follows: Sequence[Node] = ()
    spec: tf.TensorSpec | None = None
    reads: Sequence[int] = ()
    writes: list[int] = dataclasses.field(default_factory=list)
    is_pure: bool = True
    must_run: bool = False
    is_shared: bool = True
    is_cheap: bool = False
    is_small: bool = False
    joins_rows: bool = False
    measures: bool = False
    holds_replicated: tf.TensorSpec | None = None
    stands_for: Node | None = None
    time: int = 0

    @property
    def sources(self) -> list[Node]:
        return [*(each.node for each in self.inputs), *self.follows]

    @property
    def is_update(self) -> bool:
        return self.operation is not None and in_update(self.operation)

    @property
    def is_heavy(self) -> bool:
        """Whether it is one of those that do most of a model's work."""
        kind = self.operation.type if self.operation and self.compute else None
        return kind in (*rules.HEAVY, *effects.LOOPS)
