"""What a controller is, and the actions that several controllers use.

A controller keeps jobs in line with an object that a user has declared. To add one, write a module with `observe` and
`reconcile`, and add its `Controller` to `core.cycle.CONTROLLERS`. It then runs before each commit, after the inputs and
before the scheduler. An action that only one controller needs is defined in that controller's module.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.inputs.job_end import stop_job
from batchctl.core.inputs.submit import submit_checked
from batchctl.core.model.decision import Alert
from batchctl.core.model.declared import Declared
from batchctl.core.model.events import Event
from batchctl.core.model.records import Attempt, Failure, StopReason
from batchctl.core.state.state import State
from batchctl.spec.spec import Submission

_Desired = TypeVar("_Desired")
_Observed = TypeVar("_Observed")


class Action(Protocol):
    """A change that `reconcile` asks for."""

    def apply(self, state: State, now: float) -> None: ...


class Controller(Struct, Generic[_Desired, _Observed], frozen=True):
    # Yields the objects that this commit's inputs or a deadline affect. Its arguments are those of `run`.
    observe: Callable[[State, float, bool], Iterable[tuple[_Desired, _Observed]]]
    # Pure: it reads only the desired state, the observed state and the time, and changes nothing.
    reconcile: Callable[[_Desired, _Observed, float], Sequence[Action]]
    # When the controller must next run, even if no input arrives.
    next_deadline: Callable[[State], float | None] = lambda state: None
    # Whether it must run again in this commit, as another controller may have ended a job that it looks after.
    has_changes: Callable[[State], bool] = lambda state: False

    def run(self, state: State, now: float, may_start: bool) -> None:
        for desired, observed in self.observe(state, now, may_start):
            for action in self.reconcile(desired, observed, now):
                action.apply(state, now)


class Submit(Struct, frozen=True):
    """Makes a job, which gets the next id. It is never refused, so check it first. It may wait only for live jobs."""

    submission: Submission

    def apply(self, state: State, now: float) -> None:
        submit_checked(state, self.submission, state.live_job, now)


class Cancel(Struct, frozen=True):
    job_id: int

    def apply(self, state: State, now: float) -> None:
        stop_job(state, state.live[self.job_id], None, now)


class Fail(Struct, frozen=True):
    job_id: int
    failure: Failure
    is_unneeded: bool = False

    def apply(self, state: State, now: float) -> None:
        live = state.live[self.job_id]
        state.put_job(replace(live.job, is_unneeded=self.is_unneeded))
        stop_job(state, live, self.failure, now)


class Scale(Struct, frozen=True):
    """Sets how many replicas the job should have. Lowering the number stops none: `Retire` does that."""

    job_id: int
    replicas: int

    def apply(self, state: State, now: float) -> None:
        state.put_job(replace(state.live[self.job_id].job, replicas=self.replicas))


class Retire(Struct, frozen=True):
    """Stops a replica. A worker that has tasks only stops getting new ones, and must be retired again when idle."""

    replica: Attempt

    def apply(self, state: State, now: float) -> None:
        if slot := state.slots.by_worker.get(self.replica.id):
            slot.is_sealed = True
        else:
            state.stop_attempt(replace(self.replica, stopped_at=now), StopReason.RETIRED)


class Update(Struct, frozen=True):
    """Stores a declared object's new record, with the events and alerts that describe the change."""

    record: Declared
    events: Sequence[Event] = ()
    alerts: Sequence[Alert] = ()

    def apply(self, state: State, now: float) -> None:
        state.put_declared(self.record)
        state.decision.events += self.events
        state.decision.alerts += self.alerts
