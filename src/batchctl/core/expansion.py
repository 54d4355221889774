"""Gives a job with `expand_at_start` its tasks, once `app` has listed its inputs.

Until then the job counts as one task, which never starts.
"""

from msgspec.structs import replace

from batchctl.core.endings import end_if_done, stop
from batchctl.core.events import JobEventType
from batchctl.core.live import LiveJob
from batchctl.core.records import Failure, FailureKind
from batchctl.core.state import State
from batchctl.spec.spec import JobSpec, Lists, shared


def on_listed(state: State, job_id: int, spec: JobSpec, lists: Lists, note: str, now: float) -> None:
    """`spec` names the lists. If it still awaits them there is nothing to do, and the job succeeds with no task."""
    if not (live := _waiting(state, job_id)):
        return
    policy = shared(replace(live.job.policy, task_count=spec.policy.task_count, awaits_inputs=False))
    live.indexes = policy.indexes
    state.put_job(replace(live.job, policy=policy, total=0 if spec.policy.awaits_inputs else policy.task_count))
    state.decision.specs[job_id] = spec
    state.decision.lists.update(lists)
    state.emit_job_event(JobEventType.UPDATED, live.job, now, note)
    end_if_done(state, live, now, now)


def on_not_listed(state: State, job_id: int, problem: str, now: float) -> None:
    if live := _waiting(state, job_id):
        stop(state, live, Failure(FailureKind.INPUTS, problem), now)


def _waiting(state: State, job_id: int) -> LiveJob | None:
    """None if the job was cancelled or held while its inputs were being listed."""
    return state.live[job_id] if job_id in state.index.expandable else None
