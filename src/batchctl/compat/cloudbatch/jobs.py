"""Reads jobs and tasks as Cloud Batch's service sees them. The methods that are not async are thread-safe."""

from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.access import visibility
from batchctl.app.app import App
from batchctl.app.jobs.tasks import Task
from batchctl.compat.cloudbatch.names import OWN_NAME, Parent
from batchctl.compat.cloudbatch.store import JobTable, NamedJob, Order
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, FailureKind, Job
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.errors import NotFound, quoted
from batchctl.spec.spec import JobSpec

_SCAN_SIZE = 500
_EARLIER_ATTEMPTS = 10  # as many as Cloud Batch allows retries


class CloudTaskState(Enum):
    """There is no CANCELLED: such a task has FAILED if it ever ran, and is UNEXECUTED if not."""

    PENDING = auto()
    ASSIGNED = auto()
    RUNNING = auto()
    FAILED = auto()
    SUCCEEDED = auto()
    UNEXECUTED = auto()


class CloudTask(Struct, frozen=True):
    index: int
    state: CloudTaskState
    attempts: list[Attempt]  # the last few, oldest first


class Details(Struct, frozen=True):
    """What a reply says of a job beyond its record."""

    given: bytes | JobSpec  # Google's message, if the job came as one
    counts: dict[CloudTaskState, int]
    failed_attempt: Attempt | None  # the one that made the job fail


class CloudJobs:
    def __init__(self, app: App) -> None:
        self._table = JobTable(app.store)
        self._reader = app.store.reader
        self._tasks = app.tasks

    def find(self, name: str) -> NamedJob | None:
        """A job is also found by the name that is made of its id."""
        own = OWN_NAME.fullmatch(name)
        return self._table.with_id(int(own[1])) if own else self._table.with_name(name)

    def named(self, name: str, field: str = "name") -> NamedJob:
        if found := self.find(name):
            return found
        raise no_such_job(name, field)

    def matching(
        self,
        parent: Parent,
        order: Order,
        after: str | int | None,
        is_wanted: Callable[[NamedJob], bool],
        by: Principal,
    ) -> Iterator[NamedJob]:
        while found := self._table.in_parent(parent, order, after, _SCAN_SIZE):
            yield from filter(is_wanted, (seen_by(by, named) for named in found))
            after = found[-1].name if order.by_name else found[-1].job.id

    def details(self, job: Job, by: Principal) -> Details | None:
        """None if the job has just been deleted."""
        if not by.may_read(job):
            return Details(JobSpec(), self._counts(job), None)
        given: bytes | JobSpec | None = self._table.message(job.id)
        if given is None:
            if (submission := self._reader.submission(job.id)) is None:
                return None
            given = submission.spec
        return Details(given, self._counts(job), self._failed_attempt(job))

    async def task(self, named: NamedJob, index: int) -> CloudTask:
        try:
            [task] = await self._tasks.find(named.job.id, index, 0, list(TaskState), 1)
        except NotFound:
            raise NotFound(
                f"the job {_quoted_id(named.name)} has no task {index}. ListTasks lists them.", field="name"
            ) from None
        return await self._with_attempts(task)

    async def tasks(self, job_id: int, start: int, states: Collection[CloudTaskState], limit: int) -> list[CloudTask]:
        ours = {TaskState[state.name] for state in states if state is not CloudTaskState.UNEXECUTED}
        if CloudTaskState.FAILED in states or CloudTaskState.UNEXECUTED in states:
            ours.add(TaskState.CANCELLED)
        found: list[CloudTask] = []
        while len(found) < limit and (batch := list(await self._tasks.find(job_id, None, start, ours, limit))):
            wanted = [task for task in batch if _state_of(task) in states]
            found += [await self._with_attempts(task) for task in wanted[: limit - len(found)]]
            # Tasks start in order, so all after one with no attempt are like it. There may be millions of them.
            if len(batch) < limit or (batch[-1].attempt is None and not wanted):
                break
            start = batch[-1].index + 1
        return found

    async def _with_attempts(self, task: Task) -> CloudTask:
        attempts = [task.attempt] if task.attempt else []
        if task.attempt and (earlier := min(task.attempt.id.number, _EARLIER_ATTEMPTS)):
            after = (task.index, task.attempt.id.number - earlier - 1)
            attempts[:0] = await self._tasks.attempts(task.job_id, task.index, after, earlier)
        return CloudTask(task.index, _state_of(task), attempts)

    def _failed_attempt(self, job: Job) -> Attempt | None:
        """The attempt of the lowest task that failed by itself, and not because its gang did."""
        if job.state is not JobState.FAILED or not job.failed:
            return None
        failed = self._reader.latest_attempts(job.id, 0, [TaskState.FAILED], job.failed if job.policy.is_gang else 1)
        return min(failed, key=lambda one: bool(one.failure and one.failure.kind is FailureKind.GANG), default=None)

    def _counts(self, job: Job) -> dict[CloudTaskState, int]:
        waiting = job.unfinished - job.running
        assigned, interrupted = self._table.assigned_and_interrupted(job.id) if waiting or job.cancelled else (0, 0)
        # The table may be a commit ahead of `job`, and the counts must still add up to the job's total.
        assigned, interrupted = min(assigned, waiting), min(interrupted, job.cancelled)
        return {
            CloudTaskState.PENDING: waiting - assigned,
            CloudTaskState.ASSIGNED: assigned,
            CloudTaskState.RUNNING: job.running,
            CloudTaskState.FAILED: job.failed + interrupted,
            CloudTaskState.SUCCEEDED: job.succeeded,
            CloudTaskState.UNEXECUTED: job.cancelled - interrupted,
        }


def seen_by(by: Principal, named: NamedJob) -> NamedJob:
    return named if by.may_read(named.job) else replace(named, job=visibility.job_for(by, named.job), labels={})


def no_such_job(name: str, field: str = "name") -> NotFound:
    parent = name.rpartition("/jobs/")[0]
    return NotFound(
        f"there is no job {_quoted_id(name)} in {parent}. ListJobs lists those that are there.", field=field
    )


def _quoted_id(name: str) -> str:
    return quoted(name.rpartition("/")[2])


def _state_of(task: Task) -> CloudTaskState:
    if task.state is not TaskState.CANCELLED:
        return CloudTaskState[task.state.name]
    has_run = task.attempt and (task.attempt.started_at is not None or task.attempt.id.number)
    return CloudTaskState.FAILED if has_run else CloudTaskState.UNEXECUTED
