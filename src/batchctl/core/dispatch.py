"""Hands free slots to waiting tasks: higher priority first, then the oldest job."""

from dataclasses import replace

from batchctl.core.decision import Start
from batchctl.core.events import TaskEventType
from batchctl.core.records import Attempt, AttemptId
from batchctl.core.state import LiveJob, State
from batchctl.core.states import TaskState


def dispatch(state: State, now: float) -> None:
    """Runs once before each commit, after all its inputs: a slot is never given to a job that they stop."""
    while first := state.queue.first():
        live = state.live[first[1]]
        node = state.ledger.node_with_room(live.job.policy.shape)
        if node is None:
            return  # Nothing passes the head, or small jobs could keep a large one waiting for ever.
        attempt = replace(_next_attempt(live), state=TaskState.ASSIGNED, node=node, assigned_at=now)
        state.put_attempt(attempt)
        state.tell_task(TaskEventType.START, attempt, now)
        state.decision.effects.append(Start(attempt, live.job))


def _next_attempt(live: LiveJob) -> Attempt:
    if live.pending:
        return live.pending[min(live.pending)]
    return Attempt(AttemptId(live.job.id, live.job.next_task, 0))
