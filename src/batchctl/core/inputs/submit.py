"""Accepts a new job and puts it in the queue.

Until then the job counts as one task, which never starts.
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from batchctl.core.inputs import needed_services
from batchctl.core.inputs.job_end import end_job_if_done, stop_job
from batchctl.core.model import declared
from batchctl.core.model.events import JobEventType
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.scheduler.gpus import with_shape_settled
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, Invalid, WrongState, quoted, unknown_job, unknown_task, with_field
from batchctl.spec import limits
from batchctl.spec.spec import Condition, Dependency, JobSpec, Lists, Policy, Submission, interned

# Finds any job as it was last decided, also one that has ended.
FindJob = Callable[[int], Job | None]


def check(
    state: State, submission: Submission, find: FindJob, ahead: int = 0, new_services: Sequence[declared.Footprint] = ()
) -> None:
    """Raises every refusal that `on_submit` can, and changes nothing. `ahead` jobs will be submitted before it."""
    if submission.retry_of and not find(submission.retry_of):
        raise unknown_job(submission.retry_of)  # The job that it retries has just been deleted, with its lists.
    _check_pool_is_theirs(state, submission.spec.policy, submission.os_user)
    _check_dependencies(submission.spec.policy, state.last_job_id + 1, submission.os_user, find)
    needed_services.check(state, submission, submission.spec.policy, new_services)
    _check_fits(state, submission.spec.policy)
    _check_limit(state, submission, ahead)


def on_submit(state: State, submission: Submission, find: FindJob, now: float) -> int:
    check(state, submission, find)
    return submit_checked(state, submission, find, now)


def submit_checked(state: State, submission: Submission, find: FindJob, now: float) -> int:
    live = _accept(state, submission, now, queue_by=None)
    _enqueue(state, live, find, now)
    return live.job.id


def add_to_singleton_queue(state: State, job_ids: Iterable[int], name: str) -> None:
    """Makes the jobs with `after_same_name` wait for these earlier ones, whose names memory does not hold."""
    for live in filter(None, map(state.live.get, job_ids)):
        if not live.singleton_queue and live.job.state is not JobState.CREATED:
            state.put_job(replace(live.job, policy=replace(live.job.policy, singleton_name=name)))
            state.add_to_singleton_queue(live)


def on_add(state: State, submission: Submission, queue_within: float, now: float) -> int:
    """Accepts a job that has nothing to run yet. It fails unless it is queued within `queue_within` seconds."""
    _check_fits(state, submission.spec.policy)
    _check_limit(state, submission)
    return _accept(state, submission, now, queue_by=now + queue_within).job.id


def on_queue(state: State, job_id: int, spec: JobSpec, find: FindJob, now: float) -> bool:
    """Gives an added job its spec. Returns whether the job was still waiting for one."""
    live = state.live.get(job_id)
    if live is None or live.job.state is not JobState.CREATED:
        return False
    _check_pool_is_theirs(state, spec.policy, live.job.os_user)
    _check_fits(state, spec.policy)
    state.limits.check(Submission(replace(spec, policy=state.ledger.sized(spec.policy)), live.job.user))
    _check_dependencies(spec.policy, job_id, live.job.os_user, find)
    needed_services.check(state, live.job, spec.policy)
    state.decision.specs[job_id] = spec
    # A hold that came between the two calls stays.
    policy = state.limits.admitted(live.job.user, spec)
    if live.job.policy.held:
        policy = replace(policy, held=True, held_by=live.job.policy.held_by)
    policy = with_shape_settled(state.ledger, policy)
    job = replace(live.job, policy=policy, total=policy.task_count, next_task=policy.first_index)
    _enqueue(state, state.admit(job, policy.indexes), find, now)
    return True


def add_replicated(state: State, kind: JobKind, owner: str, submission: Submission, now: float) -> int:
    """Makes the job whose tasks are the replicas of a pool or a service. It has none until its controller scales it."""
    policy = with_shape_settled(state.ledger, state.limits.admitted(submission.user, submission.spec, is_replica=True))
    policy = replace(policy, task_count=limits.HIGHEST_INDEX, max_parallel=None)
    job = Job(state.new_job_id(kind), submission.user, JobState.QUEUED, policy, now, policy.task_count, next_task=0)
    job = replace(job, os_user=submission.os_user, kind=kind, owner=owner, replicas=0)
    state.admit(job, policy.indexes)
    state.put_job(job)
    state.decision.submissions[job.id] = submission
    return job.id


def on_abort_added(state: State, now: float) -> None:
    """Fails every unfinished job that came in by `on_add`."""
    failure = Failure(FailureKind.ABORTED, "failed on request, by FailAllInProgressJobs")
    for live in list(state.live.values()):
        if live.job.queue_by is not None and not live.job.is_stopping:
            stop_job(state, live, failure, now)


def _check_pool_is_theirs(state: State, policy: Policy, os_user: str | None) -> None:
    """Also for an administrator, since a worker sees its tasks' inputs and secrets, and runs them as its own user."""
    if policy.pool and (workers := state.live[state.pool(policy.pool, "pool").job_id].job).os_user != os_user:
        problem = f"{workers.title} belongs to {quoted(workers.user)}, and takes only jobs that run as its OS user."
        raise Forbidden(f"{problem} Create a pool of your own.", field="pool")


