"""What follows the inputs of each commit: timers, drains, the controllers, and then the scheduler."""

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
from batchctl.core.scheduler import job_prefetch
from batchctl.core.scheduler.dispatch import dispatch
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import State

_REPLICA_NOUNS = {JobKind.POOL: "worker", JobKind.SERVICE: "replica"}
CONTROLLERS: tuple[Controller[Any, Any], ...] = (
    schedules.CONTROLLER,
    dependencies.CONTROLLER,
    pools.CONTROLLER,
    services.CONTROLLER,
    follow_ups.CONTROLLER,
)


def decide(state: State, now: float, *, may_start: bool = True) -> Decision:
    _fire_timers(state, now)
    nodes.enforce_drains(state, now)
    while True:
        for controller in CONTROLLERS:
            controller.run(state, now, may_start)
        # A controller or `_fail_unschedulable` can end jobs. Repeat, so that the controllers see those in this commit.
        if not (may_start and _fail_unschedulable(state, now)) and not (
            state.dependents.changes or state.ended_with_follow_ups or state.has_changed_services
        ):
            break
    state.reservations = state.reservations.renewed(now)
    if may_start:
        dispatch(state, now)
    else:
        job_prefetch.close_all(state)
    return state.take_decision()


def next_deadline(state: State, now: float) -> float | None:
    """When `decide` must run even without an input. Deadlines are in the records, so they survive a restart."""
    first = state.index.timers.first()
    deadlines = [first and first[0][0], nodes.next_deadline(state, now), state.reservations.next_timeout]
    deadlines.append(job_prefetch.next_deadline(state))
    deadlines += [controller.next_deadline(state) for controller in CONTROLLERS]
    return min(filter(None, deadlines), default=None)


def fail_to_start(state: State, live: LiveJob, failure: Failure, now: float) -> None:
    """Fails a job that cannot be given a slot. For an internal job, its controller decides what follows."""
    if live.job.is_internal and (changes := state.changes_for(live.job)):
        changes.start_failure = failure
    else:
        stop_job(state, live, failure, now)


def _fire_timers(state: State, now: float) -> None:
    while (first := state.index.timers.first()) and first[0][0] <= now:
        live = state.live[first[1]]
        live.clock = max(live.clock, now)
        state.touch(live)
        if live.deadline is not None and live.deadline <= now:
            stop_job(state, live, _timeout_of(live.job), now, JobEventType.TIMED_OUT)


def _timeout_of(job: Job) -> Failure:
    if job.state is JobState.CREATED:
        return Failure(FailureKind.NEVER_QUEUED, "added, but QueueJob never followed")
    return Failure(FailureKind.JOB_TIMEOUT, f"passed its job timeout of {units.duration(job.policy.job_timeout or 0)}")


def _fail_unschedulable(state: State, now: float) -> bool:
    """Fails idle jobs that no longer fit the nodes, as after a restart with fewer. Returns whether there were any."""
    has_failed = False
    while unschedulable := state.index.unschedulable:
        _, live = unschedulable.popitem()
        if problem := state.ledger.exceeds_nodes(live.job.policy):
            message = (
                problem.problem if live.job.replicas is None else f"each {_REPLICA_NOUNS[live.job.kind]} {problem.need}"
            )
            fail_to_start(state, live, Failure(FailureKind.UNSCHEDULABLE, message), now)
            has_failed = True
    return has_failed
