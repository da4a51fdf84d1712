"""Times tfdist beside its peers, one after the other, and prints the ratios.

python -m benchmarks --models=tiny,mlp --setups=two-devices --peers=stock
python -m benchmarks --models=real --setups=one-device --json=figures.jsonl
"""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Collection

from absl import app, flags

from benchmarks import report
from benchmarks.peers import PEERS, SETUPS, VARIANTS, trials_of
from benchmarks.trial import Trial
from benchmarks.turns import Record, records_of
from benchmarks.workloads import GROUPS, PRECISIONS, WORKLOADS


def _some_of(
    name: str, default: Collection[str], known: Collection[str], purpose: str
) -> flags.FlagHolder[list[str]]:
    listed = ", ".join(known)
    flag = flags.DEFINE_list(name, ",".join(default), f"{purpose} Any of {listed}.")
    flags.register_validator(flag, set(known).issuperset, f"Choose from {listed}.")
    return flag


_MODELS = _some_of("models", ["tiny", "mlp", "cnn"], [*GROUPS, *WORKLOADS], "Groups or workloads.")
_SETUPS = _some_of("setups", SETUPS, SETUPS, "The devices.")
_PEERS = _some_of("peers", PEERS, [*PEERS, *VARIANTS], "Peers, or single variants of them.")
_LATER = _some_of("also", [], ["evaluate", "predict"], "Calls to time after fit.")
_PRECISION = flags.DEFINE_enum("precision", None, PRECISIONS, "By default, the workload's own.")
_STEPS = flags.DEFINE_integer("steps", None, "In an epoch. By default, it suits the model.", 1)
_AT_ONCE = flags.DEFINE_bool(
    "at_once", False, "All start and compile side by side, and are then timed in turn."
)
_JSON = flags.DEFINE_string("json", None, "A file that gains a line as each trial ends.")
_TIMEOUT = flags.DEFINE_float(
    "timeout", 900, "Seconds for a trial. With --at_once: to get ready, and again for its turn."
)


def _trials() -> list[Trial]:
    workloads = dict.fromkeys(name for each in _MODELS.value for name in GROUPS.get(each, [each]))
    plan = itertools.product(_SETUPS.value, workloads, ["tfdist", *_PEERS.value])
    return [
        trial
        for setup, workload, contender in plan
        for trial in trials_of(
            contender,
            workload,
            setup,
            precision=_PRECISION.value,
            steps=_STEPS.value,
            later_tasks=_LATER.value,
            at_once=_AT_ONCE.value,
        )
    ]


def _store(text: str) -> None:
    if _JSON.value:
        with open(_JSON.value, "a") as file:
            file.write(text)


def main(_: list[str]) -> int:
    _store("")  # A bad path fails before the work.
    trials = _trials()
    expected = collections.Counter((trial.setup, trial.workload) for trial in trials)
    groups: dict[tuple[str, str], list[Record]] = collections.defaultdict(list)
    for record in records_of(trials, _TIMEOUT.value):
        _store(json.dumps(record) + "\n")
        key = record["setup"], record["workload"]
        groups[key].append(record)
        if len(groups[key]) == expected[key]:
            report.print_workload(groups[key])
    records = list(itertools.chain(*groups.values()))
    if len(groups) > 1:
        report.print_means(records)
    return int(any("failure" in each for each in records if each["contender"] == "tfdist"))


if __name__ == "__main__":
    app.run(main)
