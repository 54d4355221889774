"""The commands `backup` and `restore`."""

import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click

from batchctl import durable, units
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.commands.serve import HomeOption
from batchctl.cli.display.output import say
from batchctl.client.errors import InvalidRequest
from batchctl.client.wire.transports import iterate_blocking
from batchctl.home import APPLICATION_ID, Home
from batchctl.provenance import SCRATCH_PREFIX
from batchctl.v1.admin_service_pb2 import BackupRequest

if TYPE_CHECKING:
    from batchctl.app.maintenance.restore import Unfinished

_FILE = click.Path(dir_okay=False, path_type=Path)
_BACKUP = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_IDS_SHOWN = 20
_APPLICATION_ID_IN_HEADER = slice(68, 72)


def backup(
    file: Annotated[Path, Argument("FILE", parser=_FILE, help="The tar file to write.")],
    no_logs: Annotated[bool, Option("--no-logs", help="Leave out the logs and artifacts.")] = False,
) -> None:
    """Save the database, logs and artifacts in one tar file.

    The server keeps running. The file contains the jobs' secrets, so keep it private.
    """
    _check_replaceable(file)
    request = BackupRequest(no_logs=no_logs)
    with CommandClient() as client, tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=file.parent) as scratch:
        unfinished = Path(scratch, file.name)
        unfinished.touch(0o600)
        with open(unfinished, "wb") as copy:
            for piece in iterate_blocking(client.connection.download(lambda stubs: stubs.admin.Backup, request)):
                copy.write(piece.data)
            durable.flush(copy)
        durable.rename(unfinished, file)
    say(f"saved {units.size(file.stat().st_size)} to {file}")


def restore(
    backup: Annotated[Path, Argument("FILE", parser=_BACKUP, help="A file from `batchctl backup`.")],
    home: HomeOption = None,
) -> None:
    """Replace the server's state with a backup. The server must be stopped."""
    from batchctl.app.maintenance import restore  # The server's code takes long to load.

    if not backup.is_file():
        raise InvalidRequest(f"{backup} is not a plain file. Save the backup to one first.")
    place = Home.locate(home)
    restored = restore.restore(place, backup)
    say(f"restored {place.path}" + (f". The previous contents are in {restored.aside}" if restored.aside else ""))
    if not restored.has_logs:
        say("the backup has no logs or artifacts, so its jobs have only those that were in this home.")
    if restored.revoked_tokens:
        say(f"these tokens were revoked since the backup, and stay so: {', '.join(restored.revoked_tokens)}")
    say(f"the next job will have the id {restored.next_job_id}.")
    _report(restored.unfinished)


def _report(unfinished: "Unfinished") -> None:
    if lost := unfinished.lost_attempts:
        say(f"lost {units.count(lost, 'attempt')} that had not ended when the backup was made.")
    if unfinished.ended:
        say(f"ended {_listed(unfinished.ended, 'job')} that cannot go on. `batchctl why ID` says why.")
    if paused := unfinished.paused_schedules:
        which = units.count(len(paused), "schedule")
        say(f"paused {which}, which may have fired since the backup. `batchctl schedule resume NAME` resumes one.")
    if held := unfinished.held:
        # --all would also release the jobs that somebody had held on purpose.
        which = " ".join(map(str, held)) if unfinished.held_before else "--all"
        jobs = _listed(held, "unfinished job")
        say(f"held {jobs}, whose tasks may have run since the backup. `batchctl release {which}` lets them go on.")


def _listed(job_ids: list[int], noun: str) -> str:
    ids = ", ".join(map(str, job_ids[:_IDS_SHOWN])) + (", ..." if len(job_ids) > _IDS_SHOWN else "")
    return f"{units.count(len(job_ids), noun)} ({ids})"


def _check_replaceable(file: Path) -> None:
    if not file.parent.is_dir():
        raise InvalidRequest(f"there is no directory {file.parent}. Make it, or choose another place.")
    if not os.access(file.parent, os.W_OK):
        raise InvalidRequest(f"the directory {file.parent} cannot be written. Choose another place.")
    home = Home(file.parent)
    if file == home.database and home.server_lock.exists():
        raise InvalidRequest(f"{file} is the database of a home. Choose another name.")
    if file.exists() and not (file.is_file() and _is_ours_or_empty(file)):
        raise InvalidRequest(f"{file} exists, and is not an earlier backup. Choose another name.")


def _is_ours_or_empty(file: Path) -> bool:
    """A backup is a tar file that starts with our database. One from an older version is the database alone."""
    with open(file, "rb") as opened:
        first = None
        with suppress(tarfile.TarError), tarfile.open(fileobj=opened, mode="r:") as tar:
            first = tar.next()
        opened.seek(first.offset_data if first else 0)
        header = opened.read(_APPLICATION_ID_IN_HEADER.stop)
    return not header or int.from_bytes(header[_APPLICATION_ID_IN_HEADER]) == APPLICATION_ID
