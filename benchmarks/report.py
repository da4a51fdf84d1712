"""Prints the figures of trials, and tfdist's ratios to its peers.

python -m benchmarks.report FILE... does so for files that `--json` wrote. Of two records of the
same trial, the later counts.
"""

from __future__ import annotations

import argparse
import collections
import json
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.turns import Record


def print_workload(records: list[Record]) -> None:
    """Prints each contender's figures on one workload, and the ratio to the best peer."""
    print(_title(records[0]))
    for record in sorted(records, key=lambda each: each["contender"] != "tfdist"):
        if "failure" in record:
            print(f"  {_name(record):21} failed: {record['failure']}")
            continue
        for task in record["rows_per_second"]:
            print(f"  {_name(record):21} {task:8} {_figures(record, task, _ours(records))}")
    for task, ratio, peer in _ratios(records):
        print(f"  {'best peer':21} {task:8} tfdist is {ratio:.2f}x {_name(peer)}")
    print(end="", flush=True)


def print_means(records: list[Record]) -> None:
    """Prints the geometric mean of the ratios to the best peer, for each setup and task."""
    workloads = by_workload(records)
    ratios = collections.defaultdict(list)
    for own in workloads:
        for task, ratio, _ in _ratios(own):
            ratios[own[0]["setup"], task].append(ratio)
    for (setup, task), found in ratios.items():
        mean = statistics.geometric_mean(found)
        tried = sum(own[0]["setup"] == setup for own in workloads)
        over = f"over {len(found)} of {tried} workloads"
        print(f"geometric mean, {setup}, {task}: {mean:.2f}x the best peer, {over}")


def by_workload(records: Iterable[Record]) -> list[list[Record]]:
    groups: dict[str, dict[str, Record]] = collections.defaultdict(dict)
    for record in records:
        groups[_title(record)][_name(record)] = record
    return [list(group.values()) for group in groups.values()]


def _title(record: Record) -> str:
    return f"{record['workload']}, {record['setup']}, {record['precision']}"


def _name(record: Record) -> str:
    return f"{record['contender']}/{record['variant']}".removesuffix("/")


def _rates(record: Record) -> dict[str, float]:
    timed = {} if "failure" in record else record["rows_per_second"]
    return {task: statistics.median(rates) for task, rates in timed.items()}


def _ours(records: list[Record]) -> dict[str, float]:
    return next((_rates(each) for each in records if each["contender"] == "tfdist"), {})


def _ratios(records: list[Record]) -> Iterator[tuple[str, float, Record]]:
    """Yields each task, tfdist's speed over that of the best peer, and that peer."""
    peers = [each for each in records if each["contender"] not in ("tfdist", "one-worker")]
    for task, rate in _ours(records).items():
        if timed := [(_rates(peer)[task], peer) for peer in peers if task in _rates(peer)]:
            best, peer = max(timed, key=lambda pair: pair[0])
            yield task, rate / best, peer


def _figures(record: Record, task: str, ours: dict[str, float]) -> str:
    rate, rates = _rates(record)[task], record["rows_per_second"][task]
    spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
    parts = [f"{rate:9,.0f} rows/s {spread:24} on {record['device']}"]
    if task in ours:
        parts.append(f"tfdist is {ours[task] / rate:6.2f}x")
    if task == "fit":
        shared = " (shared)" if record["waits_for_turn"] else ""
        parts.append(f"first epoch {record['first_epoch_seconds']:5.1f} s{shared}")
        if record["peak_bytes"]:
            parts.append(f"peak {record['peak_bytes'] / 1e9:5.2f} GB")
        first, *_, last = record["losses"]
        parts += [f"{record['updates']} updates", f"loss {first:.3f} -> {last:.3f}"]
    return "  ".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    files = parser.parse_args().files
    stored = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    for group in by_workload(stored):
        print_workload(group)
    print_means(stored)
