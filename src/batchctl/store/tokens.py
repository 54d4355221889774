"""Tokens. Of a secret only the hash is stored."""

from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, insert, select, update

from batchctl.core.principal import Role
from batchctl.store.connections import ReadConnections
from batchctl.store.tables import jobs, tokens


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    hash: str
    role: Role
    created_at: float
    os_user: str | None = None  # that its jobs run as; None is the server's own


class TokenTable:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._connection = connection
        self._readings = connections

    def all(self) -> list[Token]:
        return [Token(**row._asdict() | {"role": Role[row.role]}) for row in self._readings.all(select(tokens))]

    def add(self, token: Token) -> None:
        with self._connection.begin():
            self._connection.execute(insert(tokens).values(asdict(token) | {"role": token.role.name}))

    def assign(self, user: str, os_user: str) -> int:
        """Gives the OS user to that user's token and ended jobs, where they have none. Returns how many jobs."""
        run = self._connection.execute
        with self._connection.begin():
            run(update(tokens).where(tokens.c.name == user, tokens.c.os_user.is_(None)).values(os_user=os_user))
            have_ended = jobs.c.user == user, jobs.c.os_user.is_(None), jobs.c.ended_at.is_not(None)
            return run(update(jobs).where(*have_ended).values(os_user=os_user)).rowcount

    def remove(self, name: str) -> None:
        with self._connection.begin():
            self._connection.execute(delete(tokens).where(tokens.c.name == name))
