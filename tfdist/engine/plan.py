"""Every choice of how a step runs, made from facts by one pure function.

XLA draws other random numbers than plain TensorFlow. So no choice about it may rest on a timing,
on the number of replicas or on where a run resumed.
"""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Literal, NamedTuple

from tfdist.engine.analysis.facts import Devices, ModelTraits, RowTraits, StepOptions
from tfdist.engine.analysis.sizes import DATA_DEPENDENT_SHAPES
from tfdist.engine.rewrites import REWRITES
from tfdist.engine.rewrites.base import Rewrite
from tfdist.feeds.blocks import Division

# XLA's CPU convolutions take up to 2.7 times as long as TensorFlow's.
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


class Choice[T](NamedTuple):
    """One decision of a plan."""

    value: T
    reason: str  # A sentence that says what was chosen, and why.
    level: int = logging.DEBUG  # At which the reason is logged. A slower path has a higher one.


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """How one model's steps run on its devices. `str(plan)` lists each choice with its reason.

    Attributes:
        division: How a batch is cut into micro-batches.
        gathering: The types of the operations that mix rows, and get them gathered.
        passes: How often a micro-batch runs the forward pass.
        shapes: Whether batches have one length, a few that are compiled, or any.
        xla: Whether XLA compiles the model, or the regions that it can take, for each batch shape.
        fusions: The kinds of work, such as attention, that run in a fused form.
        rewrites: The operations that give way to faster equals.
        reduction: How the replicas' gradients are summed.
        update: Whether XLA compiles the optimizer's update.
        state: Whether each replica holds the optimizer's whole state, or a shard.
        memory: The bytes that a replica needs for weights, gradients and that state.
        loop: How many steps are run for each call from Python.
    """

    division: Choice[Division]
    gathering: Choice[tuple[str, ...]]
    passes: Choice[int]
    shapes: Choice[Literal["fixed", "ladder", "any"]]
    xla: Choice[bool]
    fusions: Choice[tuple[str, ...]]
    rewrites: Choice[tuple[Rewrite, ...]]
    reduction: Choice[Literal["none", "all-reduce", "reduce-scatter"]]
    update: Choice[Literal["none", "plain", "xla"]]
    state: Choice[Literal["whole", "sharded"]]
    memory: Choice[int]
    loop: Choice[Literal["eager", "graph", "xla", "tpu"]]

    def choices(self) -> dict[str, Choice[Any]]:
        return dict(vars(self))

    def __str__(self) -> str:
        return "\n".join(f"{name:<10} {each.reason}" for name, each in self.choices().items())


def decide(traits: ModelTraits, devices: Devices, options: StepOptions) -> StepPlan:
    """Returns the fastest plan that gives the result of one device."""
    division = _division(traits, devices, options)
    xla = _xla(traits, devices, options)
    update = _update(traits, devices, options, xla.value)
    rows = traits.rows if division.value == "divided" else None
    compiled = xla.value and traits.has_small_outputs and not traits.outside_xla
    state = _state(traits, devices, options, division.value, update.value)
    is_sharded = state.value == "sharded"
    return StepPlan(
        division,
        _gathering(rows),
        _passes(rows, options),
        _shapes(options, _xla(traits, devices, dataclasses.replace(options, regular=True)).value),
        xla,
        _fusions(traits, xla.value),
        _rewrites(traits, devices, options, xla.value),
        _reduction(rows, traits.layout.legs, devices, is_sharded),
        update,
        state,
        _memory(traits, devices.local if is_sharded else 1),
        _loop(traits, devices, compiled and division.value == "whole" and not options.varies),
    )


def wants_division(devices: Devices, options: StepOptions) -> bool:
    return devices.replicas > 1 or options.limited or devices.on_tpu


