import contextlib

import pytest

from benchmarks.hosts import Hosts, UnavailableError


@pytest.fixture
def make_hosts():
    """Makes hosts that last as long as the test, or skips it with the reason."""

    def make(*arguments, **options):
        try:
            return cleanup.enter_context(Hosts(*arguments, **options))
        except UnavailableError as error:
            pytest.skip(str(error))

    with contextlib.ExitStack() as cleanup:
        yield make
