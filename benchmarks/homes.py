"""Homes with more in them than there is time to run: real jobs, whose rows are then copied in SQL."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from batchctl.v1 import job_service_pb2 as pb
from benchmarks.plan import Plan
from benchmarks.server import Server, serving

MILLION = 1_000_000
_MODELS = 10


@cache
def with_jobs(plan: Plan, count: int) -> Path:
    """A home whose jobs 1 to `count` have succeeded, and printed nothing. The rows of one run share it."""
    home = plan.directory()
    with serving(home) as server:
        for number in range(_MODELS):
            server.run(name=f"job-{number}", command=["true", str(number)], labels={"number": str(number)})
    copies = -(-count // _MODELS) - 1
    with closing(sqlite3.connect(home / "batchctl.db")) as database:
        database.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-500000")
        with database:
            for [table] in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
                if steps := _steps(database, table):
                    copy_rows(database, table, copies, steps)
            database.execute("UPDATE counters SET last_job_id = (SELECT max(id) FROM jobs)")
        database.execute("PRAGMA journal_mode=WAL")
    with serving(home) as server:
        last = (copies + 1) * _MODELS
        assert _story(server, last) == _story(server, _MODELS), "a copy does not read as its model does"
        assert server.run(command=["true"]) == last + 1
    return home


def copy_rows(database: sqlite3.Connection, table: str, copies: int, steps: dict[str, int], where: str = "1") -> None:
    """In copy N, each column in `steps` is N steps further."""
    names = [name for [name] in database.execute("SELECT name FROM pragma_table_info(?)", [table])]
    values = ", ".join(f'"{name}" + copy * {steps[name]}' if name in steps else f'"{name}"' for name in names)
    database.execute(f"CREATE TEMPORARY TABLE models AS SELECT * FROM {table} WHERE {where}")
    database.execute(
        "WITH RECURSIVE copies(copy) AS (SELECT 1 WHERE :n UNION ALL SELECT copy + 1 FROM copies WHERE copy < :n) "
        f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN models",
        {"n": copies},
    )
    database.execute("DROP TABLE models")


def _steps(database: sqlite3.Connection, table: str) -> dict[str, int]:
    """The columns that tell a copy from its model: the job's id, and the table's own count of rows if it has one."""
    columns = database.execute("SELECT name, type, pk FROM pragma_table_info(?)", [table]).fetchall()
    job_column = "id" if table == "jobs" else "job_id"
    if job_column not in (name for name, _, _ in columns):
        return {}
    steps = {}
    match [(name, kind) for name, kind, is_key in columns if is_key]:
        case [(key, "INTEGER")]:
            [steps[key]] = database.execute(f'SELECT coalesce(max("{key}"), 0) FROM {table}').fetchone()
    return {**steps, job_column: _MODELS}


def _story(server: Server, job_id: int) -> list[object]:
    job = server.job(job_id)
    attempts = server.jobs.ListAttempts(pb.ListAttemptsRequest(job_id=job_id)).attempts
    events = [reply.event for reply in server.jobs.WatchEvents(pb.WatchEventsRequest(job_id=job_id))]
    return [job.state, job.spec, job.tasks, len(attempts), [(event.job.type, event.task.type) for event in events]]
