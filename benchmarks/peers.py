"""The contenders, their variants, and the workloads that each can run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.trial import Trial
from benchmarks.workloads import PLAIN, REAL, WORKLOADS

SETUPS = ("one-device", "two-devices", "two-workers")


@dataclasses.dataclass(frozen=True)
class Peer:
    """A way to train. Its variants are options for compiling, and the best of them counts."""

    setups: tuple[str, ...] = SETUPS[:1]
    variants: dict[str, dict[str, Any]] = dataclasses.field(default_factory=lambda: {"": {}})
    runs: Callable[[str], bool] = WORKLOADS.__contains__
    only_fits: bool = False


_NO_XLA = {"steps_per_execution": 50, "jit_compile": False}
_TUNED = {"no-xla": _NO_XLA, "xla": {**_NO_XLA, "jit_compile": True}}
_COMPILED = {"default": {"mode": "default"}, "graphs": {"mode": "reduce-overhead"}}
PEERS = {
    "stock": Peer(SETUPS[:2]),
    "tuned": Peer(variants=_TUNED),
    "auto-jit": Peer(variants={"": _NO_XLA}),
    "tf-keras": Peer(SETUPS, {"default": {}, **_TUNED}, PLAIN.__contains__, only_fits=True),
    "loop": Peer(SETUPS, runs=PLAIN.__contains__, only_fits=True),
    # tfdist again, on the cores of one of the two workers.
    "one-worker": Peer(SETUPS[2:], only_fits=True),
    "jax": Peer(
        variants={"": {"steps_per_execution": 10}}, runs=lambda name: WORKLOADS[name].suits_jax
    ),
    "torch": Peer(runs=REAL.__contains__, only_fits=True),
    "torch-compile": Peer(variants=_COMPILED, runs=REAL.__contains__, only_fits=True),
}
_CONTENDERS = {"tfdist": Peer(SETUPS), **PEERS}
VARIANTS = [f"{name}/{each}" for name, peer in PEERS.items() for each in peer.variants if each]


def trials_of(
    contender: str,
    workload: str,
    setup: str,
    *,
    precision: str | None = None,
    steps: int | None = None,
    later_tasks: Sequence[str] = (),
    at_once: bool = False,
) -> Iterator[Trial]:
    """Yields a trial for each variant that can run. A contender like "tuned/xla" has only one."""
    name, _, chosen = contender.partition("/")
    peer, work = _CONTENDERS[name], WORKLOADS[workload]
    if setup not in peer.setups or not peer.runs(workload):
        return
    for variant, options in peer.variants.items():
        if chosen not in ("", variant) or (options.get("jit_compile") and not work.suits_xla):
            continue
        if work.watches_steps or work.feed == "batches":
            options = {key: value for key, value in options.items() if key != "steps_per_execution"}
        yield Trial(
            name,
            workload,
            setup,
            precision or work.precision,
            steps,
            variant,
            options,
            later_tasks=() if peer.only_fits else tuple(later_tasks),
            waits_for_turn=at_once and setup != "two-workers",
        )
