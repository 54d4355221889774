"""Puts a backup in place of a home's database. Nothing is deleted: what it replaces is moved aside."""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from batchctl.app import engines, home_lock
from batchctl.core.cluster import Cluster
from batchctl.core.errors import CannotServe
from batchctl.core.jobs import control
from batchctl.core.records import AttemptId, Job
from batchctl.core.state import State
from batchctl.core.transitions import JobState
from batchctl.engines.local.handle import RunnerHandle
from batchctl.home import Home
from batchctl.logs import layout
from batchctl.store import connections, schema
from batchctl.store.reader import Reader
from batchctl.store.store import Store, StoreError


def restore(home: Home, backup: Path) -> tuple[list[int], Path | None]:
    """Returns the jobs that it held, and where what it replaced lies now.

    Unfinished jobs are held, as their tasks may have run since the backup was made.
    """
    os.umask(0o077)
    schema.check(backup, thoroughly=True)
    home_lock.lock(home)
    if RunnerHandle.any_alive(home.runners) or _has_tasks_on_ray(home):
        raise CannotServe(f"tasks of {home.path} are running. Wait for them, or end them with `batchctl stop --kill`.")
    new = schema.unfinished(home.database)
    _copy(backup, new)
    with closing(Store(new)) as store:
        store.housekeeper.skip_ahead(*_last_numbers(home))
        held = _hold_unfinished(store)
        newer_logs = list(_logs_unknown_to(store.reader, home))
    # The journals go too. They have forgotten what was stored since, and would "prove" it unstarted.
    aside = _move_aside(home, [*newer_logs, home.runners, *_files_of(home.database)])
    engines.disown_attempts(home)
    schema.put_in_place(new, home.database)
    return held, aside


def _has_tasks_on_ray(home: Home) -> bool:
    """With a database that cannot be read, nobody can tell. The next server then stops those that it does not know."""
    if engines.last_engine(home) == "ray" and home.database.exists():
        with suppress(CannotServe, StoreError), closing(Store(home.database)) as store:
            return bool(State(Cluster(), store.reader.live_records()).attempts_on_nodes())
    return False


def _files_of(database: Path) -> list[Path]:
    return [database.with_name(f"{database.name}{suffix}") for suffix in ("-wal", "-shm", "")]


def _copy(backup: Path, new: Path) -> None:
    """It may be the database of a server that crashed, whose newest commits are in the log beside it."""
    try:
        (connections.copy if _files_of(backup)[0].exists() else shutil.copyfile)(backup, new)
    except sqlite3.Error as error:
        raise CannotServe(f"cannot copy {backup} into the home: {error}.") from error


def _job_directories(home: Home) -> dict[int, Path]:
    return {int(path.name): path for path in home.logs.glob("*") if path.name.isdecimal() and len(path.name) < 19}


def _last_numbers(home: Home) -> tuple[int, int]:
    """The last job id and event sequence that the home is known to have given out."""
    last_job_id = max(_job_directories(home), default=0)
    if home.database.exists():
        with suppress(CannotServe, StoreError), closing(Store(home.database)) as store:
            return max(last_job_id, store.reader.live_records().last_job_id), store.events.last_sequence()
    return last_job_id, 0


def _hold_unfinished(store: Store) -> list[int]:
    state = State(Cluster(), store.reader.live_records())
    jobs = [live.job for live in state.live.values() if not live.job.policy.of_pool]
    unheld = [job for job in jobs if job.state is not JobState.CREATED and not job.is_stopping and not job.policy.held]
    for job in unheld:
        control.on_hold(state, job, time.time())
    store.writer.commit(state.take_decision())
    return [job.id for job in unheld]


def _logs_unknown_to(reader: Reader, home: Home) -> Iterator[Path]:
    for job_id, directory in _job_directories(home).items():
        if not (jobs := reader.jobs([job_id])):
            yield directory
        elif not jobs[0].state.is_final:
            known = set(_logs_of(jobs[0], reader, home))
            yield from (path for path in directory.rglob("*.log*") if str(path) not in known)


def _logs_of(job: Job, reader: Reader, home: Home) -> Iterator[str]:
    attempts = reader.all_attempts_after(AttemptId(job.id, -1, 0), one_task=False)
    for log in (layout.log_path(home.logs, *attempt.id) for attempt in attempts if attempt.slot):
        yield from (log, layout.times_path(log), layout.gaps_path(log), layout.artifacts_path(log))


def _move_aside(home: Home, paths: list[Path]) -> Path | None:
    aside = home.path / time.strftime(f"before-restore-%Y%m%d-%H%M%S-{os.getpid()}")
    for path in filter(os.path.lexists, paths):
        target = aside / path.relative_to(home.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside if aside.exists() else None
