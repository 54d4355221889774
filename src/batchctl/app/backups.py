"""Copies the database while it is served, and puts such a copy back."""

import asyncio
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from batchctl import units
from batchctl.app import tenancy
from batchctl.core import control
from batchctl.core.errors import CannotServe, Exhausted
from batchctl.core.state import State
from batchctl.core.states import JobState
from batchctl.engines.local.handle import RunnerHandle
from batchctl.home import Home
from batchctl.store import connections, schema
from batchctl.store.store import Store, StoreError

_PIECE_SIZE = 1024 * 1024


class Backups:
    def __init__(self, home: Home, disk_floor: int) -> None:
        self._home = home
        self._disk_floor = disk_floor
        for leftover in home.path.glob(f"{home.database.name}.copy-*"):
            leftover.unlink()

    async def read(self) -> AsyncIterator[bytes]:
        with await asyncio.to_thread(self._copy) as file:
            while data := await asyncio.to_thread(file.read, _PIECE_SIZE):
                yield data

    def _copy(self) -> BinaryIO:
        """The copy has no name, so its space comes back however the call ends."""
        database = self._home.database
        needed = database.stat().st_size + self._disk_floor
        if shutil.disk_usage(database).free < needed:
            raise Exhausted(f"a backup needs {units.size(needed)} free on the server's disk. Make room there.")
        copy = database.with_name(f"{database.name}.copy-{secrets.token_hex(6)}")
        try:
            connections.copy(database, copy)
            return open(copy, "rb")
        except sqlite3.Error as error:
            raise Exhausted(f"the server cannot copy its database: {error}. Make room on its disk.") from error
        finally:
            copy.unlink(missing_ok=True)


def restore(home: Home, backup: Path) -> tuple[list[int], Path | None]:
    """Makes `backup` the home's database. Returns the jobs that it held, and where what it replaced lies now.

    Unfinished jobs are held, as their tasks may have run since the backup was made.
    """
    os.umask(0o077)
    schema.check(backup, thoroughly=True)
    tenancy.occupy(home)
    if RunnerHandle.any_alive(home.runners):
        raise CannotServe(f"tasks of {home.path} are running. Wait for them, or end them with `batchctl stop --kill`.")
    new = schema.unfinished(home.database)
    shutil.copyfile(backup, new)
    with closing(Store(new)) as store:
        store.housekeeper.skip_ahead(*_last_numbers(home))
        held = _hold_unfinished(store)
    aside = _move_aside(home)
    schema.put_in_place(new, home.database)
    return held, aside


def _last_numbers(home: Home) -> tuple[int, int]:
    """The last job id and event sequence that the home is known to have given out."""
    last_job_id = max((int(log.name) for log in home.logs.glob("*") if log.name.isdecimal()), default=0)
    if home.database.exists():
        with suppress(CannotServe, StoreError), closing(Store(home.database)) as store:
            return max(last_job_id, store.reader.live_records().last_job_id), store.stock.last_sequence()
    return last_job_id, 0


def _hold_unfinished(store: Store) -> list[int]:
    state = State({}, store.reader.live_records())
    jobs = [live.job for live in state.live.values()]
    unheld = [job for job in jobs if job.state is not JobState.CREATED and not job.is_stopping and not job.policy.held]
    for job in unheld:
        control.on_hold(state, job, time.time())
    store.writer.commit(state.take_decision())
    return [job.id for job in unheld]


def _move_aside(home: Home) -> Path | None:
    """The journals go too. They have forgotten what was stored since, and would "prove" it unstarted."""
    database = home.database
    paths = (database.with_name(f"{database.name}-wal"), database.with_name(f"{database.name}-shm"), database)
    replaced = [path for path in (home.runners, *paths) if path.exists()]
    if not replaced:
        return None
    aside = home.path / time.strftime(f"before-restore-%Y%m%d-%H%M%S-{os.getpid()}")
    aside.mkdir()
    for path in replaced:
        path.rename(aside / path.name)
    return aside
