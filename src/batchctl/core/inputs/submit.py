"""Accepts new jobs and puts them in the queue.

`on_submit` is the usual way in. SkyPilot's clients take two steps, `on_add` and `on_queue`. A job with
`expand_at_start` counts as one task, which never starts, until `on_listed` gives it its real tasks.
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from batchctl.core.inputs import needed_services
from batchctl.core.inputs.job_end import end_job_if_done, stop_job
from batchctl.core.model.declared import Footprint
from batchctl.core.model.events import JobEventType
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.scheduler import gpus
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, Invalid, WrongState, quoted, unknown_job, unknown_task, with_field
from batchctl.spec import limits
from batchctl.spec.spec import Condition, Dependency, JobSpec, Lists, Policy, Submission, interned

# Finds any job as it was last decided, also one that has ended.
FindJob = Callable[[int], Job | None]


def on_submit(state: State, submission: Submission, find: FindJob, now: float) -> int:
    """Returns the new job's id."""
    check(state, submission, find)
    return submit_checked(state, submission, find, now)


def submit_checked(state: State, submission: Submission, find: FindJob, now: float) -> int:
    """Submits a job that has passed `check`."""
    live = _create(state, submission, now)
    _enqueue(state, live, find, now)
    return live.job.id


def _create(state: State, submission: Submission, now: float, queue_by: float | None = None) -> LiveJob:
    indexes = submission.indexes
    job = Job(
        id=state.new_job_id(JobKind.BATCH),
        user=submission.user,
        state=JobState.CREATED,
        policy=_effective_policy(state, submission.user, submission.spec),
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
    if live.job.policy.after:
        _catch_up_with_dependencies(state, live, find)


def _effective_policy(state: State, user: str, spec: JobSpec, *, is_replica: bool = False) -> Policy:
    """The spec's policy, with what the user's limit and the present nodes decide of it."""
    policy = state.limits.applied_to(user, spec, is_replica=is_replica)
    return gpus.with_type_chosen(state.ledger, state.ledger.sized(policy))


# What a job is refused for


def check(
    state: State, submission: Submission, find: FindJob, ahead: int = 0, new_services: Sequence[Footprint] = ()
) -> None:
    """Raises every refusal that `on_submit` can, and changes nothing.

    For a job of a pipeline, `ahead` jobs will be submitted before it, and `new_services` will be created with it.
    """
    policy = submission.spec.policy
    if submission.retry_of and not find(submission.retry_of):
        raise unknown_job(submission.retry_of)  # The job that it retries has just been deleted, with its lists.
    _check_pool_is_theirs(state, policy, submission.os_user)
    _check_dependencies(policy, state.last_job_id + 1, submission.os_user, find)
    needed_services.check(state, submission, policy, new_services)
    _check_fits(state, policy)
    _check_user_limit(state, submission, ahead)


def _check_pool_is_theirs(state: State, policy: Policy, os_user: str | None) -> None:
    """This binds administrators too, since a worker sees its tasks' secrets and runs them as its own OS user."""
    if not policy.pool:
        return
    workers = state.live[state.pool(policy.pool, "pool").job_id].job
    if workers.os_user != os_user:
        problem = f"{workers.title} belongs to {quoted(workers.user)}, and takes only jobs that run as its OS user."
        raise Forbidden(f"{problem} Create a pool of your own.", field="pool")


def _check_dependencies(policy: Policy, job_id: int, os_user: str | None, find: FindJob) -> None:
    for dependency in policy.after:
        other = find(dependency.job_id)
        if other is None:
            raise unknown_job(dependency.job_id, "after")
        if dependency.is_about_tasks and other.os_user != os_user:
            raise Forbidden(f"job {other.id} is another user's, so you can wait only for all of it.", field="after")
        if dependency.task_index is not None and dependency.task_index not in other.policy.indexes:
            raise with_field(unknown_task(other.id, dependency.task_index), "after")
        ended = 0 if other.state is JobState.SUCCEEDED else other.succeeded + other.failed
        if dependency.condition is Condition.SAME_INDEX and ended > limits.ENDED_COUNTERPARTS:
            problem = f"{ended:,} tasks of job {other.id} have ended, and same_index can catch up with"
            raise Invalid("after", f"{problem} {limits.ENDED_COUNTERPARTS:,}. Wait for the whole job instead.")
        if other.id >= job_id:  # This rules out cycles.
            raise Invalid("after", f"job {job_id} can wait only for older jobs, and job {other.id} is not one.")


def _check_fits(state: State, policy: Policy) -> None:
    if policy.pool:
        pool = state.pool(policy.pool, "pool")
        if pool.failure:
            problem = f"{pool.name} has stopped, as {pool.failure.message.removesuffix('.')}."
            remedy = f"`batchctl pool resize {pool.name} {pool.size}` starts it again."
            raise WrongState(f"{problem} {remedy}", field="pool")
    elif refusal := state.ledger.refusal(policy, are_nodes_fixed=state.cluster.is_fixed):
        raise refusal


def _check_user_limit(state: State, submission: Submission, ahead: int = 0) -> None:
    if state.limits.declared:
        sized = state.ledger.sized(submission.spec.policy)
        state.limits.check(replace(submission, spec=replace(submission.spec, policy=sized)))
        state.limits.check_queued(submission.user, state.index.queued[submission.user], ahead + 1)


# Jobs that wait for other jobs


def _catch_up_with_dependencies(state: State, live: LiveJob, find: FindJob) -> None:
    """Shows the dependency controller what the jobs in `after` did before this job was submitted."""
    job = live.job
    others: dict[int, Job] = {}
    for dependency in job.policy.after:
        other = others.get(dependency.job_id) or find(dependency.job_id)
        if other is None:
            continue
        others[other.id] = other
        if other.id not in state.live:  # `State.admit` has made the job wait for the live ones.
            live.wait_for(dependency, LiveJob(other, other.policy.indexes))
        for attempt in _earlier_attempts(state, dependency, other):
            state.dependents.changes.append((job.id, other, attempt))
    for other in others.values():
        state.dependents.changes.append((job.id, other, None))


def _earlier_attempts(state: State, dependency: Dependency, other: Job) -> list[Attempt]:
    """The other job's attempts that may have settled the dependency already."""
    index = dependency.task_index
    if index is not None and other.retry_of and index not in state.submission(other.id).indexes:
        # A retry leaves out the tasks that had succeeded.
        return [Attempt(AttemptId(other.id, index, 0), TaskState.SUCCEEDED)]
    if not dependency.is_about_tasks or (index is None and other.state is JobState.SUCCEEDED):
        return []
    attempts = [*state.lookups.read_attempts(other.id, index), *state.decision.attempts_of(other.id, index)]
    attempts.sort(key=lambda attempt: attempt.id)
    latest = {attempt.id.task_index: attempt for attempt in attempts}
    return list(latest.values())


def add_to_singleton_queue(state: State, job_ids: Iterable[int], name: str) -> None:
    """Gives these earlier jobs their name in memory, so that a new job with `after_same_name` waits for them."""
    for job_id in job_ids:
        live = state.live.get(job_id)
        if live and not live.singleton_queue and live.job.state is not JobState.CREATED:
            state.put_job(replace(live.job, policy=replace(live.job.policy, singleton_name=name)))
            state.add_to_singleton_queue(live)


# Jobs that get their spec or their tasks later


def on_add(state: State, submission: Submission, queue_within: float, now: float) -> int:
    """Accepts a job that has nothing to run yet. It fails unless it is queued within `queue_within` seconds."""
    _check_fits(state, submission.spec.policy)
    _check_user_limit(state, submission)
    return _create(state, submission, now, queue_by=now + queue_within).job.id


def on_queue(state: State, job_id: int, spec: JobSpec, find: FindJob, now: float) -> bool:
    """Gives an added job its spec, and queues it. Returns False if the job was not waiting for a spec."""
    live = state.live.get(job_id)
    if live is None or live.job.state is not JobState.CREATED:
        return False
    job = live.job
    _check_pool_is_theirs(state, spec.policy, job.os_user)
    _check_fits(state, spec.policy)
    state.limits.check(Submission(replace(spec, policy=state.ledger.sized(spec.policy)), job.user))
    _check_dependencies(spec.policy, job_id, job.os_user, find)
    needed_services.check(state, job, spec.policy)

    state.decision.specs[job_id] = spec
    policy = _effective_policy(state, job.user, spec)
    if job.policy.held:  # It was held between the two calls.
        policy = replace(policy, held=True, held_by=job.policy.held_by)
    job = replace(job, policy=policy, total=policy.task_count, next_task=policy.first_index)
    _enqueue(state, state.admit(job, policy.indexes), find, now)
    return True


def on_abort_added(state: State, now: float) -> None:
    """Fails every unfinished job that came in by `on_add`."""
    failure = Failure(FailureKind.ABORTED, "failed on request, by FailAllInProgressJobs")
    for live in list(state.live.values()):
        if live.job.queue_by is not None:
            stop_job(state, live, failure, now)


def on_listed(state: State, job_id: int, spec: JobSpec, lists: Lists, note: str, now: float) -> None:
    """Gives a job one task for each input that was found. With no input, `spec` still awaits some, and it succeeds."""
    live = state.index.expandable.get(job_id)
    if live is None:  # It was cancelled or held while its inputs were being listed.
        return
    policy = interned(replace(live.job.policy, task_count=spec.policy.task_count, awaits_inputs=False))
    total = 0 if spec.policy.awaits_inputs else policy.task_count
    live.indexes = policy.indexes
    state.put_job(replace(live.job, policy=policy, total=total))
    state.decision.specs[job_id] = spec
    state.decision.lists.update(lists)
    state.emit_job_event(JobEventType.UPDATED, live.job, now, note)
    end_job_if_done(state, live, now, now)


def on_not_listed(state: State, job_id: int, problem: str, now: float) -> None:
    if live := state.index.expandable.get(job_id):
        stop_job(state, live, Failure(FailureKind.INPUTS, problem), now)


def add_replicated(state: State, kind: JobKind, owner: str, submission: Submission, now: float) -> int:
    """Makes the job whose tasks are the replicas of a pool or a service. It has none until its controller scales it."""
    policy = _effective_policy(state, submission.user, submission.spec, is_replica=True)
    policy = replace(policy, task_count=limits.HIGHEST_INDEX, max_parallel=None)
    job = Job(
        id=state.new_job_id(kind),
        user=submission.user,
        state=JobState.QUEUED,
        policy=policy,
        created_at=now,
        total=policy.task_count,
        next_task=0,
        os_user=submission.os_user,
        kind=kind,
        owner=owner,
        replicas=0,
    )
    state.admit(job, policy.indexes)
    state.put_job(job)
    state.decision.submissions[job.id] = submission
    return job.id
