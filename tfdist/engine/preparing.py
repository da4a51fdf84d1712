"""Traces a model's step, finds its traits, and makes the steps that its plans call for."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfdist.common.log import log
from tfdist.engine.analysis import effects, survey, under_xla
from tfdist.engine.analysis.facts import Devices, Fusible, LayoutTraits, StepOptions
from tfdist.engine.analysis.rows import RowFlow
from tfdist.engine.analysis.sizes import Sizer
from tfdist.engine.compiler import asking, replaying
from tfdist.engine.compiler.stages import StageRunner
from tfdist.engine.divided_step import DividedStep
from tfdist.engine.fusions import fusions_for
from tfdist.engine.fusions.base import fused
from tfdist.engine.id_check import IdCheck
from tfdist.engine.layout import Layout, lay_out
from tfdist.engine.model_step import FACTORS, KEY, ModelStep
from tfdist.engine.partition.program import DividedProgram, follow_rows
from tfdist.engine.plan import StepPlan, decide, wants_division
from tfdist.engine.step import Step
from tfdist.engine.update.updater import ReplicatedUpdater
from tfdist.engine.variables import ReplicaVariables
from tfdist.engine.whole_step import WholeStep
from tfdist.feeds.blocks import Block, Sample, transit_specs
from tfdist.internals import operations

type Specs = tuple[tf.TensorSpec, ...]

# Bytes of weights. A larger model would compile its pass twice for nothing.
_LARGEST_CHAINED = 16 << 20


def takes_gpu_fusions(devices: Devices) -> bool:
    return not devices.on_cpu


class PreparedStep:
    """One model's step in one mode, with its traces and the facts from which its plans follow."""

    def __init__(
        self,
        model: keras.Model,
        variables: ReplicaVariables,
        devices: Devices,
        options: StepOptions,
        sample: Sample,
    ) -> None:
        self.variables, self.devices = variables, devices
        self.options, self.sample = options, sample
        updater = ReplicatedUpdater(options.adjustment)
        self.model_step = ModelStep(model, variables, options.mode, sample.element_spec, updater)
        self._traces: dict[tuple[Specs, bool], Any] = {}
        self._may_fuse = not options.follows_format_1
        self._id_checks: dict[Any, IdCheck] = {}  # By trace, and by step.
        self._twins: dict[Any, Any] = {}
        self._programs: dict[Any, DividedProgram] = {}
        self._layouts: dict[Any, Layout] = {}
        self._needs: dict[Step, tuple[list[keras.Variable], set[int]]] = {}
        self._steps: dict[tuple[Specs, StepPlan], Step] = {}
        self._logged: set[str] = set()
        self.traits = survey.build(self.model_step, sample)
        if self.traits.runs_eagerly:
            self._learn(footprint=survey.footprint(model))
        else:
            self._examine()

    @property
    def traces(self) -> list[Any]:
        """Concrete functions that hold all operations of the step."""
        return list(self._traces.values())

    def plan(self, **changes: Any) -> StepPlan:
        """Returns the plan for `options`, with `changes` made to those."""
        return decide(self.traits, self.devices, dataclasses.replace(self.options, **changes))

    def announce(self, plan: StepPlan) -> None:
        """Logs each choice of `plan` that has not been logged before."""
        for choice in plan.choices().values():
            if choice.reason not in self._logged:
                self._logged.add(choice.reason)
                log.log(choice.level, "%s", choice.reason)

    def step(self, specs: Specs, plan: StepPlan) -> Step:
        """The step that carries `plan` out on batches that fit `specs`."""
        if (specs, plan) not in self._steps:
            self._steps[specs, plan] = self._new_step(specs, plan)
        return self._steps[specs, plan]

    def make_ready(self, step: Step) -> None:
        """Puts the optimizers' state into the form, whole or sharded, that `step` works on."""
        self.variables.shards.arrange(*self._needs.get(step, ([], set())))

    def check_ids(self, step: Step, block: Block) -> None:
        """Raises what a CPU would without XLA, if `block` has an id that is out of range."""
        if check := self._id_checks.get(step):
            check(block)

    def _examine(self) -> None:
        exact = replaying.specs_of(self.sample.batch)
        specs = tuple(transit_specs(self.sample.element_spec))
        try:
            trace = self._trace(specs, xla=False)
        except Exception:  # The build, which knew the number of rows, succeeded.
            specs, trace = exact, self._trace(exact, xla=False)
            self._learn(needs_fixed_rows=True)
        self.traits = survey.with_operations(self.traits, trace)
        self._learn(footprint=survey.footprint(self.model_step.model))
        if not all(each.shape[1:].is_fully_defined() for each in trace.outputs):
            self._learn(outputs_vary=specs is exact or self._outputs_vary(trace))
        # XLA takes a while to answer, so it is asked only where nothing else speaks against it.
        if self.plan().xla.value:
            self._ask_xla(specs, exact)
        if not self.plan().xla.value and self.plan().update.value == "xla":
            self._learn(update_xla_obstacle=asking.update_obstacle(trace, self.variables))
        if wants_division(self.devices, self.options) and self.plan().division.value == "divided":
            self._learn(rows=self._program(trace := self._trace_for(specs, self.plan())).traits())
            layout = self._layout(trace, self.plan())
            legs = max(len(each.legs) for each in layout.rounds)
            self._learn(layout=LayoutTraits(legs, survey.bytes_in(layout.sharded), layout.obstacle))

    def _learn(self, **traits: Any) -> None:
        self.traits = dataclasses.replace(self.traits, **traits)

    def _ask_xla(self, specs: Specs, exact: Specs) -> None:
        """XLA takes the whole trace if it can, and otherwise the regions between what it cannot."""
        plain = self._trace(specs, xla=False)
        members = replaying.working_operations(plain) if self.options.follows_format_1 else ()
        if under_xla.beyond_xla(members, self.variables):
            self._learn(had_no_xla_in_format_1=True)
        causes = self._causes(trace := self._fused(plain))
        names = tuple(dict.fromkeys(map(under_xla.plain_name, causes)))
        obstacle = f"XLA cannot take {names[0]}" if names else None
        if not names:
            whole = self._fused(self._trace(specs, xla=True))
            obstacle = asking.xla_obstacle(whole, [KEY, FACTORS, *exact], self.variables)
        if obstacle and not self.traits.needs_fixed_rows and (flow := self._cut(trace)):
            self._learn(outside_xla=names or ("shapes that depend on the data",))
            kernels = filter(operations.row_wise_like, replaying.working_operations(trace))
            if not all(operations.flag(e, under_xla.UNDER_XLA) or e in causes for e in kernels):
                self._give_up_fusions("the data decide some of the step's shapes")
                return self._ask_xla(specs, exact)
            obstacle = asking.regions_obstacle(trace, flow, self.variables)
        self._learn(xla_obstacle=obstacle)

    def _give_up_fusions(self, reason: str) -> None:
        self._may_fuse, self._twins = False, {}
        fusible = tuple(Fusible(each.work, each.obstacle or reason) for each in self.traits.fusible)
        self._learn(fusible=fusible, outside_xla=())

    def _causes(self, trace: Any) -> list[tf.Operation]:
        members, checks_labels = replaying.working_operations(trace), bool(self.traits.label_ranges)
        silenced = under_xla.silenced_by_xla(members, self.devices.on_cpu, checks_labels)
        return [*under_xla.beyond_xla(members, self.variables), *silenced]

    def _cut(self, trace: Any) -> RowFlow | None:
        """Flags what XLA takes of a trace. Returns its analysis, if that is any heavy work."""
        flow, members = self._flow(trace), replaying.working_operations(trace)
        return flow if under_xla.cut(members, flow, self._causes(trace)) else None

    def _trace(self, specs: Specs, xla: bool) -> Any:
        has_loops = not self.traits.operations.isdisjoint(effects.LOOPS)
        key = specs, xla and has_loops and not self.traits.outside_xla
        if key not in self._traces:
            self._traces[key] = self.model_step.trace(*key)
        return self._traces[key]

    def _fused(self, trace: Any) -> Any:
        """The twin of a trace that XLA gets, whole or in regions."""
        if trace not in self._twins:
            if self.devices.on_cpu and not self.traits.needs_fixed_rows:
                self._id_checks[trace] = IdCheck(trace)
            model, kinds = self.model_step.model, self.traits.operations
            fusions = fusions_for(model, self.variables, takes_gpu_fusions(self.devices))
            fitting = [each for each in fusions if self._may_fuse and each.anchor in kinds]
            self._twins[trace], found = fused(trace, fitting)
            self._learn(fusible=self.traits.fusible or found)
            if self.traits.outside_xla:
                self._cut(self._twins[trace])
        return self._twins[trace]

    def _trace_for(self, specs: Specs, plan: StepPlan) -> Any:
        trace = self._trace(specs, plan.xla.value)
        return self._fused(trace) if plan.xla.value else trace

    def _program(self, trace: Any) -> DividedProgram:
        if trace not in self._programs:
            saves_memory = self.options.limited
            self._programs[trace] = DividedProgram(trace, self.variables, self.sample, saves_memory)
        return self._programs[trace]

    def _layout(self, trace: Any, plan: StepPlan) -> Layout:
        may_shard = plan.state.value != "whole"
        if (key := (trace, plan.xla.value, may_shard)) not in self._layouts:
            state = survey.optimizer_state(self.model_step.model) if may_shard else []
            is_small = self.traits.footprint.weights <= _LARGEST_CHAINED
            self._layouts[key] = lay_out(
                self._program(trace),
                self.variables,
                [each for each in state if not self.variables.is_borrowed(each)],
                plan.xla.value,
                chains=plan.xla.value and not self.traits.outside_xla and is_small,
            )
        return self._layouts[key]

    def _flow(self, trace: Any) -> RowFlow:
        """The analysis for batches whose lengths are the sample's."""
        sizer = Sizer(len(self.sample.batch[0]), self.sample.group_size)
        return follow_rows(trace, self.variables, self.sample, sizer, stretch=1)

    def _outputs_vary(self, trace: Any) -> bool:
        flow = self._flow(trace)
        return any(None in flow.axes.certain_lengths(t, flow.form(t))[1:] for t in trace.outputs)

    def _new_step(self, specs: Specs, plan: StepPlan) -> Step:
        variables = self.variables
        if plan.loop.value == "eager":
            return WholeStep(
                lambda _, given: self.model_step(*given), variables, (), variables.replicated
            )
        trace = self._trace_for(specs, plan)
        dtypes = [each.dtype for each in trace.outputs]
        run = StageRunner(trace, variables, plan, bool(self.traits.outside_xla))
        step: Step
        if plan.division.value == "whole":
            written, sharded = survey.written_variables(trace, variables), []
            step = WholeStep(
                lambda own, given: run(None, own, 0, given), variables, dtypes, lambda: written
            )
        else:
            layout, is_chief = self._layout(trace, plan), variables.replicas.workers.is_chief
            step = DividedStep(self._program(trace), layout, run, dtypes, is_chief)
            sharded = layout.sharded
        if plan.xla.value and (check := self._id_checks.get(self._trace(specs, xla=True))):
            self._id_checks[step] = check
        used = {id(variables.owner(each)) for each in trace.captured_inputs}
        self._needs[step] = sharded, used - set(map(id, sharded))
        return step
