"""Tokens. Of a secret only the hash is stored."""

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, delete, insert, select, update

from batchctl.core.model.principal import Role
from batchctl.core.model.records import JobKind
from batchctl.store.connections import ReadConnections
from batchctl.store.tables import jobs, tokens, usage


class Token(Struct, frozen=True):
    name: str
    hash: str
    role: Role
    created_at: float
    os_user: str | None = None  # that its jobs run as; None is the server's own


class TokenTable:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._connection = connection
        self._all = connections.all

    def all(self) -> list[Token]:
        return [Token(**row._asdict() | {"role": Role[row.role]}) for row in self._all(select(tokens))]

    def add(self, token: Token) -> None:
        with self._connection.begin():
            self._connection.execute(insert(tokens).values(asdict(token) | {"role": token.role.name}))

    def assign(self, user: str, os_user: str) -> int:
        """For what `core` does not hold: the token, usage, schedules' templates and ended jobs. Counts the last."""
        run = self._connection.execute
        with self._connection.begin():
            run(update(tokens).where(tokens.c.name == user, tokens.c.os_user.is_(None)).values(os_user=os_user))
            run(update(usage).where(usage.c.user == user, usage.c.os_user.is_(None)).values(os_user=os_user))
            assign = update(jobs).where(jobs.c.user == user, jobs.c.os_user.is_(None)).values(os_user=os_user)
            run(assign.where(jobs.c.kind == JobKind.SCHEDULE.value))
            return run(assign.where(jobs.c.ended_at.is_not(None))).rowcount

    def remove(self, name: str) -> None:
        with self._connection.begin():
            self._connection.execute(delete(tokens).where(tokens.c.name == name))
