"""A cluster whose addresses are all loopback takes no connection from elsewhere."""

import os
import socket
import subprocess
import sys

import pytest

from tests.strategies import two_networks
from tests.support import ROOT
from tfdist.platforms import Cluster
from tfdist.strategies import loopback

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket options")


@pytest.mark.processes
def test_no_port_ever_answers_another_network(make_hosts):
    hosts, program = make_hosts(), (sys.executable, two_networks.__file__)
    settings = {"CUDA_VISIBLE_DEVICES": "-1", "TFDIST_TIMEOUT_SECONDS": "120"}
    outsider = hosts.on(1, *program, "outsider", hosts.addresses[0])
    with subprocess.Popen(outsider, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as knocking:
        result = subprocess.run(
            hosts.on(0, *program, "cluster"),
            env=os.environ | settings | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        reached = knocking.communicate()[0].decode()
    assert result.returncode == 0, result.stderr
    assert reached == f"[{two_networks.OPEN_PORT}]\n"


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["127.0.0.1", "127.9.0.2", "localhost", "[::1]"], True),
        (["127.0.0.1", "10.0.0.2"], False),
        (["127.example.invalid", "localhost"], False),
    ],
)
def test_which_clusters_are_on_loopback(hosts, expected):
    cluster = Cluster({"worker": [f"{host}:7000" for host in hosts]}, "worker", 0, "a test")
    assert cluster.is_on_loopback == expected


def test_a_system_that_cannot_confine_a_port_says_so(monkeypatch, caplog):
    monkeypatch.setattr(loopback, "_decoy", lambda _: None)
    monkeypatch.setattr(socket, "SO_BINDTODEVICE", 9999)  # No system has this option.
    with socket.create_server(("127.0.0.1", 0)) as server:
        with loopback.confining(port := server.getsockname()[1]):
            pass
        assert f"cannot keep port {port} to this machine" in caplog.text
