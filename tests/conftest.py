import itertools
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.cli import Cli  # noqa: E402
from harness.gate import Gate  # noqa: E402
from harness.server import Server  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every outside program is installed, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("BATCHCTL_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"must not be skipped: {report.longrepr[2]}"
    return report


@pytest.fixture
def cli(tmp_path):
    """The command, on an empty home."""
    cli = Cli(tmp_path)
    yield cli
    cli.clean_up()


@pytest.fixture
def serve(cli):
    """Starts a server with the given options, on the home of `cli`."""
    servers = []

    def start(*options, **how):
        servers.append(Server(cli, *options, **how))
        return servers[-1]

    yield start
    for server in servers:
        server.stop(kill=True)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with room to spare. Tests share it, so they may not count on its ids or leave jobs waiting."""
    cli = Cli(tmp_path_factory.mktemp("shared"))
    server = Server(cli, "--cpus", "64")
    yield server
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def new_gate(tmp_path):
    gates, numbers = [], itertools.count()

    def make():
        gates.append(Gate(tmp_path / f"gate{next(numbers)}"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.remove()


@pytest.fixture
def gate(new_gate):
    return new_gate()
