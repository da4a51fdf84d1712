"""A trace, divided: from the analysis of its rows to its schedule."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfdist.engine.analysis.axes import RowAxes
from tfdist.engine.analysis.facts import RowTraits
from tfdist.engine.analysis.forms import Form, Kind
from tfdist.engine.analysis.rows import RowFlow
from tfdist.engine.analysis.sizes import Sizer, traced
from tfdist.engine.partition.lowering import Lowering
from tfdist.engine.partition.nodes import Place
from tfdist.engine.partition.schedule import NotDivisibleError, Schedule, needed
from tfdist.engine.tracing import in_update, scope_of
from tfdist.engine.variables import ReplicaVariables
from tfdist.feeds.blocks import Sample
from tfdist.internals import keras_api


class DividedProgram:
    """The stages and exchanges by which micro-batches compute what one trace does.

    Attributes:
        returns_rows: Whether each micro-batch gives its own rows of `outputs`.
    """

    def __init__(
        self, trace: Any, variables: ReplicaVariables, sample: Sample, saves_memory: bool
    ) -> None:
        sizer, kept_whole = Sizer(len(sample.batch[0]), sample.group_size), set[tf.Operation]()
        while True:
            flow = follow_rows(trace, variables, sample, sizer, kept_whole)
            lowering, forms = Lowering(trace, flow, variables), list(map(flow.form, trace.outputs))
            self.returns_rows = all(
                (form.kind, form.layers, flow.axes.axis(form)) == (Kind.ROWS, 1, 0)
                for form in forms
            )
            self.outputs = list(
                map(lowering.part if self.returns_rows else lowering.whole, trace.outputs)
            )
            roots = [
                *(n for n in lowering.nodes if n.must_run),
                *(each.node for each in self.outputs),
            ]
            more = {
                n.operation for n in lowering.impossible.intersection(needed(lowering.nodes, roots))
            }
            more |= {
                each for each in flow.operations if scope_of(each) in flow.torn_scopes
            } - kept_whole
            try:
                if not more:
                    self.schedule = Schedule(lowering.nodes, self.outputs, saves_memory)
                    return
            except NotDivisibleError as error:
                more = set(error.args)
            kept_whole |= set(flow.operations) if more <= kept_whole else more

    def traits(self) -> RowTraits:
        nodes, rounds = self.schedule.nodes, self.schedule.rounds
        joined = {
            n
            for n in nodes
            if n.sources and n.sources[0].place is Place.GATHER and n.sources[0].joins_rows
        }
        mixing = (n.operation for n in nodes if n.operation and not joined.isdisjoint(n.sources))
        heavy = [node.place for node in nodes if node.is_heavy]
        runs = collections.Counter(
            n for each in rounds for n in each.part.nodes if n.is_heavy and n.place is Place.PART
        )
        return RowTraits(
            divides_work=Place.PART in heavy or not (heavy and joined),
            mixing=tuple(dict.fromkeys(each.type for each in mixing if not in_update(each))),
            exchanges=sum(bool(each.sums or each.gathers) for each in rounds),
            forward_passes=max(runs.values(), default=1),
            keeps_activations=len(rounds) > 2 and not self.schedule.recomputes,
        )


def follow_rows(
    trace: Any,
    variables: ReplicaVariables,
    sample: Sample,
    sizer: Sizer,
    kept_whole: Collection[tf.Operation] = (),
    stretch: int = 2,
) -> RowFlow:
    """`stretch` is how much longer the sequences of the last made-up batch are."""
    forms = {id(each): Form(traced(each)) for each in trace.inputs}
    key, _, *leaves = trace.inputs
    seeds = [key]
    for outer, inner in trace.graph.captures:
        if (owner := variables.owner(outer)) is not None and keras_api.is_seed_state(owner):
            seeds.append(inner)
    forms |= {id(each): Form(traced(each), Kind.SEED) for each in seeds}
    for leaf, example in zip(leaves, sample.batch, strict=False):
        sizes = sizer.of_input(leaf.shape, example.shape, stretch)
        forms[id(leaf)] = Form(sizes, Kind.ROWS, is_direct=False)
    return RowFlow(trace.graph, forms, RowAxes(sizer), kept_whole)