def _division(traits: ModelTraits, devices: Devices, options: StepOptions) -> Choice[Division]:
    if not wants_division(devices, options):
        return Choice("whole", "Each batch runs whole, since there is only one replica.")
    mixing = ", ".join(traits.rows.mixing if traits.rows else ())
    causes = {
        "the model has run_eagerly=True": traits.runs_eagerly,
        "the arrays of a batch differ in length": not options.even,
        "the model uses its number of rows as a constant. Use keras.ops.shape(x)[0] in place of "
        "x.shape[0], and give keras.Input no batch size": traits.needs_fixed_rows,
        f"its rows mix (in {mixing}) before any heavy work": traits.rows
        and not traits.rows.divides_work,
    }
    if cause := next(filter(causes.get, causes), None):
        reason = f"Each batch runs whole on one device, because {cause}."
        return Choice("whole", reason, logging.WARNING)
    reason = f"Each batch is cut into micro-batches for {devices.replicas} replica(s)."
    return Choice("divided", reason)


def _gathering(rows: RowTraits | None) -> Choice[tuple[str, ...]]:
    if not rows or not rows.mixing:
        return Choice((), "No operation needs the rows of other micro-batches.")
    reason = f"Rows may mix in {', '.join(rows.mixing)}, so they are gathered on one device there."
    return Choice(rows.mixing, reason, logging.INFO)


def _passes(rows: RowTraits | None, options: StepOptions) -> Choice[int]:
    if rows and rows.forward_passes > 1:
        reason = f"Rows meet in mid-step, so each micro-batch takes {rows.forward_passes} forward"
        return Choice(rows.forward_passes, f"{reason} passes to save memory.", logging.INFO)
    if rows and rows.keeps_activations and options.limited:
        reason = f"Rows meet {rows.exchanges} times a step, so memory follows the whole batch."
        return Choice(1, reason, logging.WARNING)
    return Choice(1, "Each micro-batch takes one forward pass.")


def _shapes(options: StepOptions, could_compile: bool) -> Choice[Any]:
    if not options.regular:
        because = f", because {options.shape_obstacle}" if options.shape_obstacle else ""
        level = logging.INFO if because and could_compile else logging.DEBUG
        return Choice("any", f"Batches run in whatever shapes they have{because}.", level)
    if options.varies:
        reason = "Batches come in a few lengths, and are padded to those only where that is exact."
        return Choice("ladder", reason)
    return Choice("fixed", "All batches have the same lengths.")


def _xla(traits: ModelTraits, devices: Devices, options: StepOptions) -> Choice[bool]:
    if devices.on_tpu:
        return Choice(False, "A TPU compiles the whole step by itself.")
    no_loss = {
        "it has run_eagerly=True": traits.runs_eagerly,
        "so did the run that it continues": options.follows_format_1
        and traits.had_no_xla_in_format_1,
        "XLA's convolutions are slower on a CPU": devices.on_cpu
        and not traits.operations.isdisjoint(_SLOW_ON_CPU),
        "op determinism is on": devices.deterministic,
    }
    slower = {
        "it says that it does not support it": traits.refuses_xla,
        f"{traits.xla_obstacle}": traits.xla_obstacle,
        "XLA would compile anew for each batch shape": not options.regular,
    }
    if cause := next(filter(no_loss.get, no_loss), None):
        return Choice(False, f"The model runs without XLA: {cause}.")
    if cause := next(filter(slower.get, slower), None):
        reason = f"The model runs without XLA, which can be slower: {cause}."
        return Choice(False, reason, logging.INFO)
    apart = f" around {', '.join(traits.outside_xla)}" if traits.outside_xla else ""
    return Choice(True, f"XLA compiles the model{apart}, once for each batch shape.")


def _fusions(traits: ModelTraits, xla: bool) -> Choice[tuple[str, ...]]:
    obstacles = [(e.work, e.obstacle or (None if xla else "it needs XLA")) for e in traits.fusible]
    fused = tuple(dict.fromkeys(work for work, obstacle in obstacles if not obstacle))
    plain = [f"Some {work} is not fused, because {why}." for work, why in obstacles if why]
    sentences = [f"Fused kernels compute {', '.join(fused)}."] * bool(fused) + plain
    return Choice(fused, " ".join(dict.fromkeys(sentences)) or "Nothing is fused.")


