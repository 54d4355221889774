"""Copies the database while it is served."""

import asyncio
import secrets
import shutil
import sqlite3
from collections.abc import AsyncIterator
from typing import BinaryIO

from batchctl import units
from batchctl.core.errors import Exhausted
from batchctl.home import Home
from batchctl.store import connections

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
