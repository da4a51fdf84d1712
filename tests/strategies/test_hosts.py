"""Clusters whose workers have addresses of their own, on a slow and late link that may be cut."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.exchange import seconds_to_swap
from benchmarks.hosts import Hosts, UnavailableError
from tests.strategies.hosted_job import READY_FOR_THE_CUT
from tests.support import ROOT, assert_close

pytestmark = pytest.mark.processes

LINK = {"bytes_per_second": 2e7, "delay": 0.002}
SECONDS_TO_END = 120  # Far below the 600 that a worker waits for one that is only slow.


def job(hosts, folder, *parts, **environment):
    command = [sys.executable, "-m", "tests.strategies.hosted_job", str(folder), *parts]
    return hosts.cluster(command, print, {"CUDA_VISIBLE_DEVICES": "-1", **environment})


@contextlib.contextmanager
def cut_when_ready(hosts, group, folder):
    deadline = time.monotonic() + SECONDS_TO_END
    while not all(READY_FOR_THE_CUT in worker.lines.copy() for worker in group):
        assert all(worker.running for worker in group) and time.monotonic() < deadline
        time.sleep(0.05)
    with hosts.cut():
        (folder / "cut").touch()
        yield


def exit_codes(group):
    codes = [worker.process.wait(SECONDS_TO_END) for worker in group]
    for worker in group:
        worker.finish_reading(SECONDS_TO_END)
    return codes


def assert_each_blames_the_network(hosts, group):
    for worker in group:
        lost = f"worker {1 - worker.index} ({hosts.addresses[1 - worker.index]}:"
        [line] = [line for line in worker.lines if f"Worker {worker.index} lost {lost}" in line]
        assert "the network is cut" in line


def result(folder, role, name):
    return pickle.loads((folder / role / f"{name}.result").read_bytes())


@pytest.mark.slow
def test_a_cut_link_stops_every_worker_and_the_job_resumes_exactly(make_hosts, tmp_path):
    hosts = make_hosts(**LINK)
    with job(hosts, tmp_path, "like-keras", "unharmed", "harmed") as group:
        with cut_when_ready(hosts, group, tmp_path):
            assert exit_codes(group) == [1, 1]
        assert all("finished like-keras" in worker.lines for worker in group)
        assert_each_blames_the_network(hosts, group)
    with job(hosts, tmp_path, "resumed") as group:
        assert exit_codes(group) == [0, 0]
    unharmed, all_steps = result(tmp_path, "chief", "unharmed")
    for role in ("chief", "other"):
        resumed, steps = result(tmp_path, role, "harmed")
        assert_close(resumed, unharmed, atol=0)
        assert 0 < steps < all_steps


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["sending", "build cut fit", "cut build"])
def test_a_cut_at_another_moment_is_named_and_asks_for_a_restart(make_hosts, tmp_path, parts):
    hosts, on_vertex = make_hosts(**LINK), {"CLOUD_ML_PROJECT_ID": "0"}
    with (
        job(hosts, tmp_path, *parts.split(), **on_vertex) as group,
        cut_when_ready(hosts, group, tmp_path),
    ):
        assert exit_codes(group) == [134, 134]
    assert_each_blames_the_network(hosts, group)


@pytest.mark.slow
def test_workers_that_are_cut_off_after_their_work_end_well(make_hosts, tmp_path):
    hosts = make_hosts(**LINK)
    with job(hosts, tmp_path, "cut") as group, cut_when_ready(hosts, group, tmp_path):
        assert exit_codes(group) == [0, 0]


@pytest.mark.slow
def test_training_outlasts_a_short_cut(make_hosts, tmp_path):
    hosts = make_hosts(**LINK)
    with job(hosts, tmp_path, "unharmed", "harmed") as group:
        with cut_when_ready(hosts, group, tmp_path):
            time.sleep(1)
        assert exit_codes(group) == [0, 0]
    assert_close(result(tmp_path, "other", "harmed"), result(tmp_path, "chief", "unharmed"), atol=0)


@pytest.mark.slow
def test_a_link_is_never_quicker_than_its_rate_or_its_delay(make_hosts):
    assert sum(seconds_to_swap(make_hosts(bytes_per_second=1e7), 10**6, rounds=5)) > 0.45
    assert sum(seconds_to_swap(make_hosts(delay=0.05), 1, rounds=10)) > 0.4


def test_hosts_end_with_a_maker_that_is_killed(make_hosts):
    make_hosts(**LINK)
    command = [sys.executable, "-m", "benchmarks.hosts", "--gigabits=1", "--milliseconds=1"]
    command += ["--", "sh", "-c", "echo; exec sleep 300"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as maker:
        assert maker.stdout.readline() and maker.stdout.readline()
        while len(started := psutil.Process(maker.pid).children(recursive=True)) < 7:
            time.sleep(0.01)  # Three holders, the switch, two workers and their guard.
        networks = {os.readlink(f"/proc/{each.pid}/ns/net") for each in started}
        maker.send_signal(signal.SIGKILL)
    assert len(networks - {os.readlink("/proc/self/ns/net")}) == 3
    deadline = time.monotonic() + SECONDS_TO_END
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process
                time.sleep(0.01)


def test_a_machine_that_cannot_make_hosts_gives_the_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match="unshare"):
        Hosts()
