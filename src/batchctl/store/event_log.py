"""Events. Those that follow one another in a commit and are of one job share a row, which is called a run.

Every task has three events, and a row for each would cost more than all else that is stored of it. A run is
a JSON array of `core.events`, whose numbers go up by one and end at its `last_sequence`.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import Select, bindparam, func, select

from batchctl.core.model.events import Event, JobEventType, PoolEventType
from batchctl.core.model.transitions import JobState
from batchctl.serialization import to_json
from batchctl.store import rows
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query, Row
from batchctl.store.tables import counters, event_runs

# A reader decodes a whole run, however few of its events it wants. Never lower this: `before` counts on no stored run
# being longer.
_LONGEST_RUN = 100
_RUNS_A_QUERY = 32
COLUMNS = ("last_sequence", "job_id", "length", "events")
_LAST = event_runs.c.last_sequence
# Retention may have removed the newest events, and their numbers must not come again.
_LAST_SEQUENCES = Query(select(select(func.max(_LAST)).scalar_subquery(), counters.c.last_pruned_sequence))
_RUNS_AFTER = select(event_runs).where(bindparam("sequence") < _LAST).order_by(_LAST).limit(_RUNS_A_QUERY)
_RUNS_BEFORE = select(event_runs).where(bindparam("sequence") > _LAST).order_by(_LAST.desc()).limit(_RUNS_A_QUERY)
# Format 1 stored Qwak's names. They are translated when read, as a migration would have to rewrite every event.
_FORMAT_1_TYPES = {
    ("job", "committed"): "submitted",
    ("job", "prepared"): "admitted",
    ("job", "tasks_created"): "queued",
    ("job", "cancelled"): "stopping",
    ("job", "check_timeout"): "timed_out",
    ("task", "start"): "assigned",
    ("task", "running"): "started",
    ("task", "finished"): "succeeded",
    ("task", "cleanup"): "cancelled",
}

Numbered = tuple[int, Event]


def last_sequence(driver: sqlite3.Connection) -> int:
    [(kept, pruned)] = _LAST_SEQUENCES.all(driver, {})
    return int(max(kept or 0, pruned))


def runs_of(events: Sequence[Event], sequence: int) -> Iterator[Row]:
    """The values of COLUMNS for these events, whose numbers follow `sequence`."""
    for job_id, of_job in groupby(events, attrgetter("job_id")):
        while run := list(islice(of_job, _LONGEST_RUN)):
            sequence += len(run)
            yield sequence, job_id, len(run), to_json(run)


class EventLog:
    def __init__(self, connections: ReadConnections) -> None:
        self._all = connections.all
        self._number = connections.number
        self._driver = connections.driver

    def after(self, sequence: int, job_id: int | None, limit: int) -> list[Numbered]:
        """The events of one job, or of all, oldest first."""
        query = _RUNS_AFTER if job_id is None else _RUNS_AFTER.where(event_runs.c.job_id == job_id)
        events = chain.from_iterable(map(_events_of, self._runs(query, sequence)))
        return list(islice(((number, event) for number, event in events if number > sequence), limit))

    def before(self, sequence: int, job_id: int, limit: int) -> list[Numbered]:
        """Newest first."""
        query = _RUNS_BEFORE.where(event_runs.c.job_id == job_id)
        past_its_run = min(sequence + _LONGEST_RUN, rows.LARGEST_INTEGER)
        events = chain.from_iterable(reversed(_events_of(run)) for run in self._runs(query, past_its_run))
        return list(islice(((number, event) for number, event in events if number < sequence), limit))

    def last_sequence(self) -> int:
        return last_sequence(self._driver())

    def last_pruned_sequence(self) -> int:
        return self._number(select(counters.c.last_pruned_sequence))

    def count(self) -> int:
        return self.last_sequence() - self._number(select(counters.c.pruned_event_count))

    def counts_of(self, job_ids: Collection[int]) -> dict[int, int]:
        job_id = event_runs.c.job_id
        counts = select(job_id, func.sum(event_runs.c.length)).where(job_id.in_(job_ids)).group_by(job_id)
        return dict(map(tuple, self._all(counts)))

    def has_lost_some(self, job_id: int) -> bool:
        """Whether retention has removed events of this job or pool. It removes the oldest first."""
        first = self.after(0, job_id, limit=1)
        return not first or first[0][1].type not in (JobEventType.SUBMITTED, PoolEventType.CREATED)

    def _runs(self, query: Select[Any], sequence: int) -> Iterator[Any]:
        while True:
            runs = self._all(query, sequence=sequence)
            yield from runs
            if len(runs) < _RUNS_A_QUERY:
                return
            sequence = runs[-1].last_sequence


def _events_of(run: Any) -> list[Numbered]:
    stored = json.loads(run.events)
    for event in stored:
        event[1] = _FORMAT_1_TYPES.get((event[0], event[1])) or _type_by_message(event)
    return list(enumerate(msgspec.convert(stored, list[Event]), start=run.last_sequence - run.length + 1))


def _type_by_message(event: list[Any]) -> str:
    """For the names of format 1 that had several meanings. Any other name stays."""
    match event:
        case ["job", "check_finished", _, _, state, message, *_]:
            if message:
                return str(message) if message in ("held", "released") else "updated"
            return "ended" if JobState(state).is_final else "started"
        case ["job", "cleanup", _, _, _, message, *_]:
            return "deleted" if message else "cleaned_up"
        case ["task", "check_status", _, _, state, *_]:
            return "requeued" if state == "pending" else "adopted"
        case ["pool", "committed", _, _, message, *_]:
            return next((name for name in ("resized", "woken") if message.startswith(name)), "created")
        case ["pool", "cancel", _, _, message, *_]:
            return next((name for name in ("stopped", "removed") if message.startswith(name)), "slept")
    return str(event[1])
