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
    addresses: Sequence[str] = ()  # those that new tasks may get
    retiring: Sequence[AttemptId] = ()  # the replicas that are stopped as soon as no task uses them
    jobs: dict[int, None] = {}  # the unfinished jobs that need it
    active: dict[int, None] = {}  # of those, the ones that run tasks or would start some
    members: dict[int, None] = {}  # the unfinished jobs of its pipeline
    has_failed_member: bool = False  # since the controller last looked
    tasks: dict[AttemptId, str] = {}  # the attempts on nodes that have one of its addresses
    load: Counter[str] = field(default_factory=Counter)  # how many of those each address has
    turn: int = 0

    @property
    def may_sleep(self) -> bool:
        return self.record.idle_timeout is not None or self.record.pipeline_id is not None

    @property
    def stays_up(self) -> bool:
        """It is up, and no idle timeout is about to change that."""
        return self.record.is_up and (bool(self.active) or self.record.idle_timeout is None)

    def next_address(self) -> str:
        """The one with the fewest tasks. Equals take turns, or one task at a time would always get the first."""
        self.turn = (self.turn + 1) % len(self.addresses)
        return min([*self.addresses[self.turn :], *self.addresses[: self.turn]], key=self.load.__getitem__)

    def note_attempt(self, attempt_id: AttemptId, address: str | None) -> None:
        """The address is None for an attempt that is on no node."""
        if old := self.tasks.pop(attempt_id, None):
            self.load[old] -= 1
            if not self.load[old]:
                del self.load[old]
        if address:
            self.tasks[attempt_id] = address
            self.load[address] += 1


class LiveServices:
    """`State` tells it of each change to a job or an attempt that concerns a service."""

    def __init__(self, records: Iterable[Service]) -> None:
        self.changed: dict[str, None] = {}  # the services whose records or jobs have changed since the controller ran
        self._by_name: dict[str, LiveService] = {}
        self._by_pipeline: dict[int, list[LiveService]] = {}
        for record in records:
            self.put(record)

    def __iter__(self) -> Iterator[LiveService]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, name: str) -> LiveService | None:
        return self._by_name.get(name)

    def named(self, name: str) -> LiveService:
        """For users, who may leave out the pipeline's id."""
        if service := self.get(name):
            return service
        if alike := [one for one in self if one.record.name == qualified(name, one.record.pipeline_id)]:
            return max(alike, key=lambda one: one.record.created_at)
        raise unknown_service(name)

    def find_need(self, name: str, policy: Policy) -> LiveService | None:
        """A service of the job's pipeline comes before one that belongs to none."""
        own = policy.membership and self.get(qualified(name, policy.membership.pipeline_id))
        return own or self.get(name)

    def needed_by(self, policy: Policy) -> tuple[LiveService, ...]:
        """Only a job that is being stopped can need a service that is gone."""
        return tuple(filter(None, (self.find_need(name, policy) for name in policy.needs)))

    def put(self, record: Service) -> None:
        self.changed[record.name] = None
        if service := self.get(record.name):
            service.record = record
            return
        service = self._by_name[record.name] = LiveService(record)
        if record.pipeline_id:
            self._by_pipeline.setdefault(record.pipeline_id, []).append(service)

    def remove(self, name: str) -> Service:
        service = self._by_name.pop(name)
        self.changed |= {one.record.name: None for one in self if one.active}  # They may have waited for its capacity.
        if pipeline_id := service.record.pipeline_id:
            self._by_pipeline[pipeline_id].remove(service)
            if not self._by_pipeline[pipeline_id]:
                del self._by_pipeline[pipeline_id]
        return service.record

    def note_job(self, job: Job, needs: Iterable[LiveService], *, is_active: bool) -> None:
        is_live = not job.state.is_final
        for service in needs:
            _mark(service.jobs, job.id, is_live)
            _mark(service.active, job.id, is_live and is_active)
            self.changed[service.record.name] = None
        for service in self._by_pipeline.get(job.policy.membership.pipeline_id, ()) if job.policy.membership else ():
            if not is_live or job.id not in service.members:
                _mark(service.members, job.id, is_live)
                service.has_failed_member |= not (is_live or job.state is JobState.SUCCEEDED or job.is_unneeded)
                self.changed[service.record.name] = None


def note_attempt(needs: Iterable[LiveService], attempt: Attempt) -> None:
    addresses = iter((attempt.endpoints or "").split() if attempt.state.is_on_node else ())
    for service in needs:
        service.note_attempt(attempt.id, next(addresses, None))


def unknown_service(name: str, field: str = "name") -> NotFound:
    return NotFound(f"there is no service {quoted(name)}. `batchctl service ls` lists them.", field=field)


def _mark(job_ids: dict[int, None], job_id: int, is_in: bool) -> None:
    if is_in:
        job_ids[job_id] = None
    else:
        job_ids.pop(job_id, None)
