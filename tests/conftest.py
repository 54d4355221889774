import faulthandler
import gc
import itertools
import os
import sys

import pytest
from hypothesis import settings

sys.dont_write_bytecode = False  # Or each worker would compile every test in every run.
pytest.register_assert_rewrite("harness")

from harness.cli import Cli  # noqa: E402
from harness.clusters import Network  # noqa: E402
from harness.gate import Gate  # noqa: E402
from harness.server import Server  # noqa: E402
from harness.users import Machine, TeamServer  # noqa: E402

_REAL_STDERR = pytest.StashKey()  # Descriptor 2 is captured while a test runs.
# A test is slow if it needs Ray or a home of its own, or lies outside these directories.
_QUICK_DIRECTORIES = {"api", "app", "client", "core", "data", "jobfiles", "spec", "store", "tests"}
_SLOW_FIXTURES = {"cli", "machine"}


def _is_quick_run(config):
    return config.option.markexpr == "not slow"


def pytest_configure(config):
    # A quick run tries only the first few of each property's random examples.
    examples = 20 if _is_quick_run(config) else 100
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=examples)
    settings.load_profile("seeded")
    config.stash[_REAL_STDERR] = os.dup(sys.stderr.fileno())
    config.option.maxworkerrestart = config.option.maxworkerrestart or "0"  # A new one would repeat the test that hung.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Slow tests often wait, so several share a core. In a quick run, a worker's start is much of its cost."""
    cores = len(os.sched_getaffinity(0))
    return min(cores + 1 if _is_quick_run(config) else 3 * cores, 12)


def pytest_ignore_collect(collection_path, config):
    """Each worker of a quick run would take seconds to load the tests that it then leaves out."""
    if _is_quick_run(config) and collection_path.is_dir() and collection_path.name not in _QUICK_DIRECTORIES:
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is loaded now stays, and the garbage collector would spend a third of the time searching it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    is_on_ray = hasattr(item, "callspec") and item.callspec.params.get("server") == "ray"
    if is_on_ray or _SLOW_FIXTURES.intersection(item.fixturenames) or item.path.parent.name not in _QUICK_DIRECTORIES:
        item.add_marker("slow")
    # Tests that share a fixture of their file run in one worker, in order, so that the fixture is made only once.
    scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
    if "module" in scopes and not _group_of(item):
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _exit_if_it_hangs(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    _exit_if_it_hangs(item)
    yield
    # Ray and SeaweedFS use CPU even when idle, so a worker ends its session's fixtures after their last test.
    ends_its_group = nextitem and _group_of(nextitem) != _group_of(item) and "PYTEST_XDIST_WORKER" in os.environ
    if ends_its_group and _group_of(item) in ("one Ray", "one S3"):
        item.session._setupstate.teardown_exact(None)


def _group_of(item):
    marker = item.get_closest_marker("xdist_group")
    return marker and marker.args[0]


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()


def _exit_if_it_hangs(item):
    """Prints every thread's stack and ends the process, some time after the test's timeout.

    pytest-timeout is not enough. It raises one exception, which a library may swallow, and it does not time the
    teardown of a test that has failed.
    """
    marker = item.get_closest_marker("timeout")
    if timeout := float(marker.args[0] if marker else item.config.getini("timeout")):
        faulthandler.dump_traceback_later(1.25 * timeout, exit=True, file=item.config.stash[_REAL_STDERR])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every outside program is installed, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("BATCHCTL_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"must not be skipped: {report.longrepr[2]}"
    return report


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_both_engines") and "server" in metafunc.fixturenames:
        on_ray = pytest.param("ray", marks=pytest.mark.xdist_group("one Ray"))
        metafunc.parametrize("server", ["local", on_ray], indirect=True)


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


@pytest.fixture
def further_runners(tmp_path):
    """Variables with which a server starts further runners for short tasks, however few cores there are."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "from batchctl.engines.local import placement; placement._CORES_FOR_THE_SERVER = -1; placement._BUSY = 2"
    )
    return {"PYTHONPATH": str(site)}


@pytest.fixture
def server(request):
    """A server with room to spare. Tests share it, so they may not count on its ids or leave jobs waiting."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'local')}_server")


@pytest.fixture(scope="session")
def local_server(tmp_path_factory):
    yield from _shared_server(tmp_path_factory)


@pytest.fixture(scope="session")
def ray_server(tmp_path_factory):
    """On a Ray of its own, whose node shares every directory with it."""
    with Network() as network:
        options = ("--engine", "ray", "--set", "shared_paths=/")
        yield from _shared_server(tmp_path_factory, *options, under=network.enter, is_open=False)


@pytest.fixture(scope="session")
def machine():
    """Has the OS users ann, bob and cat. A test that uses it is skipped unless it runs as root."""
    machine = Machine()
    yield machine
    machine.close()


@pytest.fixture(scope="session")
def team(machine, tmp_path_factory):
    """A shared server that runs jobs as their submitters. cat may only look."""
    server = TeamServer(machine, tmp_path_factory.mktemp("team"), "--set", "submitters=@ml,bob")
    yield server
    server.close()


def _shared_server(tmp_path_factory, *options, **how):
    cli = Cli(tmp_path_factory.mktemp("shared"))
    server = Server(cli, "--cpus", "64", *options, **how)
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
