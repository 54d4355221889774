"""The faults that a server and a runner must live through. Each is over when its function returns."""

import errno
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from functools import partial

from faults.rig import kill, send
from harness.conditions import is_alive, proc_file, until

_DAY = 86_400


@contextmanager
def paused_server(rig, chance):
    with _paused(rig.server_pid):
        yield


@contextmanager
def paused_runner(rig, chance):
    with _paused(rig.own_runner):
        yield


@contextmanager
def paused_driver(rig, chance):
    with _paused(until(lambda: rig.driver_pids)[0]):
        yield


@contextmanager
def locked_database(rig, chance):
    with _failing_commits(rig, rig.sql("BEGIN IMMEDIATE")):
        yield


@contextmanager
def unwritable_database(rig, chance):
    with _failing_commits(rig, limited(rig.server_pid, resource.RLIMIT_FSIZE, 0)):
        yield


@contextmanager
def unwritable_journal(rig, chance):
    """The limit lies a little past the journal's end, and so cuts a record short."""
    runner, sizes = rig.own_runner, [1000]  # A script that is saved must fit below it.
    for journal in rig.home.runners.glob("*/journal"):
        with suppress(FileNotFoundError):
            sizes.append(journal.stat().st_size)
    with rig.harming_logs(), limited(runner, resource.RLIMIT_FSIZE, max(sizes) + chance.randrange(500)):
        yield


@contextmanager
def full_disk(rig, chance):
    with rig.harming_logs(), _filled(rig.disk.path / "filler"):
        yield


@contextmanager
def server_without_descriptors(rig, chance):
    with limited(rig.server_pid, resource.RLIMIT_NOFILE, 0):
        yield


@contextmanager
def runner_without_descriptors(rig, chance):
    runner = rig.own_runner
    # Not none at all, since a task that starts meanwhile inherits the limit.
    with rig.harming_logs(), limited(runner, resource.RLIMIT_NOFILE, 12):
        yield


@contextmanager
def deleted_logs(rig, chance):
    with rig.harming_logs():
        shutil.rmtree(rig.home.logs, ignore_errors=True)
    yield


@contextmanager
def stepped_clock(rig, chance):
    """Back, and then forward past where it was: what waits for a time of day waits for the clock."""
    step = chance.choice([1, 3600, 400 * _DAY])
    rig.step_clock(-step)
    yield
    rig.step_clock(step + chance.choice([1, _DAY]))


def endure(outage, rig, chance):
    runner = rig.own_runner
    until(lambda: _has_started(runner))
    wait_out(outage, rig, chance)
    assert is_alive(runner), "the runner has died"


def wait_out(outage, rig, chance):
    with outage(rig, chance):
        rig.load.start()
        time.sleep(chance.uniform(0.1, 0.4))


def kill_runner_in(outage, rig, chance):
    runner = rig.own_runner
    until(lambda: _has_started(runner))
    with outage(rig, chance):
        time.sleep(chance.uniform(0, 0.2))
        kill(runner)
        time.sleep(chance.uniform(0, 0.3))


def kill_server_in(outage, rig, chance):
    with outage(rig, chance):
        time.sleep(chance.uniform(0, 0.3))
        rig.kill_server()
    rig.launch()


def _has_started(runner):
    """Until then it needs descriptors for its imports, and would take a passing limit for its own."""
    with suppress(FileNotFoundError):
        return any(os.readlink(fd.path).endswith("/journal") for fd in os.scandir(f"/proc/{runner}/fd"))


@contextmanager
def _paused(pid):
    send(signal.SIGSTOP, pid)
    yield
    send(signal.SIGCONT, pid)


@contextmanager
def limited(pid, limit, soft):
    before = resource.prlimit(pid, limit, (soft, resource.prlimit(pid, limit)[1]))
    yield

    def is_lifted():
        """A runner that is starting a task will put back the limit that it had before."""
        is_asleep = b"State:\tS" in proc_file(pid, "status")
        return (resource.prlimit(pid, limit, before) == before and is_asleep) or not is_alive(pid)

    with suppress(ProcessLookupError):
        until(is_lifted)


@contextmanager
def _failing_commits(rig, cause):
    seen = len(rig.output)
    with cause:
        rig.load.work_until(lambda: any("cannot commit" in line for line in rig.output[seen:]))
        yield


@contextmanager
def _filled(filler):
    with open(filler, "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1024 * 1024))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    yield
    filler.unlink()


def _named(how, title, outages):
    return {title.format(outage.__name__.replace("_", " ")): partial(how, outage) for outage in outages}


_FOR_THE_SERVER = [paused_server, locked_database, unwritable_database, server_without_descriptors]
_FOR_THE_RUNNER = [paused_runner, unwritable_journal, runner_without_descriptors]

ENDURED = _named(endure, "{}", [*_FOR_THE_SERVER, *_FOR_THE_RUNNER, deleted_logs, stepped_clock])
# They harm no task, whatever it does.
DELAYS = _named(endure, "{}", [paused_server, locked_database, paused_runner])
DELAYS_ON_RAY = _named(wait_out, "{}", [paused_server, locked_database, paused_driver])
WITH_A_KILL = {
    **_named(kill_runner_in, "runner, during: {}", [*_FOR_THE_SERVER, paused_runner, unwritable_journal]),
    **_named(kill_server_in, "server, during: {}", [locked_database, stepped_clock]),
}
ENDURED_ON_A_SMALL_DISK = _named(endure, "{}", [full_disk])
WITH_A_KILL_ON_A_SMALL_DISK = {
    **_named(kill_runner_in, "runner, during: {}", [full_disk]),
    **_named(kill_server_in, "server, during: {}", [full_disk]),
}
