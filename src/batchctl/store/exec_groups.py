"""The records of groups of programs that were run beside a task. They go when their job is deleted."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, func, insert, select, tuple_, update

from batchctl.serialization import from_json, to_json
from batchctl.store.connections import ReadConnections
from batchctl.store.tables import exec_groups

_KEY = tuple_(*exec_groups.primary_key)


class ExecGroup(Struct, frozen=True):
    job_id: int
    task_index: int
    attempt: int
    number: int  # from 0, in each attempt
    name: str
    size: int  # how many programs
    cpus: float
    started_at: float
    ended_at: float | None = None
    exit_code: int = 0
    signal: int = 0
    gang_tasks: Sequence[int] = ()


class ExecGroupTable:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._connection = connection
        self._all = connections.all

    def add(self, group: ExecGroup) -> ExecGroup:
        """Gives it the attempt's next number."""
        last = select(func.max(exec_groups.c.number)).filter_by(
            job_id=group.job_id, task_index=group.task_index, attempt=group.attempt
        )
        with self._connection.begin():
            number = self._connection.scalar(last)
            group = replace(group, number=0 if number is None else number + 1)
            self._connection.execute(insert(exec_groups).values(asdict(group) | {"gang_tasks": "[]"}))
        return group

    def end(self, key: tuple[int, ...], now: float, exit_code: int, signal: int, gang_tasks: Sequence[int]) -> bool:
        """Returns whether there is such a group."""
        change = update(exec_groups).filter_by(**dict(zip(exec_groups.primary_key.columns.keys(), key, strict=True)))
        change = change.values(ended_at=now, exit_code=exit_code, signal=signal, gang_tasks=to_json([*gang_tasks]))
        with self._connection.begin():
            return bool(self._connection.execute(change).rowcount)

    def after(self, job_id: int, position: tuple[int, ...], limit: int) -> list[ExecGroup]:
        """`position` is a task's index, an attempt and a number."""
        query = select(exec_groups).where(exec_groups.c.job_id == job_id, _KEY > (job_id, *position))  # noqa: SIM300
        rows = self._all(query.order_by(*exec_groups.primary_key).limit(limit))
        return [ExecGroup(**row._asdict() | {"gang_tasks": from_json(row.gang_tasks, list[int])}) for row in rows]
