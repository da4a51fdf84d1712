"""Times two workers on a link on which sending the gradients takes as long as computing a step."""

from __future__ import annotations

import argparse
import dataclasses
import math
import statistics

from benchmarks import projection
from benchmarks.exchange import seconds_to_swap
from benchmarks.hosts import Hosts
from benchmarks.trial import Trial
from benchmarks.turns import records_of
from benchmarks.workloads import WORKLOADS
from tfdist.diagnostics.advising.projection import Link

WORKLOAD = "wide-mlp"
# A peer's best variant counts. A bucket of 1 MB holds one layer's gradients.
PEERS = {"tf-keras": (0, 1), "torch": (0, 1, 8)}


def _step_seconds(name: str, trial: Trial, timeout: float) -> float:
    """Runs a trial, and prints its line. One that fails takes for ever."""
    [record] = records_of([trial], timeout)
    if "failure" in record:
        print(f"{name:36}failed: {record['failure']}", flush=True)
        return math.inf
    steps = [WORKLOADS[WORKLOAD].batch_size / rate for rate in record["rows_per_second"]["fit"]]
    _say(name, statistics.median(steps), f"({1e3 * min(steps):.1f} to {1e3 * max(steps):.1f})")
    return statistics.median(steps)


def _say(name: str, seconds: float, remark: str = "") -> None:
    print(f"{name:36}{1e3 * seconds:7.1f} ms  {remark}".rstrip(), flush=True)


def main(
    gigabits: float | None, milliseconds: float, peers: list[str], steps: int | None, timeout: float
) -> int:
    alone = projection.on_one_worker(WORKLOAD)
    rate = gigabits * 1e9 / 8 if gigabits else alone.gradient_bytes / alone.step_seconds
    link = rate * 8 / 1e9, milliseconds
    print(
        f"{WORKLOAD}: {alone.gradient_bytes / 1e6:.1f} MB of gradients, "
        f"on {link[0]:.2f} Gbit/s with a delay of {milliseconds:g} ms"
    )
    _say("computing alone", alone.step_seconds)
    with Hosts(2, rate, milliseconds / 1e3) as hosts:
        # The quickest round, since noise here would make the hidden share look larger.
        sending = min(seconds_to_swap(hosts, alone.gradient_bytes))
    _say("sending alone", sending)

    ours = Trial("tfdist", WORKLOAD, "two-workers", "float32", steps, link=link)
    free = _step_seconds("tfdist, unlimited link", dataclasses.replace(ours, link=(0, 0)), timeout)
    limited = _step_seconds("tfdist", ours, timeout)
    if math.inf in (free, limited):
        return 1
    network = Link(rate, milliseconds / 1e3)
    projected = 2 * alone.batch_size / projection.projected_rate(alone, network)
    _say("tfdist, as advise projects it", projected, f"({projected / limited - 1:+.0%})")
    print(f"tfdist hides {1 - (limited - free) / sending:.0%} of the sending", flush=True)

    for peer in peers:
        best = min(
            _step_seconds(
                peer + f", buckets of {size} MB" * bool(size),
                dataclasses.replace(ours, contender=peer, bucket_megabytes=size),
                timeout,
            )
            for size in PEERS[peer]
        )
        if best < math.inf:
            print(f"tfdist is {best / limited:.2f}x {peer} at its best", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabits", type=float, help="a second, in place of the matching rate")
    parser.add_argument(
        "--milliseconds",
        type=float,
        default=0,
        help="of delay; it costs processor time",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--steps", type=int, help="in an epoch")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a trial")
    raise SystemExit(main(**vars(parser.parse_args())))
