"""The queries about how much is kept, and what has been removed."""

from typing import NamedTuple

from sqlalchemy import func, select, text

from batchctl.core.events import JobEventType
from batchctl.store.readings import Readings
from batchctl.store.tables import counters, endings, events, swept_jobs


class Ending(NamedTuple):
    position: int
    job_id: int
    ended_at: float
    log_bytes: int | None


class Stock:
    def __init__(self, readings: Readings) -> None:
        self._all = readings.all
        self._number = readings.number

    def endings_after(self, position: int, limit: int, *, unmeasured: bool = False) -> list[Ending]:
        query = select(endings).where(endings.c.position > position).order_by(endings.c.position).limit(limit)
        return [Ending(*row) for row in self._all(query.where(endings.c.log_bytes.is_(None)) if unmeasured else query)]

    def last_position(self) -> int:
        return self._number(select(func.max(endings.c.position)))

    def logs_pruned_to(self) -> int:
        return self._number(select(counters.c.logs_pruned_to))

    def events_pruned_to(self) -> int:
        return self._number(select(counters.c.events_pruned_to))

    def last_pruned_sequence(self) -> int:
        return self._number(select(counters.c.last_pruned_sequence))

    def last_sequence(self) -> int:
        return max(self._number(select(func.max(events.c.sequence))), self.last_pruned_sequence())

    def event_count(self) -> int:
        return self.last_sequence() - self._number(select(counters.c.pruned_event_count))

    def log_bytes(self) -> int:
        """Of the ended jobs whose logs are measured and kept."""
        return self._number(select(func.sum(endings.c.log_bytes)).where(endings.c.position > self.logs_pruned_to()))

    def database_bytes(self) -> int:
        """Less its free pages."""
        pages, free, size = (self._number(text(f"PRAGMA {n}")) for n in ("page_count", "freelist_count", "page_size"))
        return (pages - free) * size

    def has_lost_logs(self, job_id: int) -> bool:
        is_pruned = endings.c.position <= select(counters.c.logs_pruned_to).scalar_subquery()
        return bool(self._all(select(endings).where(endings.c.job_id == job_id, is_pruned)))

    def has_lost_events(self, job_id: int) -> bool:
        """They are removed from the first on."""
        first = select(events.c.type).where(events.c.job_id == job_id).order_by(events.c.sequence).limit(1)
        return [row.type for row in self._all(first)] != [JobEventType.COMMITTED]

    def jobs_to_sweep(self, limit: int) -> list[int]:
        return [row.job_id for row in self._all(select(swept_jobs).order_by(swept_jobs.c.job_id).limit(limit))]
