"""The queries that sum up many rows. SQLite does the summing, as it needs no GIL for that."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Integer, LargeBinary, case, cast, exists, func, or_, select, true

from batchctl.core.model.principal import Owner
from batchctl.core.model.records import Attempt, Failure
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.serialization import from_json, to_json
from batchctl.spec.spec import Policy, Shape
from batchctl.store import rows
from batchctl.store.connections import ReadConnections
from batchctl.store.reader import IS_SHOWN, is_owned_by
from batchctl.store.tables import attempts, jobs, labels, submissions

_INDEX = attempts.c.task_index
_DURATION = attempts.c.ended_at - attempts.c.started_at
# Multiplying by the golden ratio scatters the indexes, so that a sample cannot fall in step with a pattern in them.
_SCATTER, _SCATTER_RANGE = 2_654_435_761, 2**32

_IS_HELD = func.json_extract(jobs.c.policy, "$.held") == 1
# The state by which the list of jobs shows, counts and filters a job. web/formatting.py has it for a `Job`.
_LISTED_STATE = case(
    (jobs.c.is_unneeded, "not_needed"),
    (jobs.c.ended_at.is_(None) & jobs.c.stopped_at.is_(None) & _IS_HELD, "held"),
    else_=jobs.c.state,
)
_STORED_STATES = {
    "held": [str(state) for state in JobState if not state.is_final],
    "not_needed": [str(JobState.FAILED)],
}


class JobSearch(NamedTuple):
    """Each part that is not empty must match."""

    text: str = ""  # in the name, a command or a label's value, in any case
    user: str = ""
    label: str = ""  # KEY or KEY=VALUE
    confined_to: Owner | None = None  # Only this owner's jobs match by their labels and commands.


class Measure(NamedTuple):
    task_index: int
    attempt: int
    duration: float
    peak_memory: int | None


class RecentTasks(NamedTuple):
    task_count: int
    first_start: float
    last_end: float
    mean_duration: float


class Period(NamedTuple):
    since: float
    until: float
    step: float


class Runs(NamedTuple):
    """Attempts of one shape that started within one step of time, and ended within one."""

    shape: Shape
    first_step: int
    last_step: int
    attempt_count: int
    sum_of_starts: float  # in steps, like the ends
    sum_of_ends: float


class SummaryQueries:
    def __init__(self, connections: ReadConnections) -> None:
        self._all = connections.all

    def job_counts(self, search: JobSearch) -> dict[str, int]:
        """Counts the matching jobs by the state that the list shows."""
        state = _LISTED_STATE.label("listed_state")
        return dict(map(tuple, self._all(_select_jobs(search, state, func.count()).group_by(state))))

    def job_ids(self, search: JobSearch, state: str | None, newest: int, limit: int) -> list[int]:
        """The matching jobs, from the id `newest` downwards."""
        query = _select_jobs(search, jobs.c.id).where(jobs.c.id <= newest)
        if state:  # The first condition only lets SQLite use the index of states.
            query = query.where(jobs.c.state.in_(_STORED_STATES.get(state, [state])), _LISTED_STATE.in_([state]))
        return [job_id for (job_id,) in self._all(query.order_by(jobs.c.id.desc()).limit(limit))]

    def failed_tasks(self, job_id: int, failure: Failure, limit: int) -> list[tuple[int, int]]:
        """The first tasks whose last attempt failed with this cause, each as its index and that attempt's number."""
        has_failed = attempts.c.state == str(TaskState.FAILED), ~attempts.c.is_retried
        query = select(_INDEX, attempts.c.number).where(attempts.c.job_id == job_id, *has_failed)
        query = query.where(attempts.c.failure == to_json(failure)).order_by(_INDEX).limit(limit)
        return [(index, number) for index, number in self._all(query)]

    def failed_attempts(self, job_id: int, limit: int) -> list[Attempt]:
        """The highest task index comes first."""
        query = select(attempts).where(attempts.c.job_id == job_id, attempts.c.state == str(TaskState.FAILED))
        return [rows.attempt_from(row) for row in self._all(query.order_by(_INDEX.desc()).limit(limit))]

    def unsuccessful_tasks(self, job_id: int, first: int, last: int) -> dict[TaskState, list[int]]:
        """The indexes, in order, of the tasks whose latest attempt is in any other state than SUCCEEDED."""
        states = [state for state in TaskState if state is not TaskState.SUCCEEDED]
        lists = (func.aggregate_strings(case((attempts.c.state == str(state), _INDEX)), " ") for state in states)
        is_wanted = attempts.c.state != str(TaskState.SUCCEEDED), ~attempts.c.is_retried, _INDEX.between(first, last)
        [found] = self._all(select(*lists).where(attempts.c.job_id == job_id, *is_wanted))
        return {state: sorted(map(int, text.split())) for state, text in zip(states, found, strict=True) if text}

    def measures(self, job_id: int, share: float) -> list[Measure]:
        """Samples about that share of the attempts that succeeded or failed."""
        is_picked = share * _SCATTER_RANGE > _INDEX * _SCATTER % _SCATTER_RANGE
        return [Measure(*row) for row in self._all(_measures(job_id).where(is_picked))]

    def slowest(self, job_id: int, limit: int) -> list[Measure]:
        return [Measure(*row) for row in self._all(_measures(job_id).order_by(_DURATION.desc()).limit(limit))]

    def largest(self, job_id: int, limit: int) -> list[Measure]:
        query = _measures(job_id).where(attempts.c.peak_memory.is_not(None)).order_by(attempts.c.peak_memory.desc())
        return [Measure(*row) for row in self._all(query.limit(limit))]

    def recent_tasks(self, job_id: int, limit: int) -> RecentTasks | None:
        """Sums up the last `limit` tasks that succeeded or failed."""
        ran = select(attempts.c.started_at, attempts.c.ended_at).where(
            *_succeeded_or_failed(job_id), ~attempts.c.is_retried
        )
        start, end = ran.order_by(_INDEX.desc()).limit(limit).subquery().c
        recent = RecentTasks(*self._all(select(func.count(), func.min(start), func.max(end), func.avg(end - start)))[0])
        return recent if recent.task_count else None

    def placed_attempts(self, job_id: int, last: int, limit: int) -> list[Attempt]:
        """The attempts that have started or ended on a node, from the task `last` downwards."""
        query = select(attempts).where(attempts.c.job_id == job_id, _INDEX.between(0, last), attempts.c.node != "")
        query = query.where(attempts.c.state != str(TaskState.ASSIGNED))
        query = query.order_by(_INDEX.desc(), attempts.c.number.desc()).limit(limit)
        return [rows.attempt_from(row) for row in self._all(query)]

    def runs_on(self, node: str | None, period: Period) -> list[Runs]:
        """The attempts that held resources on one node or on any. A pool's tasks hold none: their workers do."""
        is_on_node = true() if node is None else attempts.c.node == node
        return self._runs(period, attempts.c.worker.is_(None), is_on_node)

    def runs_of(self, job_id: int, period: Period) -> list[Runs]:
        return self._runs(period, attempts.c.job_id == job_id)

    def runs_in_workers(self, job_id: int, period: Period) -> list[Runs]:
        """The tasks that ran in a pool's workers. `job_id` is that of the workers."""
        return self._runs(period, attempts.c.worker.startswith(f"{job_id}."))

    def _runs(self, period: Period, *conditions: ColumnElement[bool]) -> list[Runs]:
        """Steps count from the start of the period."""
        since, until, step = period

        def in_steps(time: ColumnElement[Any]) -> ColumnElement[float]:
            return (case((time < since, since), (time < until, time), else_=until) - since) / step

        start, end = in_steps(attempts.c.started_at), in_steps(attempts.c.ended_at)
        first, last = cast(start, Integer).label("first"), cast(end, Integer).label("last")
        sums = func.count().label("number"), func.sum(start).label("starts"), func.sum(end).label("ends")
        recent_jobs = select(jobs.c.id).where(jobs.c.started_at < until, func.coalesce(jobs.c.ended_at, until) > since)
        ran = select(attempts.c.job_id, first, last, *sums).where(
            attempts.c.job_id.in_(recent_jobs),
            attempts.c.started_at < until,
            func.coalesce(attempts.c.ended_at, until) > since,
            *conditions,
        )
        by_job = ran.group_by(attempts.c.job_id, first, last).subquery()
        group = jobs.c.policy, by_job.c.first, by_job.c.last
        query = select(*group, *map(func.sum, by_job.c["number", "starts", "ends"]))
        found = self._all(query.join_from(by_job, jobs, jobs.c.id == by_job.c.job_id).group_by(*group))
        shapes = {text: from_json(text, Policy).shape for text in {row.policy for row in found}}
        return [Runs(shapes[policy], *rest) for policy, *rest in found]