def _check_dependencies(policy: Policy, job_id: int, os_user: str | None, find: FindJob) -> None:
    """A job may wait only for older jobs, so there are no cycles."""
    for other in policy.after:
        if (job := find(other.job_id)) is None:
            raise unknown_job(other.job_id, "after")
        if other.is_about_tasks and job.os_user != os_user:
            raise Forbidden(f"job {job.id} is another user's, so you can wait only for all of it.", field="after")
        if other.task_index is not None and other.task_index not in job.policy.indexes:
            raise with_field(unknown_task(job.id, other.task_index), "after")
        ended = 0 if job.state is JobState.SUCCEEDED else job.succeeded + job.failed
        if other.condition is Condition.SAME_INDEX and ended > limits.ENDED_COUNTERPARTS:
            problem = f"{ended:,} tasks of job {job.id} have ended, and same_index can catch up with"
            raise Invalid("after", f"{problem} {limits.ENDED_COUNTERPARTS:,}. Wait for the whole job instead.")
        if other.job_id >= job_id:
            raise Invalid("after", f"job {job_id} can wait only for older jobs, and job {other.job_id} is not one.")


def _check_fits(state: State, policy: Policy) -> None:
    if policy.pool:
        pool = state.pool(policy.pool, "pool")
        if pool.failure:
            remedy = f"`batchctl pool resize {pool.name} {pool.size}` starts it again."
            raise WrongState(
                f"{pool.name} has stopped, as {pool.failure.message.removesuffix('.')}. {remedy}", field="pool"
            )
    elif refusal := state.ledger.refusal(policy, are_nodes_fixed=state.cluster.is_fixed):
        raise refusal


def _check_limit(state: State, submission: Submission, ahead: int = 0) -> None:
    if state.limits.declared:
        sized = state.ledger.sized(submission.spec.policy)
        state.limits.check(replace(submission, spec=replace(submission.spec, policy=sized)))
        state.limits.check_queued(submission.user, state.index.queued[submission.user], ahead + 1)


def _accept(state: State, submission: Submission, now: float, queue_by: float | None) -> LiveJob:
    spec, indexes = submission.spec, submission.indexes
    policy = with_shape_settled(state.ledger, state.limits.admitted(submission.user, spec))
    job = Job(
        id=state.new_job_id(JobKind.BATCH),
        user=submission.user,
        state=JobState.CREATED,
        policy=policy,
        created_at=now,
        total=len(indexes),
        next_task=indexes.start,
        claimed_user=submission.claimed_user,
        os_user=submission.os_user,
        retry_of=submission.retry_of,
        queue_by=queue_by,
    )
    live = state.admit(job, indexes)
    state.put_job(job)
    state.decision.submissions[job.id] = submission
    state.emit_job_event(JobEventType.SUBMITTED, job, now)
    return live


def _enqueue(state: State, live: LiveJob, find: FindJob, now: float) -> None:
    state.emit_job_event(JobEventType.ADMITTED, live.job, now)
    state.put_job(replace(live.job, state=JobState.QUEUED))
    state.emit_job_event(JobEventType.QUEUED, live.job, now)
    others = {one.job_id: job for one in live.job.policy.after if (job := find(one.job_id))}
    for dependency in live.job.policy.after:
        if other := others.get(dependency.job_id):
            if other.id not in state.live:
                live.wait_for(dependency, LiveJob(other, other.policy.indexes))
            state.dependents.changes += [(live.job.id, other, one) for one in _attempts_for(state, dependency, other)]
    state.dependents.changes += [(live.job.id, other, None) for other in others.values()]


def _attempts_for(state: State, dependency: Dependency, other: Job) -> list[Attempt]:
    """Those from before the dependency was made, which may already settle it."""
    index = dependency.task_index
    if index is not None and other.retry_of and index not in state.submission(other.id).indexes:
        return [Attempt(AttemptId(other.id, index, 0), TaskState.SUCCEEDED)]  # It had no need of a retry.
    if not dependency.is_about_tasks or (index is None and other.state is JobState.SUCCEEDED):
        return []
    return state.latest_attempts(other.id, index)


def on_listed(state: State, job_id: int, spec: JobSpec, lists: Lists, note: str, now: float) -> None:
    """`spec` names the lists. If it still awaits them there is nothing to do, and the job succeeds with no task."""
    if not (live := _waiting(state, job_id)):
        return
    policy = interned(replace(live.job.policy, task_count=spec.policy.task_count, awaits_inputs=False))
    live.indexes = policy.indexes
    state.put_job(replace(live.job, policy=policy, total=0 if spec.policy.awaits_inputs else policy.task_count))
    state.decision.specs[job_id] = spec
    state.decision.lists.update(lists)
    state.emit_job_event(JobEventType.UPDATED, live.job, now, note)
    end_job_if_done(state, live, now, now)


def on_not_listed(state: State, job_id: int, problem: str, now: float) -> None:
    if live := _waiting(state, job_id):
        stop_job(state, live, Failure(FailureKind.INPUTS, problem), now)


def _waiting(state: State, job_id: int) -> LiveJob | None:
    """None if the job was cancelled or held while its inputs were being listed."""
    return state.live[job_id] if job_id in state.index.expandable else None
