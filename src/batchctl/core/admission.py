"""How jobs come in: queued at once, or added now and queued later."""

from dataclasses import replace

from batchctl.core.errors import Invalid
from batchctl.core.events import JobEventType
from batchctl.core.records import Job
from batchctl.core.spec import JobSpec, Policy, Submission
from batchctl.core.state import State
from batchctl.core.states import JobState


def on_submit(state: State, submission: Submission, now: float) -> int:
    job = _accept(state, submission, now, queue_by=None)
    _enqueue(state, job, now)
    return job.id


def on_add(state: State, submission: Submission, patience: float, now: float) -> int:
    """Accepts a job that has nothing to run yet. It fails unless it is queued within `patience` seconds."""
    return _accept(state, submission, now, queue_by=now + patience).id


def on_queue(state: State, job_id: int, spec: JobSpec, now: float) -> bool:
    """Gives an added job its spec. Returns whether the job was still waiting for one."""
    live = state.live.get(job_id)
    if live is None or live.job.state is not JobState.CREATED:
        return False
    _check_fits(state, spec.policy)
    state.decision.specs[job_id] = spec
    _enqueue(state, replace(live.job, policy=spec.policy), now)
    return True


def _check_fits(state: State, policy: Policy) -> None:
    if problem := state.ledger.misfit(policy.shape):
        raise Invalid("resources", problem)


def _accept(state: State, submission: Submission, now: float, queue_by: float | None) -> Job:
    policy = submission.spec.policy
    _check_fits(state, policy)
    state.last_job_id += 1
    job = Job(state.last_job_id, submission.user, JobState.CREATED, policy, now, queue_by)
    state.put_job(job)
    state.decision.submissions[job.id] = submission
    state.tell_job(JobEventType.COMMITTED, job, now)
    return job


def _enqueue(state: State, job: Job, now: float) -> None:
    state.tell_job(JobEventType.PREPARED, job, now)
    job = replace(job, state=JobState.QUEUED)
    state.put_job(job)
    state.tell_job(JobEventType.TASKS_CREATED, job, now)
