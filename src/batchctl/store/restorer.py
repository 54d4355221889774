"""The queries and changes that a restore needs. No server has the database meanwhile."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, column, delete, func, insert, select, table, tuple_, update

from batchctl.store import event_log
from batchctl.store.connections import ReadConnections
from batchctl.store.tables import attempts, cloud_operations, counters, endings, home, jobs

_SEQUENCES = table("sqlite_sequence", column("name"), column("seq"))
_OF_OPERATIONS = _SEQUENCES.c.name == cloud_operations.name
_JOBS_A_READ = 10_000
_MAY_HAVE_LOG = (attempts.c.log_size.is_(None), attempts.c.started_at.is_not(None))


class Numbers(NamedTuple):
    """The last id or sequence number of each kind that was handed out."""

    job: int
    internal_job: int  # Their ids count downwards, and this is minus the last.
    operation: int
    event: int


class Restorer:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._connection = connection
        self._run = connection.execute
        self._reading = connections

    def numbers(self) -> Numbers:
        [counted] = self._reading.all(select(counters))
        operation = self._reading.number(select(func.max(_SEQUENCES.c.seq)).where(_OF_OPERATIONS))
        event = event_log.last_sequence(self._reading.driver())
        return Numbers(counted.last_job_id, -counted.last_internal_id, operation, event)

    def skip_past(self, others: Iterable[Numbers]) -> None:
        """Makes new numbers start past all of these. The events in between count as pruned."""
        own = self.numbers()
        last = Numbers(*map(max, zip(own, *others, strict=True)))
        with self._connection.begin():
            self._run(update(counters).values(last_job_id=last.job, last_internal_id=-last.internal_job))
            self._run(delete(_SEQUENCES).where(_OF_OPERATIONS))
            self._run(insert(_SEQUENCES).values(name=cloud_operations.name, seq=last.operation))
            if last.event > own.event:
                pruned = counters.c.pruned_event_count + last.event - own.event
                self._run(update(counters).values(pruned_event_count=pruned, last_pruned_sequence=last.event))

    def home_id(self) -> str:
        """Empty for a home that began in format 1."""
        return next((row.id for row in self._reading.all(select(home))), "")

    def set_home_id(self, home_id: str) -> None:
        with self._connection.begin():
            self._run(delete(home))
            self._run(insert(home).values(id=home_id))

    def job_ids(self) -> set[int]:
        """Including those of internal jobs."""
        return {row.id for row in self._reading.all(select(jobs.c.id))}

    def jobs_shared_with(self, other: "Restorer") -> set[int]:
        """The ids that mean the same job in both, and the same run of it if it has started here."""
        shared = set()
        times = select(jobs.c.id, jobs.c.created_at, jobs.c.started_at)
        query = times.order_by(jobs.c.id).limit(_JOBS_A_READ)
        ours = self._reading.all(query)
        while ours:
            found = other._reading.all(times.where(jobs.c.id.between(ours[0].id, ours[-1].id)))
            theirs = {*map(tuple, found), *((row.id, row.created_at, None) for row in found)}
            shared |= {row.id for row in ours if tuple(row) in theirs}
            ours = self._reading.all(query.where(jobs.c.id > ours[-1].id))
        return shared

    def jobs_with_pruned_logs(self) -> set[int]:
        is_pruned = endings.c.position <= select(counters.c.logs_pruned_to).scalar_subquery()
        return {row.job_id for row in self._reading.all(select(endings.c.job_id).where(is_pruned))}

    def jobs_with_unknown_logs(self) -> list[int]:
        """Those with an attempt that ran, and of which it is not recorded whether it printed anything."""
        return [row.job_id for row in self._reading.all(select(attempts.c.job_id).where(*_MAY_HAVE_LOG).distinct())]

    def set_place_of_log(self, attempt: tuple[int, int, int], size: int, segment: int) -> None:
        is_it = tuple_(*attempts.c["job_id", "task_index", "number"]) == attempt
        with self._connection.begin():
            self._run(update(attempts).where(is_it).values(log_size=size, log_segment=segment))

    def assume_logs(self, job_ids: Iterable[int]) -> None:
        """Records that these jobs' attempts printed something, so that a log that is not found reads as missing."""
        assume = update(attempts).where(attempts.c.job_id == bindparam("key"), *_MAY_HAVE_LOG).values(log_size=1)
        if keys := [{"key": job_id} for job_id in job_ids]:
            with self._connection.begin():
                self._run(assume, keys)
