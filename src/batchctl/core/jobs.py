"""What users do to jobs: submit, hold, update, cancel and delete them."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from batchctl.core import needs, prefetch, shared_slots
from batchctl.core.decision import Recall, Signal, Stop
from batchctl.core.endings import cancel_attempt, end_if_done, stop
from batchctl.core.events import JobEventType
from batchctl.core.gpus import with_shape_settled
from batchctl.core.live import LiveJob
from batchctl.core.principal import Principal, Role
from batchctl.core.records import Attempt, AttemptId, Failure, FailureKind, Job, JobKind, StopReason
from batchctl.core.state import State
from batchctl.core.transitions import JobState, TaskState
from batchctl.errors import Forbidden, Invalid, NotFound, WrongState, quoted, unknown_job, unknown_task, with_field
from batchctl.spec import limits
from batchctl.spec.spec import Condition, Dependency, JobSpec, Policy, SignalTarget, Submission

# Finds any job as it was last decided, also one that has ended.
FindJob = Callable[[int], Job | None]


def check(
    state: State, submission: Submission, find: FindJob, ahead: int = 0, new_services: Sequence[needs.Footprint] = ()
) -> None:
    """Raises every refusal that `on_submit` can, and changes nothing. `ahead` jobs will be submitted before it."""
    if submission.retry_of and not find(submission.retry_of):
        raise unknown_job(submission.retry_of)  # The job that it retries has just been deleted, with its lists.
    _check_pool_is_theirs(state, submission.spec.policy, submission.os_user)
    _check_dependencies(submission.spec.policy, state.last_job_id + 1, submission.os_user, find)
    needs.check(state, submission, submission.spec.policy, new_services)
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
    needs.check(state, live.job, spec.policy)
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


def on_cancel(state: State, job_ids: Iterable[int], by: Principal, now: float) -> list[int]:
    """Returns the jobs that this cancels. One that has ended or is already stopping stays as it is."""
    found = [live for live in map(state.live.get, dict.fromkeys(job_ids)) if live and not live.job.is_internal]
    for live in found:
        by.check_may_change(live.job)
    found = [live for live in found if not live.job.is_stopping]
    for live in found:
        stop(state, live, None, now)
    return [live.job.id for live in found]


def on_hold(state: State, job: Job, by: Principal, now: float) -> None:
    by.check_may_change(job)
    live = _changeable(state, job, "held")
    held_by = job.policy.held_by if by.owns(job) else by.user
    change_policy(state, live, replace(job.policy, held=True, held_by=held_by), JobEventType.HELD, "held", now)
    for slot in () if job.policy.is_gang else live.slots.values():  # Once a gang has its slots, all of its tasks start.
        slot.is_sealed = True
        attempts = reversed(slot.attempts(live))
        state.decision.orders += [Recall(attempt.id) for attempt in attempts if attempt.state is TaskState.ASSIGNED]


def has_unanswered_recalls(state: State, job_id: int) -> bool:
    """Whether a job that is held has a task of which its node has not said yet if it began in time."""
    live = state.live.get(job_id)
    if live is None or not live.job.policy.held or live.job.policy.is_gang:
        return False
    return any(one.state is TaskState.ASSIGNED and not one.pull_started_at for one in live.on_nodes.values())


def on_release(state: State, job: Job, by: Principal, now: float) -> None:
    """Does nothing to a job that is not held. One that was released may have ended before a repeat of the call."""
    by.check_may_change(job)
    if job.policy.held:
        live = _changeable(state, job, "released")
        if job.policy.held_by and by.role is not Role.ADMIN:
            raise Forbidden(
                f"job {job.id} is held by {quoted(job.policy.held_by)}. Only an administrator may release it."
            )
        change_policy(state, live, replace(job.policy, held=False, held_by=""), JobEventType.RELEASED, "released", now)


def on_update(
    state: State, job: Job, priority: int | None, max_parallel: int | None, by: Principal, now: float
) -> None:
    """A `max_parallel` of 0 lifts the limit."""
    by.check_may_change(job)
    live = _changeable(state, job, "updated")
    if job.state is JobState.CREATED:
        raise WrongState(
            f"job {job.id} is not queued yet, and QueueJob would undo an update. Queue it first.", field="job_id"
        )
    if max_parallel is not None and max_parallel > 1 and job.policy.in_order:
        raise WrongState(f"job {job.id} runs its tasks in order, and so one at a time.", field="max_parallel")
    if max_parallel and job.policy.is_gang:
        raise WrongState(f"job {job.id} is a gang, and so runs all its tasks at once.", field="max_parallel")
    if priority is not None:
        if by.role is not Role.ADMIN and priority > job.policy.priority:
            state.limits.check_priority(job.user, priority)
        policy = replace(live.job.policy, priority=priority)
        change_policy(state, live, policy, JobEventType.UPDATED, f"priority is now {priority}", now)
    if max_parallel is not None:
        policy = replace(live.job.policy, max_parallel=max_parallel or None)
        message = f"max_parallel is now {max_parallel or 'unlimited'}"
        change_policy(state, live, policy, JobEventType.UPDATED, message, now)
        if len(live.slots) > policy.most_slots:
            prefetch.recall(state, live)


def on_signal(
    state: State, job: Job, task_index: int | None, number: int, by: Principal, target: SignalTarget = SignalTarget.ALL
) -> int:
    """Signals the job's running tasks, and returns how many there were."""
    by.check_may_change(job)
    attempts = state.live[job.id].begun(task_index) if job.id in state.live else []
    if not attempts:
        which = "" if task_index is None else f" with the index {task_index}"
        raise WrongState(f"job {job.id} has no running task{which}, so there is nothing to signal.", field="job_id")
    state.decision.orders += [Signal(attempt.id, number, target) for attempt in attempts]
    return len(attempts)


