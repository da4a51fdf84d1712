"""The cluster that this process belongs to, as its environment describes it."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    jobs: dict[str, list[str]]  # Addresses of the "chief", if there is one, and of each "worker".
    task_type: str
    task_id: int

    @property
    def size(self) -> int:
        return sum(map(len, self.jobs.values()))

    @property
    def rank(self) -> int:
        """This process's place, with the chief at 0."""
        return self.task_id + (self.task_type == "worker" and "chief" in self.jobs)

    def __str__(self) -> str:
        addresses = ", ".join(address for job in self.jobs.values() for address in job)
        return f"this is worker {self.rank} of {self.size} ({addresses})"


def find_cluster() -> Cluster | None:
    """Reads `TF_CONFIG`. Returns None where it describes no cluster, or one of a single process."""
    text = os.environ.get("TF_CONFIG", "").strip()
    try:
        cluster = _parse(json.loads(text or "{}"))
    except ValueError as error:
        raise ValueError(
            f"TF_CONFIG={text!r} is not valid: {error}. It should read {_EXAMPLE}."
        ) from None
    return cluster if cluster and cluster.size > 1 else None


def _parse(config: Any) -> Cluster | None:
    if not isinstance(config, dict) or not isinstance(config.get("cluster", {}), dict):
        raise ValueError("it must be an object, whose 'cluster' is one too")
    if not config.get("cluster"):
        if "sparseCluster" in config:
            raise ValueError("a 'sparseCluster' does not list every worker")
        return None
    listed = {_job(name): addresses for name, addresses in config["cluster"].items() if addresses}
    for name, addresses in listed.items():
        if not isinstance(addresses, list) or not all(map(_is_address, addresses)):
            raise ValueError(f"{name!r} must be a list of 'host:port', not {addresses!r}")
    jobs: dict[str, list[str]] = {
        name: listed[name] for name in ("chief", "worker") if name in listed
    }
    if len(jobs.get("chief", ())) > 1:
        raise ValueError("there can be only one chief")

    task = config.get("task")
    if not isinstance(task, dict):
        raise ValueError("it has no 'task' to say which process this is")
    task_type, index = _job(task.get("type")), task.get("index", 0)
    if task_type not in jobs:
        raise ValueError(
            f"this task's type is {task_type!r}, and only a listed chief or worker trains"
        )
    if not str(index).isdigit() or int(index) >= len(jobs[task_type]):
        raise ValueError(f"there is no {task_type} with index {index!r}")
    return Cluster(jobs, task_type, int(index))


def _job(name: object) -> str:
    return "chief" if name == "master" else str(name)


def _is_address(address: object) -> bool:
    return isinstance(address, str) and ":" in address and address.rpartition(":")[2].isdigit()
