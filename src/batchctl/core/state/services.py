"""What memory holds of each service: its ready addresses, and the jobs and tasks that use it.

`controllers.services` decides which replicas run.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, field

from batchctl.core.model.declared import Service
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.core.model.transitions import JobState
from batchctl.errors import NotFound, quoted
from batchctl.spec.spec import Policy


def qualified(name: str, pipeline_id: int | None) -> str:
    """The services of a pipeline have its id in their names, so that two runs of one file do not share them."""
    return name if pipeline_id is None else f"{name}@{pipeline_id}"


class LiveService(Struct, eq=False):
    record: Service
    addresses: Sequence[str] = ()  # of the ready replicas, which new tasks may get
    retiring: Sequence[AttemptId] = ()  # the replicas that are stopped as soon as no task uses them
    jobs: dict[int, None] = {}  # the unfinished jobs that need it
    active: dict[int, None] = {}  # those of them that run tasks, or would if it were ready
    members: dict[int, None] = {}  # the unfinished jobs of its pipeline
    has_failed_member: bool = False  # One of those has failed since the controller last ran.
    tasks: dict[AttemptId, str] = {}  # the attempts on nodes that have one of its addresses
    load: Counter[str] = field(default_factory=Counter)  # how many of those attempts each address has
    turn: int = 0  # the position in `addresses` that wins a tie

    @property
    def may_sleep(self) -> bool:
        return self.record.idle_timeout is not None or self.record.pipeline_id is not None

    @property
    def stays_up(self) -> bool:
        """It is up, and no idle timeout is about to change that."""
        return self.record.is_up and (bool(self.active) or self.record.idle_timeout is None)

    def next_address(self) -> str:
        """The address with the fewest tasks. Equal ones take turns, or a lone task would always get the first."""
        self.turn = (self.turn + 1) % len(self.addresses)
        return min([*self.addresses[self.turn :], *self.addresses[: self.turn]], key=self.load.__getitem__)

    def note_attempt(self, attempt_id: AttemptId, address: str | None) -> None:
        """Records which address the attempt uses, or with None that it no longer uses any."""
        if old := self.tasks.pop(attempt_id, None):
            self.load[old] -= 1
            if not self.load[old]:
                del self.load[old]
        if address:
            self.tasks[attempt_id] = address
            self.load[address] += 1


class LiveServices:
    """All services. `State` reports to it each change to a job that needs one, or that is in a pipeline."""

    def __init__(self) -> None:
        self.changed: dict[str, None] = {}  # the services whose records or jobs have changed since the controller ran
        self._by_name: dict[str, LiveService] = {}
        self._by_pipeline: dict[int, list[LiveService]] = {}

    def __iter__(self) -> Iterator[LiveService]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, name: str) -> LiveService | None:
        return self._by_name.get(name)

    def named(self, name: str) -> LiveService:
        """Looks up a name from a user. Without a pipeline's id, it may mean the newest pipeline's service."""
        if service := self.get(name):
            return service
        matches = [service for service in self if service.record.name == qualified(name, service.record.pipeline_id)]
        if not matches:
            raise unknown_service(name)
        return max(matches, key=lambda service: service.record.created_at)

    def find_for_job(self, name: str, policy: Policy) -> LiveService | None:
        """Looks up a name in a job's `needs`: first in the job's pipeline, and then outside any."""
        if policy.membership and (own := self.get(qualified(name, policy.membership.pipeline_id))):
            return own
        return self.get(name)

    def needed_by(self, policy: Policy) -> tuple[LiveService, ...]:
        """It leaves out a service that is gone, which only a job that is being stopped can need."""
        return tuple(service for name in policy.needs if (service := self.find_for_job(name, policy)))

    def put(self, record: Service) -> None:
        self.changed[record.name] = None
        if service := self.get(record.name):
            service.record = record
            return
        service = self._by_name[record.name] = LiveService(record)
        if record.pipeline_id:
            self._by_pipeline.setdefault(record.pipeline_id, []).append(service)

    def remove(self, name: str) -> None:
        service = self._by_name.pop(name)
        for other in self:
            if other.active:  # It may have waited for the capacity of the one that goes.
                self.changed[other.record.name] = None
        if pipeline_id := service.record.pipeline_id:
            self._by_pipeline[pipeline_id].remove(service)
            if not self._by_pipeline[pipeline_id]:
                del self._by_pipeline[pipeline_id]

    def note_job(self, job: Job, needed: Iterable[LiveService], *, is_active: bool) -> None:
        """Updates the services that the job needs, and those of its pipeline."""
        is_live = not job.state.is_final
        for service in needed:
            _mark(service.jobs, job.id, is_live)
            _mark(service.active, job.id, is_live and is_active)
            self.changed[service.record.name] = None
        if job.policy.membership is None:
            return
        for service in self._by_pipeline.get(job.policy.membership.pipeline_id, ()):
            if is_live and job.id in service.members:
                continue
            _mark(service.members, job.id, is_live)
            if not is_live and job.state is not JobState.SUCCEEDED and not job.is_unneeded:
                service.has_failed_member = True
            self.changed[service.record.name] = None


def note_attempt(needed: Iterable[LiveService], attempt: Attempt) -> None:
    """Counts an attempt that is on a node against the addresses that it got, and releases them once it has left."""
    endpoints = attempt.endpoints if attempt.state.is_on_node else None
    addresses = iter(endpoints.split() if endpoints else ())
    for service in needed:
        service.note_attempt(attempt.id, next(addresses, None))


def unknown_service(name: str, field: str = "name") -> NotFound:
    return NotFound(f"there is no service {quoted(name)}. `batchctl service ls` lists them.", field=field)


def _mark(job_ids: dict[int, None], job_id: int, is_in: bool) -> None:
    if is_in:
        job_ids[job_id] = None
    else:
        job_ids.pop(job_id, None)
