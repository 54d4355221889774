"""What a controller is, and the actions that it can ask for.

A controller keeps jobs in line with an object that a user has declared. To add one, write a module with `observe` and
`reconcile`, and add its `Controller` to `core.commit.CONTROLLERS`. It then runs in each commit, after the inputs and
before the scheduler.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.controllers import service_lifecycle
from batchctl.core.inputs.job_end import cancel_attempt, end_job_if_done, stop_job
from batchctl.core.inputs.submit import submit_checked
from batchctl.core.model.decision import Alert, Recall
from batchctl.core.model.declared import Declared, NewService
from batchctl.core.model.events import Event
from batchctl.core.model.records import Attempt, AttemptId, Failure, StopReason
from batchctl.core.scheduler.dispatch import fill_workers
from batchctl.core.state.state import State
from batchctl.spec.spec import Dependency, Policy, Submission

_Desired = TypeVar("_Desired")
_Observed = TypeVar("_Observed")


class Submit(Struct, frozen=True):
    """Makes a job, which gets the next id. It is never refused, so check it first. It may wait only for live jobs."""

    submission: Submission


class Release(Struct, frozen=True):
    """The job no longer waits for this dependency."""

    job_id: int
    dependency: Dependency
    start_after: float | None = None  # the end of its delay
    is_enough: bool = False  # Nor does it wait for any other.


class WaitForever(Struct, frozen=True):
    """The job stays queued and never starts, because of how this other job has ended."""

    job_id: int
    other_id: int


class ReleaseTask(Struct, frozen=True):
    """The tasks of this index that it waited for have succeeded."""

    job_id: int
    index: int


class SkipTask(Struct, frozen=True):
    """Cancels a task that has not started. Its job goes on, and fails in the end."""

    job_id: int
    index: int
    failure: Failure


class ReleaseCounterparts(Struct, frozen=True):
    """No task of the job waits for one of this other job any longer."""

    job_id: int
    other_id: int


class FailRemainingTasks(Struct, frozen=True):
    """The job fails once the tasks that have been released have ended."""

    job_id: int
    failure: Failure


class Fail(Struct, frozen=True):
    job_id: int
    failure: Failure
    is_unneeded: bool = False


class Cancel(Struct, frozen=True):
    job_id: int


class Route(Struct, frozen=True):
    """New tasks get only these addresses of the service. One that has another and has not begun is recalled."""

    service: str
    addresses: Sequence[str]
    retiring: Sequence[AttemptId]


class AddServices(Struct, frozen=True):
    """Makes the services of the pipeline whose jobs are submitted next. It is never refused, so check it first."""

    services: Sequence[NewService]
    jobs: Sequence[Policy]
    pipeline_id: int


class RemoveService(Struct, frozen=True):
    name: str


class FailJobsOfPool(Struct, frozen=True):
    pool: str
    failure: Failure


class Scale(Struct, frozen=True):
    """Sets how many replicas the job should have. Lowering the number stops none: `Retire` does that."""

    job_id: int
    replicas: int


class Retire(Struct, frozen=True):
    """Stops a replica. One that is running tasks only stops getting new ones, and must be retired again when idle."""

    replica: Attempt


class OfferWorkers(Struct, frozen=True):
    """The scheduler may put the tasks that wait for this pool into these workers."""

    pool: str
    workers: Sequence[Attempt]


class Update(Struct, frozen=True):
    """Stores a declared object's new record, with the events that describe the change."""

    record: Declared
    events: Sequence[Event] = ()
    alerts: Sequence[Alert] = ()


Action = (
    Submit
    | Alert
    | Release
    | WaitForever
    | ReleaseTask
    | SkipTask
    | ReleaseCounterparts
    | FailRemainingTasks
    | Fail
    | Cancel
    | Route
    | AddServices
    | RemoveService
    | FailJobsOfPool
    | Scale
    | Retire
    | OfferWorkers
    | Update
)


