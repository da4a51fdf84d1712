"""A pytest plugin. Load it in your top-level conftest.py:

pytest_plugins = ["tfdist.testing.fixtures"]
"""

from __future__ import annotations

from typing import Any

import pytest

import tfdist

_OPTION = "tfdist_virtual_devices"
_DEVICES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(_OPTION, "How many virtual devices tests have.", default="4")


def pytest_configure(config: pytest.Config) -> None:
    # A fixture would come too late: importing a test module may already make a tensor.
    config.stash[_DEVICES] = tfdist.virtual_devices(int(config.getini(_OPTION)))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "each_strategy" in metafunc.fixturenames:
        counts = range(1, len(metafunc.config.stash[_DEVICES]) + 1)
        metafunc.parametrize("each_strategy", counts, indirect=True, ids="{}-replicas".format)


@pytest.fixture(scope="session")
def virtual_devices(pytestconfig: pytest.Config) -> list[str]:
    """The names of the virtual devices."""
    return pytestconfig.stash[_DEVICES]


@pytest.fixture
def each_strategy(request: pytest.FixtureRequest) -> Any:
    """Runs the test on a mirrored strategy of each size, from one replica to all."""
    return tfdist.mirrored(request.param)
