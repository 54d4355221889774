"""What a dead runner left behind: results in its journal, and processes that nobody watches any more."""

import logging
import os
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from batchctl.core.records import AttemptId, Failure, FailureKind
from batchctl.core.reports import Ended, Progress
from batchctl.engines.local.messages import report_from
from batchctl.runner import cgroup, journal, proc, protocol, staging
from batchctl.runner.containers import leftovers

logger = logging.getLogger(__name__)
_RUNNER_DIED = Failure(FailureKind.LOST, "lost: its runner died, so its outcome is unknown")
_REBOOTED = Failure(FailureKind.LOST, "lost: the machine restarted, so its outcome is unknown")
NO_JOURNAL = Failure(FailureKind.LOST, "lost: its runner is gone and left no journal")
_KILL_AGAIN_DELAY = 0.01
_KILL_PATIENCE = 10.0  # A process in uninterruptible sleep dies when it wakes, and runs nothing until then.


@dataclass(frozen=True, slots=True)
class Remains:
    reports: list[Progress]
    # Why an attempt that the journal does not name may have started all the same. None proves that it did not.
    doubt: Failure | None


def examine(runner: str, journal_path: str, just_died: bool) -> Remains:
    """Kills the runner's processes, removes its containers, and tells what became of its attempts. Blocks."""
    contents = journal.load(journal_path)
    rebooted = contents.boot_id not in (None, proc.boot_id())
    unfinished = [entry for entry in contents.entries.values() if not entry.ended]
    if not rebooted and (unfinished or contents.boot_id is None):
        _kill_survivors(runner, unfinished, just_died)
    cgroup.clear_away(runner, _KILL_PATIENCE)
    for enclosure in Path(journal_path).parent.glob(f"{protocol.ENCLOSURES}/*"):
        for trouble in leftovers.clear_away(enclosure):
            logger.error("attempt %s may have left a container: %s", enclosure.name, trouble)
    reports: list[Progress] = []
    for attempt_id, entry in contents.entries.items():
        reports += map(report_from, entry.reports())
        if not entry.ended:
            if entry.began and entry.began["scratch"]:
                staging.discard(entry.began["scratch"])
            failure = _REBOOTED if rebooted else _RUNNER_DIED
            reports.append(Ended(AttemptId.parse(attempt_id), time.time(), failure=failure))
    return Remains(reports, _REBOOTED if rebooted else None if contents.boot_id else NO_JOURNAL)


def _kill_survivors(runner: str, entries: Collection[journal.Entry], just_died: bool) -> None:
    markers = protocol.marker(runner, "")
    stamps = {entry.began["stamp"] for entry in entries if entry.began}
    leaders = {spawned["pid"]: spawned["tick"] for entry in entries for spawned in entry.spawned}
    # A leader's pid names its session. But long after the runner's death it may be a stranger's, so it then
    # counts only if the leader itself, or another process that is surely ours, is still in that session.
    sessions = set(leaders) if just_died else set()

    def is_surely_ours(process: proc.Process) -> bool:
        return (
            process.start_tick <= leaders.get(process.pid, -1)
            or (proc.marker_of(process.pid) or "").startswith(markers)
            or proc.stamp_of(process.pid) in stamps
        )

    out_of_reach: set[proc.Process] = set()
    deadline = time.monotonic() + _KILL_PATIENCE
    while time.monotonic() < deadline:
        everyone = [process for process in proc.everyone() if process.pid != os.getpid()]
        sessions |= {process.session for process in everyone if is_surely_ours(process)}
        sessions.discard(os.getsid(0))
        survivors = proc.trees(process.pid for process in everyone if process.session in sessions)
        if survivors <= out_of_reach:
            return
        sessions |= {process.session for process in survivors}
        out_of_reach |= {process for process in survivors if not proc.send(process, signal.SIGKILL)}
        time.sleep(_KILL_AGAIN_DELAY)
