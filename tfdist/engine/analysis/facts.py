"""The facts from which a plan follows: about the model, the devices and the user's call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from tfdist.common.scaling import Adjustment
from tfdist.engine.analysis.labels import LabelRange

type Mode = Literal["train", "test", "predict"]


@dataclasses.dataclass(frozen=True)
class RowTraits:
    """Where the rows of a batch meet in a step."""

    divides_work: bool  # Whether micro-batches can do any of the heavy work.
    mixing: tuple[str, ...]  # The types of the operations that need rows gathered.
    exchanges: int
    forward_passes: int
    keeps_activations: bool  # Whether micro-batches hold theirs until the others have run.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes of a model's variables, as one device holds them."""

    weights: int = 0
    gradients: int = 0
    state: int = 0  # Of its optimizers.


@dataclasses.dataclass(frozen=True)
class LayoutTraits:
    """How a divided step sends its gradients, and stores its optimizers' state."""

    legs: int = 1  # Into how many the backward pass is cut.
    sharded_bytes: int = 0  # Of the whole state.
    sharding_obstacle: str | None = None


@dataclasses.dataclass(frozen=True)
class Fusible:
    """A kind of work in a step, for which tfdist has a fused form."""

    work: str  # Such as "attention".
    obstacle: str | None = None  # Why it keeps its plain form here.


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    """What a model's layers and trace tell about it. A default means that nothing was found."""

    runs_eagerly: bool = False
    has_custom_step: bool = False
    needs_fixed_rows: bool = False  # Whether it can be traced only for a known number of rows.
    rows: RowTraits | None = None  # Only asked where there is reason to divide.
    layout: LayoutTraits = LayoutTraits()
    footprint: Footprint = Footprint()
    label_ranges: Sequence[LabelRange] = ()
    refuses_xla: bool = False  # Whether the model's own `supports_jit` is false.
    had_no_xla_in_format_1: bool = False  # A run from such a checkpoint must draw as it did.
    eager_variables: Sequence[tf.Variable] = ()  # Those that a model which runs eagerly has used.
    operations: frozenset[str] = frozenset()  # The types of those outside the update.
    rewrites: frozenset[object] = frozenset()  # Those that would replace any operation.
    has_small_outputs: bool = True  # Whether a loop can set room aside for all its predictions.
    outputs_vary: bool = False  # Whether a batch's values decide the shape of its predictions.
    depends_on_micro_batches: bool = False  # Whether it has BatchNorm or draws random numbers.
    has_update: bool = False
    has_sparse_gradients: bool = False
    outside_xla: tuple[str, ...] = ()  # The layers and operations that XLA compiles around.
    fusible: tuple[Fusible, ...] = ()
    xla_obstacle: str | None = None
    update_xla_obstacle: str | None = None


@dataclasses.dataclass(frozen=True)
class Devices:
    """The kind and number of a strategy's replicas."""

    replicas: int
    on_cpu: bool
    on_tpu: bool
    deterministic: bool  # Whether the user has turned on TensorFlow's op determinism.
    local: int = 1  # How many of the replicas are this worker's, and can send to each other.


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What the user's call and data ask of a step."""

    mode: Mode
    limited: bool = False  # Whether a `micro_batch_size` is set.
    adjustment: Adjustment = Adjustment()  # noqa: RUF009
    group_size: int = 1
    follows_format_1: bool = False  # Whether it continues a run from such a checkpoint.
    single_step: bool = False  # Whether the call ends after one step, as `train_on_batch` does.
    even: bool = True  # Whether all arrays of a batch have equally many rows.
    regular: bool = True  # Whether so few batch shapes occur that each can be compiled.
    varies: bool = False  # Whether the batches differ in length.
    shape_obstacle: str | None = None  # Why they are not `regular`, where more is known.
