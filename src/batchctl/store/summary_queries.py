"""The queries that sum up many rows. SQLite does the summing, as it can without Python's lock."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Integer, case, cast, func, select

from batchctl.core.records import Attempt
from batchctl.core.specs.spec import Policy, Shape
from batchctl.core.transitions import JobState, TaskState
from batchctl.store import rows
from batchctl.store.read_connections import ReadConnections
from batchctl.store.reader import IS_SHOWN
from batchctl.store.tables import attempts, jobs

_INDEX = attempts.c.task_index
_DURATION = attempts.c.ended_at - attempts.c.started_at
# Multiplying by the golden ratio scatters the indexes, so that a sample cannot fall in step with a pattern in them.
_SCATTER, _SCATTER_RANGE = 2_654_435_761, 2**32


class Measure(NamedTuple):
    task_index: int
    attempt: int
    duration: float
    peak_memory: int | None


class Pace(NamedTuple):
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

    def job_counts(self) -> dict[JobState, int]:
        counts = self._all(select(jobs.c.state, func.count()).where(IS_SHOWN).group_by(jobs.c.state))
        return {JobState(state): count for state, count in counts}

    def unsuccessful_tasks(self, job_id: int, first: int, last: int) -> dict[TaskState, list[int]]:
        """The indexes, in order, of the tasks whose latest attempt is in any other state than SUCCEEDED."""
        states = [state for state in TaskState if state is not TaskState.SUCCEEDED]
        lists = (func.aggregate_strings(case((attempts.c.state == str(state), _INDEX)), " ") for state in states)
        is_wanted = attempts.c.state != str(TaskState.SUCCEEDED), ~attempts.c.is_retried, _INDEX.between(first, last)
        [found] = self._all(select(*lists).where(attempts.c.job_id == job_id, *is_wanted))
        return {state: sorted(map(int, text.split())) for state, text in zip(states, found, strict=True) if text}

    def measures(self, job_id: int, share: float) -> list[Measure]:
        """Of about that share of the attempts that ran to their end."""
        is_picked = share * _SCATTER_RANGE > _INDEX * _SCATTER % _SCATTER_RANGE
        return [Measure(*row) for row in self._all(_measures(job_id).where(is_picked))]

    def slowest(self, job_id: int, limit: int) -> list[Measure]:
        return [Measure(*row) for row in self._all(_measures(job_id).order_by(_DURATION.desc()).limit(limit))]

    def largest(self, job_id: int, limit: int) -> list[Measure]:
        query = _measures(job_id).where(attempts.c.peak_memory.is_not(None)).order_by(attempts.c.peak_memory.desc())
        return [Measure(*row) for row in self._all(query.limit(limit))]

    def pace(self, job_id: int, limit: int) -> Pace | None:
        """Of the last tasks that ran to their end."""
        ran = select(attempts.c.started_at, attempts.c.ended_at).where(*_ran_to_its_end(job_id), ~attempts.c.is_retried)
        start, end = ran.order_by(_INDEX.desc()).limit(limit).subquery().c
        pace = Pace(*self._all(select(func.count(), func.min(start), func.max(end), func.avg(end - start)))[0])
        return pace if pace.task_count else None

    def placed_attempts(self, job_id: int, last: int, limit: int) -> list[Attempt]:
        """Those that have started or ended on a node, from the task `last` backwards."""
        query = select(attempts).where(attempts.c.job_id == job_id, _INDEX.between(0, last), attempts.c.node != "")
        query = query.where(attempts.c.state != str(TaskState.ASSIGNED))
        query = query.order_by(_INDEX.desc(), attempts.c.number.desc()).limit(limit)
        return [rows.attempt_from(row) for row in self._all(query)]

    def runs_on(self, node: str | None, period: Period) -> list[Runs]:
        """What held room on one node or on any. A pool's tasks hold none: their workers do."""
        return self._runs(period, attempts.c.worker.is_(None), *([] if node is None else [attempts.c.node == node]))

    def runs_of(self, job_id: int, period: Period) -> list[Runs]:
        return self._runs(period, attempts.c.job_id == job_id)

    def runs_in_workers(self, job_id: int, period: Period) -> list[Runs]:
        """The tasks that were done by the workers which are that job's attempts."""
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
        shapes = {text: rows.from_json(text, Policy).shape for text in {row.policy for row in found}}
        return [Runs(shapes[policy], *rest) for policy, *rest in found]


def _ran_to_its_end(job_id: int) -> list[ColumnElement[bool]]:
    ends = [str(TaskState.SUCCEEDED), str(TaskState.FAILED)]
    return [attempts.c.job_id == job_id, attempts.c.state.in_(ends), attempts.c.started_at.is_not(None)]


def _measures(job_id: int) -> Any:
    return select(_INDEX, attempts.c.number, _DURATION, attempts.c.peak_memory).where(*_ran_to_its_end(job_id))
