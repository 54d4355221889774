"""The named points at which a server or a runner can be made to kill or stop itself."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    process: str  # "server" or "runner"
    when: str  # "before" or "after"
    function: str  # below `batchctl`
    applies: Callable[..., object] = lambda *_: True  # It gets the call's arguments. What it returns is recorded.
    needs_a_dead_runner: bool = False


def _is_order(kind):
    return lambda _, order: type(order).__name__ == kind


def _is_record(kind):
    return lambda _, record: record["type"] == kind


def _is_result(_, report):
    return type(report).__name__ == "Ended"


def _prefetched(_, __, assignments):
    return [assignment.attempt_id for assignment in assignments if assignment.is_prefetched]


def _prefetched_job(_, __, assignments):
    """The first task of an array is never prefetched."""
    return [one for one in _prefetched(_, __, assignments) if one[1:] == (0, 0)]


def _ends_a_prefetched_attempt(journal, record):
    return record["type"] == "ended" and record["id"] in journal.marked


def _has_a_result_to_write(journal):
    return b'"type":"ended"' in journal._unwritten


def _sends_a_start(runner):
    return any(b'"type":"start"' in frame for frame in runner._outbox)


_WRITER, _ENGINE = "store.writer:Writer", "engines.local.engine:LocalEngine"
_HANDLE, _JOURNAL = "engines.local.runner_handle:RunnerHandle", "runner.journal:Journal"

POINTS = {
    "inside a transaction": Point("server", "after", f"{_WRITER}._execute"),
    "job committed, not answered": Point("server", "after", f"{_WRITER}.commit", lambda _, new: len(new.submissions)),
    "attempt committed, not sent": Point("server", "before", f"{_ENGINE}.start"),
    "prefetch committed, not sent": Point("server", "before", f"{_ENGINE}.start", _prefetched),
    "prefetched job committed, not sent": Point("server", "before", f"{_ENGINE}.start", _prefetched_job),
    "attempt sent": Point("server", "after", f"{_HANDLE}._flush", _sends_a_start),
    "stop committed, not sent": Point("server", "before", f"{_ENGINE}.execute", _is_order("Stop")),
    "recall committed, not sent": Point("server", "before", f"{_ENGINE}.execute", _is_order("Recall")),
    "result received, not committed": Point(
        "server", "after", "app.commits.state_machine:StateMachine.apply_report", _is_result
    ),
    "result committed, not acknowledged": Point("server", "before", f"{_ENGINE}.acknowledge", lambda _, ids: len(ids)),
    "dead runner recovered, not reported": Point(
        "server", "after", "engines.local.recovery:recover", needs_a_dead_runner=True
    ),
    "runner started, not used": Point(
        "server", "after", "engines.local.runner_handle:_start_process", needs_a_dead_runner=True
    ),
    "old journal removed": Point("server", "after", f"{_HANDLE}.remove", needs_a_dead_runner=True),
    "attempt received, not journalled": Point("runner", "before", f"{_JOURNAL}.announce"),
    "attempt journalled, not spawned": Point("runner", "after", f"{_JOURNAL}.announce"),
    "process spawned, not journalled": Point("runner", "after", "runner.processes.spawn:Spawner.spawn"),
    "attempt ended, not journalled": Point("runner", "before", f"{_JOURNAL}.note", _is_record("ended")),
    "result journalled, not sent": Point("runner", "after", f"{_JOURNAL}.flush", _has_a_result_to_write),
    "mark written, not synced": Point("runner", "after", f"{_JOURNAL}.mark"),
    "prefetched attempt ended": Point("runner", "before", f"{_JOURNAL}.note", _ends_a_prefetched_attempt),
    "acknowledgement not journalled": Point("runner", "before", f"{_JOURNAL}.note", _is_record("acknowledge")),
    "journal compacted": Point("runner", "after", "runner.journal:_replace"),
}
