"""What users do to a job that exists: cancel, hold, release, update, signal, requeue and delete it."""

from collections.abc import Iterable

from msgspec.structs import replace

from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done, stop_job
from batchctl.core.model.decision import Signal
from batchctl.core.model.events import JobEventType
from batchctl.core.model.principal import Principal, Role
from batchctl.core.model.records import Attempt, AttemptId, Job, StopReason
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.scheduler import job_prefetch, task_prefetch
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State
from batchctl.errors import Forbidden, WrongState, quoted
from batchctl.spec.spec import Policy, SignalTarget


def on_cancel(state: State, job_ids: Iterable[int], by: Principal, now: float) -> list[int]:
    """Returns the jobs that this cancels. One that has ended or is already stopping stays as it is."""
    to_cancel = []
    for job_id in dict.fromkeys(job_ids):
        live = state.live.get(job_id)
        if live and not live.job.is_internal:
            by.check_may_change(live.job)
            if not live.job.is_stopping:
                to_cancel.append(live)
    for live in to_cancel:
        stop_job(state, live, None, now)
    return [live.job.id for live in to_cancel]


def on_hold(state: State, job: Job, by: Principal, now: float) -> None:
    """Lets running tasks go on, and takes back those that have been sent to a node and have not started."""
    by.check_may_change(job)
    live = _changeable(state, job, "held")
    held_by = job.policy.held_by if by.owns(job) else by.user
    change_policy(state, live, replace(job.policy, held=True, held_by=held_by), JobEventType.HELD, "held", now)
    if job.policy.is_gang:
        return  # Once a gang has its slots, all of its tasks start.
    for slot in live.slots.values():
        slot.is_sealed = True
        state.decision.recall([attempt.id for attempt in slot.attempts(live) if attempt.state is TaskState.ASSIGNED])


def has_unanswered_recalls(state: State, job_id: int) -> bool:
    """Whether a held job has a recalled task that its node has neither returned nor reported as started."""
    live = state.live.get(job_id)
    if live is None or not live.job.policy.held or live.job.policy.is_gang:
        return False
    attempts = live.on_nodes.values()
    return any(attempt.state is TaskState.ASSIGNED and not attempt.pull_started_at for attempt in attempts)


def on_release(state: State, job: Job, by: Principal, now: float) -> None:
    """Does nothing to a job that is not held, so a repeated call succeeds even if the job has ended since."""
    by.check_may_change(job)
    if not job.policy.held:
        return
    live = _changeable(state, job, "released")
    if job.policy.held_by and by.role is not Role.ADMIN:
        raise Forbidden(f"job {job.id} is held by {quoted(job.policy.held_by)}. Only an administrator may release it.")
    change_policy(state, live, replace(job.policy, held=False, held_by=""), JobEventType.RELEASED, "released", now)


def on_update(
    state: State, job: Job, priority: int | None, max_parallel: int | None, by: Principal, now: float
) -> None:
    """Changes the values that are not None. A `max_parallel` of 0 lifts the limit."""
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
        if len(live.slots) > policy.max_slots:
            task_prefetch.recall(state, live)


def on_signal(
    state: State, job: Job, task_index: int | None, number: int, by: Principal, target: SignalTarget = SignalTarget.ALL
) -> int:
    """Signals the job's running tasks, and returns how many there were."""
    by.check_may_change(job)
    attempts = state.live[job.id].maybe_running(task_index) if job.id in state.live else []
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
    running = live.maybe_running(None if job.policy.is_gang else index)
    attempts = [attempt for attempt in running if attempt.stopped_at is None]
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
        stop_job(state, live, None, now)
    elif attempt := live.on_nodes.get(index):
        attempt = replace(attempt, stopped_at=attempt.stopped_at or now, stop_reason=None)
        state.stop_attempt(attempt, StopReason.CANCELLED, by.user)
    elif index in live.pending or live.is_untried(index):
        cancel_attempt(state, live.pending.get(index) or Attempt(AttemptId(job.id, index, 0)), now)
        end_job_if_done(state, live, now, now)


def on_delete(state: State, job: Job, by: Principal, now: float) -> None:
    """Deletes a job that has ended, or cancels and deletes one that has not started."""
    by.check_may_change(job)
    if live := state.live.get(job.id):
        _check_may_be_deleted(state, live)
        stop_job(state, live, None, now)
        job = live.job
    state.decision.deleted.add(job.id)
    state.emit_job_event(JobEventType.DELETED, job, now, "deleted")


def _check_may_be_deleted(state: State, live: LiveJob) -> None:
    job_id = live.job.id
    if live.prefetched:  # Its node has not answered the recall.
        raise WrongState(f"job {job_id} is about to start. Cancel it first, or wait for it.", field="job_id")
    if live.on_nodes or live.job.started_at is not None:
        raise WrongState(f"job {job_id} has started and not ended. Cancel it first, or wait for it.", field="job_id")
    # How this job ends decides whether its dependents run or fail.
    for dependent_id in state.dependents.by_job.get(job_id, ()):
        dependent = state.live.get(dependent_id)
        if dependent and (job_id in dependent.awaited or job_id in dependent.same_index_jobs):
            problem = f"job {dependent_id} waits for job {job_id}."
            raise WrongState(f"{problem} Delete that first, or cancel job {job_id}.", field="job_id")


def _changeable(state: State, job: Job, verb: str) -> LiveJob:
    if job.id not in state.live or job.is_stopping:
        raise too_late(job, verb)
    return state.live[job.id]


def too_late(job: Job, verb: str) -> WrongState:
    """The refusal to change a job that has ended or is being stopped."""
    fate = f"has ended as {job.state.name}" if job.state.is_final else "is being stopped"
    return WrongState(f"job {job.id} {fate}, so it cannot be {verb}.", field="job_id")


def change_policy(state: State, live: LiveJob, policy: Policy, event: JobEventType, message: str, now: float) -> None:
    """Stores the job's new policy with an event, unless it is the same as the old one."""
    if policy != live.job.policy:
        if policy.preemptible and policy.priority < live.job.policy.priority:
            state.queue.wake_all()  # A parked job may now be able to evict it.
        state.put_job(replace(live.job, policy=policy))
        state.emit_job_event(event, live.job, now, message)
        job_prefetch.recall(state, live)
