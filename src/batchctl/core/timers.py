"""What happens because time has passed. Deadlines are kept in the records, so they survive a restart."""

from batchctl.core.ending import stop
from batchctl.core.events import JobEventType
from batchctl.core.records import Failure, FailureKind
from batchctl.core.state import State


def next_deadline(state: State) -> float | None:
    first = state.timers.first()
    return first[0][0] if first else None


def on_time(state: State, now: float) -> None:
    while (first := state.timers.first()) and first[0][0] <= now:
        failure = Failure(FailureKind.NEVER_QUEUED, "added, but QueueJob never followed")
        stop(state, state.live[first[1]], failure, now, JobEventType.CHECK_TIMEOUT)
