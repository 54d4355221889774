"""The scheduling cycle, which runs once before each commit: timers, drains, the controllers, and then the scheduler."""

from typing import Any

from batchctl import units
from batchctl.core.controllers import dependencies, follow_ups, pools, schedules, services
from batchctl.core.controllers.controller import Controller
from batchctl.core.inputs import nodes
from batchctl.core.inputs.job_end import stop_job
from batchctl.core.model.decision import Decision
from batchctl.core.model.events import JobEventType
from batchctl.core.model.records import Failure, FailureKind, Job, JobKind
from batchctl.core.model.transitions import JobState
from batchctl.core.scheduler import job_prefetch, task_prefetch
from batchctl.core.scheduler.dispatch import dispatch
from batchctl.core.state.live import LiveJob, earliest
from batchctl.core.state.state import State

CONTROLLERS: tuple[Controller[Any, Any], ...] = (
    schedules.CONTROLLER,
    dependencies.CONTROLLER,
    pools.CONTROLLER,
    services.CONTROLLER,
    follow_ups.CONTROLLER,
)


def decide(state: State, now: float, *, may_start: bool = True) -> Decision:
    """Acts on the inputs since the last call, and returns all that is to be committed and carried out."""
    _fire_timers(state, now)
    nodes.enforce_drains(state, now)
    _run_controllers(state, now, may_start)
    state.reservations = state.reservations.renewed(now)
    if may_start:
        _start_tasks(state, now)
    else:
        job_prefetch.close_all(state)
    return state.take_decision()


def _start_tasks(state: State, now: float) -> None:
    new_slots = dispatch(state, now)
    task_prefetch.refill_or_recall(state, now)
    job_prefetch.refill_or_recall(state, new_slots, now)
    # The engine knows nothing of reservations or drains, so it must not choose other nodes while there are any.
    if state.reservations.made or state.drains:
        state.decision.pinned.update(state.decision.starts)


def _run_controllers(state: State, now: float, may_start: bool) -> None:
    """Repeats until nothing is left to react to, because a job that one controller ends can matter to another."""
    while True:
        for controller in CONTROLLERS:
            controller.run(state, now, may_start)
        if may_start and _fail_unschedulable(state, now):
            continue
        if not any(controller.has_changes(state) for controller in CONTROLLERS):
            return


def next_deadline(state: State, now: float) -> float | None:
    """When `decide` must run even without an input. Deadlines are in the records, so they survive a restart."""
    deadlines = [
        state.index.next_timer,
        nodes.next_deadline(state, now),
        state.reservations.next_timeout,
        job_prefetch.next_deadline(state),
    ]
    deadlines += [controller.next_deadline(state) for controller in CONTROLLERS]
    return earliest(deadlines)


def fail_to_start(state: State, live: LiveJob, failure: Failure, now: float) -> None:
    """Fails a job that cannot be given a slot. For an internal job, its controller decides what follows."""
    if live.job.is_internal and (changes := state.changes_for(live.job)):
        changes.start_failure = failure
    else:
        stop_job(state, live, failure, now)


def _fire_timers(state: State, now: float) -> None:
    """Requeues the jobs whose start time or retry delay has passed, and stops those that have timed out."""
    while (job_id := state.index.first_due(now)) is not None:
        live = state.live[job_id]
        live.timers_fired_to = max(live.timers_fired_to, now)
        state.mark_changed(live)
        if live.deadline is not None and live.deadline <= now:
            stop_job(state, live, _timeout_of(live.job), now, JobEventType.TIMED_OUT)


def _timeout_of(job: Job) -> Failure:
    if job.state is JobState.CREATED:
        return Failure(FailureKind.NEVER_QUEUED, "added, but QueueJob never followed")
    return Failure(FailureKind.JOB_TIMEOUT, f"passed its job timeout of {units.duration(job.policy.job_timeout or 0)}")


def _fail_unschedulable(state: State, now: float) -> bool:
    """Fails the idle jobs that no longer fit the nodes, as after a restart with fewer. Returns whether any did."""
    has_failed = False
    while unschedulable := state.index.unschedulable:
        _, live = unschedulable.popitem()
        if refusal := state.ledger.exceeds_nodes(live.job.policy):
            message = refusal.problem
            if live.job.replicas is not None:
                noun = "worker" if live.job.kind is JobKind.POOL else "replica"
                message = f"each {noun} {refusal.need}"
            fail_to_start(state, live, Failure(FailureKind.UNSCHEDULABLE, message), now)
            has_failed = True
    return has_failed
