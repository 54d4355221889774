"""Makes a backup of a home while its server runs, as a stream of bytes. `backup_format` says what is in one."""

import asyncio
import secrets
import shutil
import sqlite3
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import BinaryIO

from batchctl import units
from batchctl.app.files.blobs import Blobs
from batchctl.app.maintenance import backup_format
from batchctl.data.log_store import LogStore
from batchctl.errors import Exhausted
from batchctl.home import Home
from batchctl.store import connections


class Backups:
    def __init__(self, home: Home, home_id: str, logs: LogStore, blobs: Blobs, disk_floor: int) -> None:
        self._logs = logs
        self._blobs = blobs
        self._under_way: set[asyncio.Event] = set()  # Each is set when its backup ends.
        self._home = home
        self._disk_floor = disk_floor
        self._copying = asyncio.Lock()  # Each copy checks the free space that the one before has left.
        for leftover in home.path.glob(f"{home.database.name}.copy-*"):
            leftover.unlink()
        if recorded_id(home) != home_id:
            with suppress(OSError):  # A full disk must not keep the server from starting.
                home.identity.write_text(home_id)

    async def read(self, *, with_logs: bool) -> AsyncIterator[bytes]:
        """The database is copied first, so the backup has at least the logs that this copy knows of."""
        ended = asyncio.Event()
        self._under_way.add(ended)
        try:
            async with self._copying:
                database = await asyncio.to_thread(self._copy_database)
            blobs = self._blobs.for_backup(with_artifacts=with_logs)
            pieces = backup_format.pack(database, self._home, blobs, self._logs if with_logs else None)
            while data := await asyncio.to_thread(next, pieces, b""):
                yield data
        finally:
            self._under_way.remove(ended)
            ended.set()

    async def wait_for_all(self) -> None:
        """Returns when the backups that are under way now have ended."""
        for ended in list(self._under_way):
            await ended.wait()

    def _copy_database(self) -> BinaryIO:
        """The copy has no name, so its space comes back however the call ends."""
        database = self._home.database
        needed = database.stat().st_size + self._disk_floor
        if shutil.disk_usage(database).free < needed:
            raise Exhausted(f"a backup needs {units.size(needed)} free on the server's disk. Free some space there.")
        copy = database.with_name(f"{database.name}.copy-{secrets.token_hex(6)}")
        try:
            connections.copy(database, copy)
            return open(copy, "rb")
        except sqlite3.Error as error:
            raise Exhausted(f"the server cannot copy its database: {error}. Free some space on its disk.") from error
        finally:
            copy.unlink(missing_ok=True)


def recorded_id(home: Home) -> str | None:
    """The id of the database that was last served here."""
    return home.identity.read_text(errors="replace") if home.identity.exists() else None
