"""Cleans up after a dead runner: reads the results in its journal, and kills the processes that it left."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from batchctl import os_users
from batchctl.engines.local import untrusted
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.user_files import give_to_user
from batchctl.runner import journal, protocol
from batchctl.runner.processes import cgroup, proc
from batchctl.runner.results import failed_outright

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_RUNNER_DIED = "lost: its runner died, so its outcome is unknown"
_REBOOTED = "lost: the machine restarted, so its outcome is unknown"
NO_JOURNAL = "lost: its runner is gone and left no journal"
_TRY_AGAIN_DELAY = 0.5
_KILL_AGAIN_DELAY = 0.01
_KILL_TIMEOUT = 10.0  # A process in uninterruptible sleep dies when it wakes, and runs nothing until then.


@dataclass(frozen=True, slots=True)
class Recovered:
    """What a dead runner's journal says."""

    reports: list[protocol.Progress]
    # Why an attempt that has no report may have started all the same. None proves that it did not.
    lost_reason: str | None
    marked: set[str] | None = None  # If these are known, no other prefetched attempt has started.

    def why_lost(self, attempt_id: str, is_prefetched: bool) -> str | None:
        has_only_waited = is_prefetched and self.marked is not None and attempt_id not in self.marked
        return None if has_only_waited else self.lost_reason


async def examine(runner: RunnerHandle, was_alive: bool) -> Recovered:
    """Cleans up after the runner, and tries again for as long as the machine is short of something."""
    fresh_until = time.monotonic() + _TRY_AGAIN_DELAY  # After a wait, a pid from the journal may have been reused.

    async def try_once() -> Recovered:
        just_died = was_alive and time.monotonic() < fresh_until
        name, journal_path = runner.directory.name, str(runner.files / protocol.JOURNAL)
        if runner.user and runner.files.exists():
            give_to_user(runner.files, runner.user)  # A crash may have come before that was done, or was on the disk.
        # These run as its user, who may have written any pid, path or command in its files.
        found = await os_users.call_as(runner.user, recover, name, journal_path, just_died)
        reports, lost_reason, marked, has_leftovers = found
        if has_leftovers:
            try:
                from batchctl.engines.local import leftovers  # Rarely needed, and it loads much of the runner.
            except ImportError:  # batchctl was upgraded while we ran. The results in the journal still count.
                logger.exception("cannot clean up the containers and outputs of runner %s", name)
            else:
                reports = await os_users.call_as(runner.user, leftovers.clean_up, name, journal_path, reports)
        if runner.user:
            await asyncio.to_thread(cgroup.remove_leftovers, name, _KILL_TIMEOUT)
            reports = list(map(untrusted.checked, reports))
        return Recovered(reports, lost_reason, marked)

    return await retry_until_done("examine a dead runner", try_once)


async def examine_all(journals: Iterable[Path]) -> None:
    """For a home whose runners are all dead, and that has no server."""
    for path in journals:
        runner = RunnerHandle(path.parent)
        await examine(runner, was_alive=False)
        if runner.user:
            runner.remove()


async def retry_until_done(what: str, work: Callable[[], Awaitable[_Result]]) -> _Result:
    while True:
        try:
            return await work()
        except OSError as error:
            logger.error("cannot %s, and will try again: %s", what, error)
            await asyncio.sleep(_TRY_AGAIN_DELAY)


def recover(
    runner: str, journal_path: str, just_died: bool
) -> tuple[list[protocol.Progress], str | None, set[str] | None, bool]:
    """Kills the runner's processes, and reads its journal. Blocks.

    Returns the fields of `Recovered`, and whether the runner has left containers or unfinished outputs.
    """
    contents = journal.load(journal_path)
    rebooted = contents.boot_id not in (None, proc.boot_id())
    unfinished = [entry for entry in contents.entries.values() if not entry.ended]
    if not rebooted and (unfinished or contents.boot_id is None):
        _kill_survivors(runner, unfinished, just_died)
    try:
        cgroup.remove_leftovers(runner, _KILL_TIMEOUT)
    except Exception:  # That must not hold back the results.
        logger.exception("cannot clean up the cgroups of runner %s", runner)

    reports: list[protocol.Progress] = []
    for attempt_id, entry in contents.entries.items():
        reports += entry.reports()
        if not entry.ended:
            reports.append(failed_outright(attempt_id, "lost", _REBOOTED if rebooted else _RUNNER_DIED))
    lost_reason = None
    if rebooted:
        lost_reason = _REBOOTED
    elif not contents.boot_id:
        lost_reason = NO_JOURNAL
    has_outputs = any(entry.began and entry.began["scratch"] for entry in unfinished)
    has_sandboxes = any(Path(journal_path).parent.glob(f"{protocol.SANDBOXES}/*"))
    return reports, lost_reason, contents.marked, has_outputs or has_sandboxes


def _kill_survivors(runner: str, entries: Collection[journal.Entry], just_died: bool) -> None:
    markers = protocol.marker(runner, "")
    stamps = {entry.began["stamp"] for entry in entries if entry.began}
    leaders = {spawned["pid"]: spawned["tick"] for entry in entries for spawned in entry.spawned}
    # A leader's pid names its session. But long after the runner's death it may have been reused, so it then
    # counts only if the leader itself, or another process that is surely ours, is still in that session.
    sessions = set(leaders) if just_died else set()

    def is_surely_ours(process: proc.Process) -> bool:
        return (
            process.start_tick <= leaders.get(process.pid, -1)
            or (proc.marker_of(process.pid) or "").startswith(markers)
            or proc.stamp_of(process.pid) in stamps
        )

    not_permitted: set[proc.Process] = set()
    deadline = time.monotonic() + _KILL_TIMEOUT
    while time.monotonic() < deadline:
        everyone = [process for process in proc.all_processes() if process.pid != os.getpid()]
        sessions |= {process.session for process in everyone if is_surely_ours(process)}
        sessions.discard(os.getsid(0))
        survivors = proc.trees(process.pid for process in everyone if process.session in sessions)
        if survivors <= not_permitted:
            return
        sessions |= {process.session for process in survivors}
        not_permitted |= {
            process for process in proc.parents_first(survivors) if not proc.send(process, signal.SIGKILL)
        }
        time.sleep(_KILL_AGAIN_DELAY)
