"""The queries about jobs, with their filters and results."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, bindparam, func, select, tuple_

from batchctl import patterns
from batchctl.core.model.cluster import Drain
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.declared import Fire, Limit, Pool
from batchctl.core.model.principal import Owner
from batchctl.core.model.records import Attempt, AttemptId, Failure, Job, JobKind, RecentUse, Slot
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.serialization import from_json
from batchctl.spec.spec import Inheritance, JobSpec, Submission
from batchctl.store import calls, lists, rows
from batchctl.store.connections import ReadConnections
from batchctl.store.deleted_jobs import REQUESTER, TITLE, DeletedJobs
from batchctl.store.prepared import Query
from batchctl.store.tables import (
    DECLARED,
    attempts,
    counters,
    drains,
    endings,
    inheritances,
    jobs,
    labels,
    list_chunks,
    pools,
    prefetched_jobs,
    recent_use,
    resources,
    schedule_fires,
    submissions,
    user_limits,
)

_IS_UNFINISHED = jobs.c.state.in_([state.value for state in JobState if not state.is_final])
_IS_LIVE = _IS_UNFINISHED & (jobs.c.kind != JobKind.SCHEDULE.value)
IS_SHOWN = jobs.c.kind == JobKind.BATCH.value
_JOB = Query(select(jobs).where(IS_SHOWN, jobs.c.id == bindparam("id")))
_JOBS = select(jobs).where(IS_SHOWN, jobs.c.id.in_(bindparam("ids", expanding=True)))
_IN_RANGE = jobs.c.id.between(bindparam("first"), bindparam("last"))
# Most jobs succeed, and the index of states has all that is needed of those.
_SUCCEEDED = Query(select(func.json_group_array(jobs.c.id)).where(_IN_RANGE, jobs.c.state == JobState.SUCCEEDED.value))
_UNSUCCESSFUL = Query(
    select(func.json_group_array(jobs.c.id), jobs.c.failure)
    .where(_IN_RANGE, jobs.c.state == bindparam("state"))
    .group_by(jobs.c.failure)
)
_NEWEST_JOB_ID = Query(select(jobs.c.id).where(IS_SHOWN).order_by(jobs.c.id.desc()).limit(1))
_REQUESTED_JOB_ID = Query(
    select(submissions.c.job_id)
    .join(jobs)
    .where(submissions.c.request_id == bindparam("request_id"), bindparam("user") == REQUESTER)
)
_SUBMISSION = Query(
    select(submissions, *jobs.c["user", "claimed_user", "os_user", "retry_of"], inheritances.c.content, pools.c.record)
    .select_from(submissions.join(jobs).outerjoin(inheritances).outerjoin(pools))
    .where(submissions.c.job_id == bindparam("id"))
)
_PID = (
    select(attempts.c.pid)
    .where(attempts.c.job_id == jobs.c.id, jobs.c.total == 1, attempts.c.pid.is_not(None))
    .order_by(attempts.c.task_index.desc(), attempts.c.number.desc())
    .limit(1)
)
_VIEWS = (
    select(
        jobs, submissions.c.name, submissions.c.summary, submissions.c.annotations, _PID.scalar_subquery().label("pid")
    )
    .join(submissions)
    .where(IS_SHOWN)
)
_VIEW = Query(_VIEWS.where(jobs.c.id == bindparam("id")))
_LABELS = select(labels).where(labels.c.job_id.in_(bindparam("ids", expanding=True)))
_LABELS_OF_ONE = Query(select(labels).where(labels.c.job_id == bindparam("id")))
_TASK_ATTEMPTS = Query(
    select(attempts)
    .where(attempts.c.job_id == bindparam("id"), attempts.c.task_index == bindparam("task_index"))
    .order_by(attempts.c.number)
)
_LIST_CHUNK = select(list_chunks.c.content).where(
    list_chunks.c.hash == bindparam("hash"), list_chunks.c.number == bindparam("number")
)
_ORDER_IN_SLOTS = (attempts.c.started_at.is_(None), attempts.c.assigned_at, attempts.c.task_index)
_ATTEMPTS_A_READ = 200
_INDEXES_A_READ = 10_000
_FAILURE_GROUPS = 20
_FAILURE_EXAMPLES = 5


class JobFilter(Struct, frozen=True):
    states: Collection[JobState] = ()
    name: str | None = None  # a pattern, as in bash
    labels: Mapping[str, str] = {}
    user: str | None = None
    username: str | None = None  # see `Job.username`
    min_id: int | None = None
    max_id: int | None = None
    ended_since: float | None = None
    pipeline_id: int | None = None
    confined_to: Owner | None = None  # Only this owner's jobs can match by their labels, which are not public.


class JobView(Struct, frozen=True):
    """A job with what a listing shows of its submission."""

    job: Job
    name: str
    summary: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str] | None
    pid: int | None  # of the latest attempt that started, if the job has one task. Only a listing is sure to have it.
    is_redacted: bool = False  # It has only what everybody may see.


class FailureGroup(Struct, frozen=True):
    failure: Failure
    task_count: int
    task_indexes: list[int]  # the lowest few
    has_mixed_errors: bool = False  # Their logs end in different errors, or were too many to compare.


class Reader:
    def __init__(self, connections: ReadConnections) -> None:
        self._connections = connections
        self._all = connections.all
        self.deleted = DeletedJobs(connections)

    def live_records(self) -> LiveRecords:
        unfinished = attempts.c.state.in_([state.value for state in TaskState if not state.is_final])
        of_live_jobs = select(attempts).join(jobs, jobs.c.id == attempts.c.job_id).where(_IS_LIVE)
        live_attempts = of_live_jobs.where(unfinished | (attempts.c.task_index >= jobs.c.next_task))
        subsets = (
            select(jobs.c.id, submissions.c.subset).join(submissions).where(_IS_LIVE, jobs.c.retry_of.is_not(None))
        )
        [counted] = self._all(select(counters))
        return LiveRecords(
            last_job_id=counted.last_job_id,
            last_internal_id=counted.last_internal_id,
            declared=[
                from_json(row.record, kind) for kind, table in DECLARED.items() for row in self._all(select(table))
            ],
            jobs=[rows.job_from(row) for row in self._all(select(jobs).where(_IS_LIVE))],
            subsets={row.id: subset for row in self._all(subsets) if (subset := rows.subset_from(row.subset))},
            attempts=[rows.attempt_from(row) for row in self._all(live_attempts.order_by(*_ORDER_IN_SLOTS))],
            prefetched_jobs={row.job_id: from_json(row.slot, Slot) for row in self._all(select(prefetched_jobs))},
            totals={row.name: row.total for row in self._all(select(resources))},
            drains={row.node: Drain(row.deadline) for row in self._all(select(drains))},
            limits={row.user: from_json(row.record, Limit) for row in self._all(select(user_limits))},
            recent_use={row.user: RecentUse(row.share, row.at) for row in self._all(select(recent_use))},
        )

    def jobs(self, job_ids: Sequence[int]) -> list[Job]:
        found = self._all(_JOB, id=job_ids[0]) if len(job_ids) == 1 else self._all(_JOBS, ids=job_ids)
        return [rows.job_from(row) for row in found]

    def ended_between(self, first: int, last: int) -> Iterator[tuple[JobState, Failure | None, list[int]]]:
        """The ids of the jobs that have ended, grouped by how they did."""
        [(ids,)] = self._all(_SUCCEEDED, first=first, last=last)
        yield JobState.SUCCEEDED, None, from_json(ids, list[int])
        for state in (JobState.FAILED, JobState.CANCELLED):
            for ids, failure in self._all(_UNSUCCESSFUL, first=first, last=last, state=state.value):
                yield state, rows.failure_from(failure), from_json(ids, list[int])

    def fires(self, schedule_id: int, limit: int) -> list[Fire]:
        """Newest first."""
        query = (
            select(schedule_fires.c.record)
            .where(schedule_fires.c.schedule_id == schedule_id)
            .order_by(schedule_fires.c.number.desc())
        )
        return [from_json(row.record, Fire) for row in self._all(query.limit(limit))]

    def newest_job_id(self, owner: Owner | None = None) -> int | None:
        if owner:
            theirs = select(jobs.c.id).where(IS_SHOWN, is_owned_by(owner)).order_by(jobs.c.id.desc()).limit(1)
            return next((row.id for row in self._all(theirs)), None)
        return next((row.id for row in self._all(_NEWEST_JOB_ID)), None)

    def title(self, job_id: int) -> str:
        """As `Job.title`, also of an internal job."""
        return next((row[0] for row in self._all(select(TITLE).where(jobs.c.id == job_id))), f"job {job_id}")

    def job_id_of_request(self, request_id: str, user: str) -> int | None:
        return next((row.job_id for row in self._all(_REQUESTED_JOB_ID, request_id=request_id, user=user)), None)

    def submission(self, job_id: int) -> Submission | None:
        for row in self._all(_SUBMISSION, id=job_id):
            return Submission(
                spec=from_json(row.spec, JobSpec),
                user=row.user,
                inheritance=from_json(row.content, Inheritance) if row.content else None,
                request_id=row.request_id,
                annotations=_annotations_from(row),
                claimed_user=row.claimed_user,
                os_user=row.os_user,
                retry_of=row.retry_of,
                subset=rows.subset_from(row.subset),
                pool=from_json(row.record, Pool).rules if row.record else None,
            )
        return None

    def view(self, job_id: int) -> JobView | None:
        return next(iter(self._views_from(self._all(_VIEW, id=job_id))), None)

    def views(self, wanted: JobFilter, limit: int) -> list[JobView]:
        """Newest first."""
        return self._views_from(self._all(_VIEWS.where(*_conditions(wanted)).order_by(jobs.c.id.desc()).limit(limit)))

    def task_attempts(self, job_id: int, task_index: int) -> list[Attempt]:
        return [rows.attempt_from(row) for row in self._all(_TASK_ATTEMPTS, id=job_id, task_index=task_index)]

    def attempts_after(self, after: AttemptId, limit: int, one_task: bool) -> list[Attempt]:
        """The next attempts of the same job, or only of the same task, ordered by task and then by number."""
        position = (attempts.c.task_index, attempts.c.number)
        query = select(attempts).where(attempts.c.job_id == after.job_id, tuple_(*position) > after[1:])
        if one_task:
            query = query.where(attempts.c.task_index == after.task_index)
        return [rows.attempt_from(row) for row in self._all(query.order_by(*position).limit(limit))]

    def all_attempts_after(self, after: AttemptId, one_task: bool) -> Iterator[Attempt]:
        while found := self.attempts_after(after, _ATTEMPTS_A_READ, one_task):
            yield from found
            after = found[-1].id

    def latest_attempts(self, job_id: int, start: int, states: Collection[TaskState], limit: int) -> list[Attempt]:
        """The latest attempt of each task from `start` on, if it is in one of the states."""
        query = select(attempts).where(*_latest_of(job_id, states), attempts.c.task_index >= start)
        return [rows.attempt_from(row) for row in self._all(query.order_by(attempts.c.task_index).limit(limit))]

    def task_indexes(self, job_id: int, start: int, states: Collection[TaskState]) -> Iterator[int]:
        """In order, the tasks from `start` on whose latest attempt is in one of the states."""
        query = select(attempts.c.task_index).where(*_latest_of(job_id, states)).order_by(attempts.c.task_index)
        while found := self._all(query.where(attempts.c.task_index >= start).limit(_INDEXES_A_READ)):
            yield from (index for (index,) in found)
            start = found[-1][0] + 1

    def exit_codes(self, job_id: int) -> dict[int, int]:
        """The exit code of each task that has one. A signal counts as 128 plus its number, as in a shell."""
        code = func.coalesce(attempts.c.signal + 128, attempts.c.exit_code)
        query = select(attempts.c.task_index, code).where(*_latest_of(job_id, list(TaskState)), code.is_not(None))
        return dict(map(tuple, self._all(query)))

    def failure_groups(self, job_id: int) -> list[FailureGroup]:
        """The commonest first."""
        is_failed = _latest_of(job_id, [TaskState.FAILED])
        index, cause = attempts.c.task_index, attempts.c.failure
        counts = select(cause, func.count(), func.min(index)).where(*is_failed).group_by(cause)
        commonest = counts.order_by(func.count().desc(), func.min(index)).limit(_FAILURE_GROUPS)
        groups = []
        for text, count, first in self._all(commonest):
            lowest = select(index).where(*is_failed, cause == text, index >= first).order_by(index)
            indexes = [row.task_index for row in self._all(lowest.limit(min(_FAILURE_EXAMPLES, count)))]
            groups.append(FailureGroup(from_json(text, Failure), count, indexes))
        return groups

    def list_chunk(self, digest: str, number: int) -> list[str] | None:
        return next((lists.unpack(row.content) for row in self._all(_LIST_CHUNK, hash=digest, number=number)), None)

    def calls_with(self, key: str, index: int) -> calls.Chunk:
        return calls.chunk_with(self._connections, key, index)

    def call_statuses(self, job_id: int, indexes: Sequence[int]) -> list[calls.Status]:
        return calls.statuses(self._connections, job_id, indexes)

    def snapshot(self, digest: str) -> bytes:
        """A snapshot that format 1 stored in the database. Empty if there is none."""
        chunks = select(list_chunks.c.content).where(list_chunks.c.hash == digest).order_by(list_chunks.c.number)
        return b"".join(row.content for row in self._all(chunks))

    def _views_from(self, found: Sequence[Any]) -> list[JobView]:
        labelled = labels_of(self._connections, [row.id for row in found])
        return [
            JobView(rows.job_from(row), row.name, row.summary, labelled[row.id], _annotations_from(row), row.pid)
            for row in found
        ]


def labels_of(connections: ReadConnections, job_ids: Sequence[int]) -> defaultdict[int, dict[str, str]]:
    if len(job_ids) == 1:
        found = connections.all(_LABELS_OF_ONE, id=job_ids[0])
    else:
        found = connections.all(_LABELS, ids=job_ids)
    by_job: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for label in found:
        by_job[label.job_id][label.key] = label.value
    return by_job


def _annotations_from(row: Any) -> dict[str, str] | None:
    return from_json(row.annotations, dict[str, str]) if row.annotations else None


def _latest_of(job_id: int, states: Collection[TaskState]) -> list[ColumnElement[bool]]:
    return [attempts.c.job_id == job_id, ~attempts.c.is_retried, attempts.c.state.in_(list(map(str, states)))]


def is_owned_by(owner: Owner) -> ColumnElement[bool]:
    return (jobs.c.user == owner.user) & jobs.c.os_user.is_not_distinct_from(owner.os_user)


def _conditions(wanted: JobFilter) -> Iterator[ColumnElement[bool]]:
    if wanted.states:
        yield jobs.c.state.in_([state.value for state in wanted.states])
    if wanted.name is not None:
        exact = None if "{" in wanted.name else patterns.literal(wanted.name)
        if exact is None:
            yield submissions.c.name.regexp_match(patterns.name_regex(wanted.name))
        else:
            yield submissions.c.name == exact
    for key, value in wanted.labels.items():
        if wanted.confined_to:
            yield is_owned_by(wanted.confined_to)
        yield jobs.c.id.in_(select(labels.c.job_id).where(labels.c.key == key, labels.c.value == value))
    if wanted.user is not None:
        yield jobs.c.user == wanted.user
    if wanted.username is not None:
        yield func.coalesce(jobs.c.claimed_user, jobs.c.user) == wanted.username
    if wanted.pipeline_id is not None:
        yield submissions.c.pipeline_id == wanted.pipeline_id
    if wanted.min_id is not None:
        yield jobs.c.id >= wanted.min_id
    if wanted.max_id is not None:
        yield jobs.c.id <= wanted.max_id
    if wanted.ended_since is not None:
        # `endings` is in the order of time, so SQLite reads it backwards only as far as the first that is too old.
        last_before = select(func.max(endings.c.position)).where(endings.c.ended_at < wanted.ended_since)
        is_later = endings.c.position > func.coalesce(last_before.correlate(None).scalar_subquery(), 0)
        yield jobs.c.id.in_(select(endings.c.job_id).where(is_later))
