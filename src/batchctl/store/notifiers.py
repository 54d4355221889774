"""Notifiers, and the notices that each has yet to deliver."""

from collections.abc import Collection
from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct
from sqlalchemy import Connection, delete, func, insert, select, update

from batchctl.core.model.principal import Owned
from batchctl.core.model.records import AttemptId
from batchctl.serialization import from_json, to_json
from batchctl.store.connections import ReadConnections
from batchctl.store.tables import notices, notifiers


class NoticeType(StrEnum):
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()
    STARTED = auto()


class NotifierState(StrEnum):
    NEW = auto()
    OK = auto()
    FAILING = auto()


class Notifier(Struct, frozen=True):
    name: str
    user: str
    os_user: str | None
    url: str  # never shown, logged or put in an error
    secret: str  # of a webhook's signatures
    on: tuple[NoticeType, ...]
    all_jobs: bool
    is_shared: bool  # An administrator made it.
    created_at: float
    delivered: int = 0
    delivered_at: float | None = None
    failures: int = 0  # in a row
    last_error: str = ""
    token_hash: str = ""  # of the token that made it, if one did. It sends nothing once that is revoked.

    @property
    def state(self) -> NotifierState:
        if self.failures:
            return NotifierState.FAILING
        return NotifierState.OK if self.delivered else NotifierState.NEW

    def serves(self, owned: Owned) -> bool:
        """A notice has lines of a log, so only its owner or an administrator may choose where it goes."""
        return self.is_shared or (owned.user, owned.os_user) == (self.user, self.os_user)


class Notice(Struct, frozen=True, omit_defaults=True):
    """What happened, as it was in that commit. Its job may be deleted before it is delivered."""

    subject: str  # "job", "pipeline", "service", "schedule" or "notifier"
    type: str  # a NoticeType, or "tested"
    time: float
    user: str
    name: str = ""
    number: int | None = None  # the id of the job or the pipeline
    schedule: str = ""  # whose fire made the job or the pipeline
    labels: dict[str, str] = {}
    counts: dict[str, int] = {}  # of a job's tasks or a pipeline's jobs
    exit_code: int | None = None
    failure: str = ""
    # Where the failure's last lines are: in the failed tasks of this job, or in this attempt.
    failed_job: int | None = None
    failed_attempt: AttemptId | None = None


class Delivery(NamedTuple):
    position: int
    id: str  # the same in every try
    notice: Notice
    tries: int
    due_at: float


def row_for(notifier: str, delivery_id: str, notice: Notice) -> tuple[str, dict[str, object]]:
    """For `Decision.extra_rows`."""
    row = {"notifier": notifier, "id": delivery_id, "record": to_json(notice), "tries": 0, "due_at": 0.0}
    return notices.name, row


class NotifierTable:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._connection = connection
        self._run = connection.execute
        self._all = connections.all

    def all(self) -> list[Notifier]:
        return [from_json(row.record, Notifier) for row in self._all(select(notifiers))]

    def add(self, notifier: Notifier) -> None:
        with self._connection.begin():
            self._run(insert(notifiers).values(name=notifier.name, record=to_json(notifier)))

    def remove(self, name: str) -> None:
        with self._connection.begin():
            self._run(delete(notifiers).where(notifiers.c.name == name))

    def pending_counts(self) -> dict[str, int]:
        return dict(map(tuple, self._all(select(notices.c.notifier, func.count()).group_by(notices.c.notifier))))

    def next_deliveries(self, name: str, limit: int) -> list[Delivery]:
        """Those that have not been tried come first, in the order of their events."""
        query = select(notices).where(notices.c.notifier == name).order_by(notices.c.due_at, notices.c.position)
        return [
            Delivery(row.position, row.id, from_json(row.record, Notice), row.tries, row.due_at)
            for row in self._all(query.limit(limit))
        ]

    def save(self, notifier: Notifier, delivered: Collection[int] = (), postponed: Delivery | None = None) -> None:
        """With the outcome of its latest tries. `delivered` are positions."""
        with self._connection.begin():
            self._run(update(notifiers).where(notifiers.c.name == notifier.name).values(record=to_json(notifier)))
            self._run(delete(notices).where(notices.c.position.in_(delivered)))
            if postponed:
                later = update(notices).values(tries=postponed.tries, due_at=postponed.due_at)
                self._run(later.where(notices.c.position == postponed.position))

    def make_due(self, name: str) -> None:
        with self._connection.begin():
            self._run(update(notices).where(notices.c.notifier == name, notices.c.due_at > 0).values(due_at=0))