@dataclass(frozen=True)
class Controller(Generic[_Desired, _Observed]):
    # Yields the objects that this commit's inputs or a deadline affect. Its arguments are those of `run`.
    observe: Callable[[State, float, bool], Iterable[tuple[_Desired, _Observed]]]
    # Pure: it reads only the desired state, the observed state and the time, and changes nothing.
    reconcile: Callable[[_Desired, _Observed, float], Sequence[Action]]
    # When the controller must next run, even if no input arrives.
    next_deadline: Callable[[State], float | None] = lambda state: None

    def run(self, state: State, now: float, may_start: bool) -> None:
        for desired, observed in self.observe(state, now, may_start):
            for action in self.reconcile(desired, observed, now):
                apply(state, action, now)


def apply(state: State, action: Action, now: float) -> None:
    match action:
        case Submit(submission):
            submit_checked(state, submission, state.live_job, now)
        case Alert():
            state.decision.alerts.append(action)
        case Release():
            _release(state, action)
        case WaitForever(job_id, other_id):
            live = state.live[job_id]
            live.awaited.clear()
            live.counterparts.clear()
            state.put_job(replace(live.job, policy=replace(live.job.policy, unmet_dependency=other_id)))
        case ReleaseTask(job_id, index):
            state.put_attempt(Attempt(AttemptId(job_id, index, 0)))
        case SkipTask(job_id, index, failure):
            live = state.live[job_id]
            state.put_job(replace(live.job, failure=live.job.failure or failure))
            cancel_attempt(state, Attempt(AttemptId(job_id, index, 0), failure=failure), now)
            end_job_if_done(state, live, now, now)
        case ReleaseCounterparts(job_id, other_id):
            del state.live[job_id].counterparts[other_id]
            state.touch(state.live[job_id])
        case FailRemainingTasks(job_id, failure):
            live = state.live[job_id]
            live.counterparts.clear()
            if live.has_fresh_tasks:
                policy = replace(live.job.policy, has_unmet_tasks=True)
                state.put_job(replace(live.job, policy=policy, failure=live.job.failure or failure))
                end_job_if_done(state, live, now, now)
        case Fail(job_id, failure, is_unneeded):
            state.put_job(replace(state.live[job_id].job, is_unneeded=is_unneeded))
            stop_job(state, state.live[job_id], failure, now)
        case Cancel(job_id):
            if not state.live[job_id].job.is_stopping:
                stop_job(state, state.live[job_id], None, now)
        case Route():
            _route(state, action)
        case AddServices(services, jobs, pipeline_id):
            service_lifecycle.add_to_pipeline(state, services, jobs, pipeline_id, now)
        case RemoveService(name):
            service_lifecycle.remove(state, name, now)
        case FailJobsOfPool(pool, failure):
            for live in list(state.live.values()):
                if live.job.policy.pool == pool and not live.job.is_stopping:
                    stop_job(state, live, failure, now)
        case Scale(job_id, replicas):
            state.put_job(replace(state.live[job_id].job, replicas=replicas))
        case Retire(replica):
            if slot := state.slots.by_worker.get(replica.id):
                slot.is_sealed = True
            else:
                state.stop_attempt(replace(replica, stopped_at=now), StopReason.RETIRED)
        case OfferWorkers(pool, workers):
            fill_workers(state, pool, workers, now)
        case Update(record, events, alerts):
            state.decision.alerts += alerts
            state.put_declared(record)
            state.decision.events += events


def _release(state: State, release: Release) -> None:
    live = state.live[release.job_id]
    live.settle(release.dependency)
    state.touch(live)
    if release.is_enough:
        live.awaited.clear()
    if release.is_enough or release.start_after:
        start_after = max(filter(None, (release.start_after, live.job.policy.start_after)), default=None)
        policy = replace(live.job.policy, start_after=start_after, is_after_met=release.is_enough)
        state.put_job(replace(live.job, policy=policy))


def _route(state: State, route: Route) -> None:
    service = state.services.named(route.service)
    if bool(service.addresses) != bool(route.addresses):
        for job_id in filter(state.live.__contains__, service.active):
            state.touch(state.live[job_id])
    dropped = set(service.addresses).difference(route.addresses)
    service.addresses, service.retiring = route.addresses, route.retiring
    for attempt_id, address in service.tasks.items() if dropped else ():
        live = state.live[attempt_id.job_id]
        if address in dropped and not live.job.policy.is_gang and not live.on_nodes[attempt_id.task_index].started_at:
            state.decision.orders.append(Recall(attempt_id))