def _select_jobs(search: JobSearch, *columns: ColumnElement[Any]) -> Any:
    query = select(*columns).select_from(jobs).where(IS_SHOWN)
    is_readable = is_owned_by(search.confined_to) if search.confined_to else true()
    if search.user:
        query = query.where(jobs.c.user == search.user)
    if search.label:
        key, has_value, value = search.label.partition("=")
        labelled = select(labels.c.job_id).where(labels.c.key == key)
        if has_value:
            labelled = labelled.where(labels.c.value == value)
        query = query.where(jobs.c.id.in_(labelled), is_readable)
    if search.text:
        in_name, *elsewhere = _text_matches(search.text.casefold())
        query = query.join(submissions).where(in_name | (is_readable & or_(*elsewhere)))
    return query


def _text_matches(wanted: str) -> Iterator[ColumnElement[bool]]:
    def contains(text: ColumnElement[Any]) -> ColumnElement[bool]:
        # `casefold` calls into Python, so text that is all ASCII goes without it.
        data = cast(text, LargeBinary)
        folded = case((func.length(text) == func.length(data), func.lower(text)), else_=func.casefold(data))
        return text.is_not(None) & (func.instr(folded, wanted) > 0)

    yield contains(submissions.c.name)
    yield contains(submissions.c.summary)
    yield exists().where(labels.c.job_id == jobs.c.id, contains(labels.c.value))
    # The summary of a long command is cut short, and the rest is only in the spec.
    step = func.json_each(submissions.c.spec, "$.steps").table_valued("value")
    word = func.json_each(step.c.value, "$.command").table_valued("value")
    command = select(func.aggregate_strings(word.c.value, " ")).correlate(step).scalar_subquery()
    in_a_step = (
        exists().select_from(step).where(contains(func.json_extract(step.c.value, "$.script")) | contains(command))
    )
    yield submissions.c.summary.contains("...") & in_a_step


def _succeeded_or_failed(job_id: int) -> list[ColumnElement[bool]]:
    ends = [str(TaskState.SUCCEEDED), str(TaskState.FAILED)]
    return [attempts.c.job_id == job_id, attempts.c.state.in_(ends), attempts.c.started_at.is_not(None)]


def _measures(job_id: int) -> Any:
    return select(_INDEX, attempts.c.number, _DURATION, attempts.c.peak_memory).where(*_succeeded_or_failed(job_id))