def _rewrites(
    traits: ModelTraits, devices: Devices, options: StepOptions, xla: bool
) -> Choice[tuple[Rewrite, ...]]:
    is_open = not options.regular or not traits.operations.isdisjoint(DATA_DEPENDENT_SHAPES)
    chosen = tuple(
        rewrite
        for rewrite in REWRITES
        if not is_open and not devices.on_tpu and rewrite.applies(devices, options, xla)
        if rewrite in traits.rewrites
    )
    return Choice(chosen, " ".join(each.reason for each in chosen) or "No rewrite applies.")


def _reduction(
    rows: RowTraits | None, legs: int, devices: Devices, is_sharded: bool
) -> Choice[Any]:
    if not rows or not rows.exchanges or devices.replicas == 1:
        return Choice("none", "Nothing crosses between replicas during a step.")
    kind = "reduce-scatter" if is_sharded and devices.local == devices.replicas else "all-reduce"
    reason = f"The replicas meet {rows.exchanges} time(s) a step, and sum by {kind}."
    if legs > 1:
        reason += f" Gradients leave in {legs} buckets, while the backward pass goes on."
    return Choice(kind, reason)


def _update(traits: ModelTraits, devices: Devices, options: StepOptions, xla: bool) -> Choice[Any]:
    if not traits.has_update:
        return Choice("none", "The step changes no weight.")
    if traits.update_xla_obstacle:
        reason = "The optimizer runs without XLA, which can be slower"
        return Choice("plain", f"{reason}: {traits.update_xla_obstacle}.", logging.INFO)
    # The shape of a sparse gradient follows the batch's.
    follows_model = traits.has_sparse_gradients or traits.runs_eagerly
    if devices.on_tpu or (follows_model and not xla):
        return Choice("plain", "The optimizer runs without XLA.")
    return Choice("xla", "XLA compiles the optimizer's update.")


def _state(
    traits: ModelTraits, devices: Devices, options: StepOptions, division: Division, update: str
) -> Choice[Any]:
    layout = traits.layout
    causes = {
        "the step changes no weight": update == "none",
        "no other replica of its worker can share it": devices.local == 1,
        "the batch is not divided": division == "whole",
        "the update is not compiled apart": update != "xla",
        "the call takes only one step": options.single_step,
        f"{layout.sharding_obstacle}": layout.sharding_obstacle and not layout.sharded_bytes,
    }
    if cause := next(filter(causes.get, causes), None):
        return Choice("whole", f"Each replica holds the optimizer's whole state, because {cause}.")
    reason = f"A worker's {devices.local} replicas each hold and update a shard of the optimizer's"
    return Choice("sharded", f"{reason} state.")


def _memory(traits: ModelTraits, shards: int) -> Choice[int]:
    own, sharded = traits.footprint, traits.layout.sharded_bytes
    state = own.state - sharded + sharded // shards
    total = own.weights + own.gradients + state
    sizes = (f"{each / 1e6:,.1f} MB" for each in (total, own.weights, own.gradients, state))
    reason = "Besides activations, each replica needs {}: {} of weights, {} of gradients and {} of"
    return Choice(total, f"{reason.format(*sizes)} the optimizer's state.")


def _loop(traits: ModelTraits, devices: Devices, is_one_function: bool) -> Choice[Any]:
    if devices.on_tpu:
        return Choice("tpu", "All cores run one program, for many steps a call.")
    if traits.runs_eagerly:
        return Choice("eager", "Python runs each step, because of run_eagerly=True.")
    if is_one_function:
        return Choice("xla", "XLA compiles the loop too, which runs many steps a call.")
    return Choice("graph", "A graph runs many steps for each call from Python.")
