"""`backup`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import click

from batchctl import units
from batchctl.cli.arguments.signatures import Argument
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.client.errors import InvalidRequest
from batchctl.client.wire.transports import iterate
from batchctl.home import APPLICATION_ID, Home
from batchctl.v1.admin_service_pb2 import BackupRequest

_FILE = click.Path(dir_okay=False, path_type=Path)
_APPLICATION_ID_IN_HEADER = slice(68, 72)


def backup(file: Annotated[Path, Argument("FILE", parser=_FILE, help="Where to put it.")]) -> None:
    """Copy the database while it is served. The copy holds the secrets of its jobs, and no logs."""
    _check_replaceable(file)
    with CommandClient() as client, tempfile.TemporaryDirectory(prefix=".batchctl-", dir=file.parent) as scratch:
        unfinished = Path(scratch, file.name)
        unfinished.touch(0o600)
        with open(unfinished, "wb") as copy:
            for piece in iterate(client.connection.download(lambda stubs: stubs.admin.Backup, BackupRequest())):
                copy.write(piece.data)
            copy.flush()
            os.fsync(copy.fileno())
        unfinished.replace(file)
    say(f"saved {units.size(file.stat().st_size)} to {file}")


def _check_replaceable(file: Path) -> None:
    if not file.parent.is_dir():
        raise InvalidRequest(f"there is no directory {file.parent}. Make it, or choose another place.")
    if not os.access(file.parent, os.W_OK):
        raise InvalidRequest(f"the directory {file.parent} cannot be written. Choose another place.")
    if file == (home := Home(file.parent)).database and home.server_lock.exists():
        raise InvalidRequest(f"{file} is the database of a home. Choose another name.")
    if file.exists() and not (file.is_file() and _is_ours_or_empty(file)):
        raise InvalidRequest(f"{file} exists, and is no earlier backup. Choose another name.")


def _is_ours_or_empty(file: Path) -> bool:
    with open(file, "rb") as opened:
        header = opened.read(_APPLICATION_ID_IN_HEADER.stop)
    return not header or int.from_bytes(header[_APPLICATION_ID_IN_HEADER]) == APPLICATION_ID