def on_requeue(state: State, job: Job, index: int | None, by: Principal) -> int:
    """Stops the job's running tasks, or one, so that they run again. Returns how many there were."""
    by.check_may_change(job)
    if job.state.is_final or (index is not None and state.live[job.id].has_ended(index)):
        which = f"job {job.id}" if job.state.is_final else f"task {index} of job {job.id}"
        remedy = f"`batchctl retry {job.id}` runs what did not succeed as a new job, once the job has ended."
        raise WrongState(f"{which} has ended, so it cannot be requeued. {remedy}", field="job_id")
    live = _changeable(state, job, "requeued")
    if job.policy.is_interactive:
        raise WrongState(f"job {job.id} reads a client's stdin, which is not kept. Run it anew.", field="job_id")
    attempts = [one for one in live.begun(None if job.policy.is_gang else index) if one.stopped_at is None]
    for attempt in attempts:
        state.stop_attempt(replace(attempt, stop_reason=None), StopReason.REQUEUED, by.user)
    return len(attempts)


def on_cancel_task(state: State, job: Job, index: int, by: Principal, now: float) -> None:
    """A task that has ended, or is already being stopped, stays as it is."""
    by.check_may_change(job)
    live = state.live.get(job.id)
    if live is None or job.is_stopping:
        return
    if (job.total == 1 and not job.policy.is_open) or job.policy.is_gang:
        stop(state, live, None, now)
    elif attempt := live.on_nodes.get(index):
        attempt = replace(attempt, stopped_at=attempt.stopped_at or now, stop_reason=StopReason.CANCELLED)
        state.put_attempt(replace(attempt, stopped_by=by.user))
        state.decision.orders.append(Stop(attempt.id))
    elif index in live.pending or live.is_fresh(index):
        cancel_attempt(state, live.pending.get(index) or Attempt(AttemptId(job.id, index, 0)), now)
        end_if_done(state, live, now, now)


def on_delete(state: State, job: Job, by: Principal, now: float) -> None:
    by.check_may_change(job)
    if live := state.live.get(job.id):
        if live.prefetched:  # Its node has not answered the recall.
            raise WrongState(f"job {job.id} is about to start. Cancel it first, or wait for it.", field="job_id")
        if live.on_nodes or job.started_at is not None:
            raise WrongState(
                f"job {job.id} has started and not ended. Cancel it first, or wait for it.", field="job_id"
            )
        # How this job ends decides whether its dependents run or fail.
        others = filter(None, map(state.live.get, state.dependents.by_job.get(job.id, ())))
        if waiting := next((one.job.id for one in others if job.id in one.awaited or job.id in one.counterparts), None):
            raise WrongState(
                f"job {waiting} waits for job {job.id}. Delete that first, or cancel job {job.id}.", field="job_id"
            )
        stop(state, live, None, now)
        job = live.job
    state.decision.deleted.add(job.id)
    state.emit_job_event(JobEventType.DELETED, job, now, "deleted")


def on_set_total(state: State, name: str, total: int | None) -> None:
    """Sets how much there is of a named resource. None deletes it."""
    if total is None:
        if name not in state.ledger.totals:
            raise NotFound(f"there is no resource {quoted(name)}. `batchctl resource ls` lists them.", field="name")
        for live in state.live.values():
            if name in dict(live.job.policy.shape.named):
                raise WrongState(f"{live.job.title} needs {name}. Cancel it first, or wait for it.", field="name")
    state.ledger.set_total(name, total)
    state.queue.rerank_users()
    state.decision.totals[name] = total


def on_abort_added(state: State, now: float) -> None:
    """Fails every unfinished job that came in by `on_add`."""
    failure = Failure(FailureKind.ABORTED, "failed on request, by FailAllInProgressJobs")
    for live in list(state.live.values()):
        if live.job.queue_by is not None and not live.job.is_stopping:
            stop(state, live, failure, now)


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


def _changeable(state: State, job: Job, verb: str) -> LiveJob:
    if job.id not in state.live or job.is_stopping:
        raise too_late(job, verb)
    return state.live[job.id]


def too_late(job: Job, verb: str) -> WrongState:
    fate = f"has ended as {job.state.name}" if job.state.is_final else "is being stopped"
    return WrongState(f"job {job.id} {fate}, so it cannot be {verb}.", field="job_id")


def change_policy(state: State, live: LiveJob, policy: Policy, event: JobEventType, message: str, now: float) -> None:
    if policy != live.job.policy:
        if policy.preemptible and policy.priority < live.job.policy.priority:
            state.queue.wake_all()  # A parked job may now be able to evict it.
        state.put_job(replace(live.job, policy=policy))
        state.emit_job_event(event, live.job, now, message)
        shared_slots.recall(state, live)
