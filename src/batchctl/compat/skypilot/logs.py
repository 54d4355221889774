"""Gives SkyPilot's clients a job's log: as text for TailLogs, and as a file or a link where they look for one."""

import asyncio
import codecs
import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from batchctl import os_users
from batchctl.api.auth import Call
from batchctl.api.middleware import metadata_of
from batchctl.app.app import App
from batchctl.app.jobs.logs import LogQuery
from batchctl.core.model.records import AttemptId, Job
from batchctl.data.log_files import Piece
from batchctl.errors import Invalid, WrongState, quoted
from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.runner import files, logwriter
from batchctl.spec import checks
from batchctl.spec.spec import JobSpec

_CHUNK_BYTES = 64 * 1024
_MOST_LOGS_COPIED = 1000  # of one job. Each takes a block of the disk.

# SkyPilot's messages have no field for resuming, so a caller resumes with metadata: how many bytes of `log_line` it has
# received, and where they began. The last lines of a log move as it grows, so a call with `tail` is told where.
_RECEIVED, _START = "batchctl-received-bytes", "batchctl-log-start"


async def tail(request: pb.TailLogsRequest, job_id: int, call: Call, app: App) -> AsyncIterator[str]:
    """The text for TailLogs. A caller who resumes does not get again what it has received."""
    query, to_skip = _resume(_query_from(request, job_id), metadata_of(call.context))

    async def pieces() -> AsyncIterator[Piece]:
        must_send_start = bool(request.tail or request.tail_offset)
        async for attempt, piece in app.logs.read(query):
            if must_send_start:
                must_send_start = False
                await call.context.send_initial_metadata([(_START, f"{attempt}:{piece.offset}")])
            yield piece

    async for text, gap_length in _text_of(pieces()):
        if not to_skip:
            yield text
        elif gap_length:
            # The caller may have received these bytes before they were dropped. In doubt, repeat text and lose none.
            if gap_length > to_skip:
                yield text
            to_skip = max(to_skip - gap_length, 0)
        else:
            data = text.encode()
            if rest := data[to_skip:].decode(errors="ignore"):
                yield rest
            to_skip = max(to_skip - len(data), 0)


def _resume(query: LogQuery, metadata: dict[str, str]) -> tuple[LogQuery, int]:
    """The query that starts where the caller's first call did, and how many bytes the caller has received."""
    received = metadata.get(_RECEIVED, "0")
    if not re.fullmatch(r"[0-9]{1,18}", received):
        raise Invalid(_RECEIVED, f"{quoted(received)} is not a whole number. Give the bytes of `log_line` so far.")
    if start := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,18})", metadata.get(_START, "")):
        query = replace(query, attempt=int(start[1]), offset=int(start[2]), last_lines=None)
    elif _START in metadata or (int(received) and query.attempt is None):
        raise Invalid(_START, "must be what the first call sent in its initial metadata, to resume with `tail`.")
    return query, int(received)


def _query_from(request: pb.TailLogsRequest, job_id: int) -> LogQuery:
    checks.check_not_negative("tail", request.tail)
    checks.check_not_negative("tail_offset", request.tail_offset)
    return LogQuery(
        job_id,
        attempt=None if request.tail or request.tail_offset else 0,
        last_lines=request.tail or None,
        skip_lines=request.tail_offset,
        follow=request.follow,
        through_retries=True,
    )


async def _text_of(pieces: AsyncIterator[Piece]) -> AsyncIterator[tuple[str, int]]:
    """A character that is split between pieces stays whole, and invalid UTF-8 becomes U+FFFD.

    The note in place of a gap comes with the length of the gap or of itself, whichever is more. Other text has 0.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for piece in pieces:
        if piece.dropped:
            note = f"{decoder.decode(b'', final=True)}\n[batchctl: {piece.dropped:,} bytes were not kept]\n"
            yield note, max(piece.dropped, len(note.encode()))
        for chunk in _chunks(decoder.decode(piece.data)):
            yield chunk, 0
    if rest := decoder.decode(b"", final=True):
        yield rest, 0


def _chunks(text: str) -> list[str]:
    """Cuts text into messages. That must follow decoding, since U+FFFD takes three bytes in place of one."""
    if text.isascii() and 0 < len(text) <= _CHUNK_BYTES:  # `isascii` takes constant time.
        return [text]
    chunks, data, start = [], text.encode(), 0
    while start < len(data):
        chunk, length = codecs.utf_8_decode(data[start : start + _CHUNK_BYTES], "strict", False)
        start += length
        chunks.append(chunk)
    return chunks


async def fill_directories(jobs: Iterable[Job], app: App) -> None:
    """Copies the small logs of ended attempts into their jobs' directories, while the disk has space for it."""

    def fill(job_id: int) -> None:
        for attempt in app.store.reader.attempts_after(AttemptId(job_id, -1, 0), _MOST_LOGS_COPIED, one_task=False):
            if attempt.log_segment and has_space():
                app.log_store.copy_into_file(attempt.id, attempt.log_segment)

    def has_space() -> bool:
        disk = os.statvfs(app.log_store.segments.directory)
        return not disk.f_blocks or disk.f_bavail * disk.f_frsize > logwriter.reserve(disk, app.settings.min_free_disk)

    for job in jobs:
        with suppress(OSError, WrongState):
            # Another OS user cannot enter the home, and may have left links in the directory.
            if not os_users.other(job.os_user):
                await asyncio.to_thread(fill, job.id)


def with_log_copy(spec: JobSpec, directory: str | None, job: Job, app: App) -> JobSpec:
    """Another OS user could not follow a link into the home, so their job adds its output to a file in `directory`."""
    if not directory or directory == str(app.log_store.job_directory(job.id)) or not os_users.other(job.os_user):
        return spec
    copy = f"{directory.replace('$', '$$')}/run.log"
    if spec.stdout_file not in ("", copy):
        raise Invalid("remote_log_dir", "says where the output goes, and so does the spec's stdout_file. Give one.")
    return replace(spec, stdout_file=copy, append_files=True)


async def prepare_directory(directory: str | None, job: Job, app: App) -> list[str]:
    """Makes `directory` exist, with the job's `run.log` unless it is the job's own. Returns warnings."""
    if directory is None or job.state.is_final:
        return []
    own = app.log_store.job_directory(job.id)
    own.mkdir(parents=True, exist_ok=True)
    if directory == str(own):
        return []
    log = Path(app.log_store.path_for_writing((job.id, 0, 0)))
    if not os_users.other(job.os_user):  # In a thread, as the directory may be on a slow file system.
        return await asyncio.to_thread(_link, log, directory, own.parent)
    try:
        await os_users.call_as(job.os_user, files.create, os.path.join(directory, log.name))
    except OSError as error:
        raise Invalid("remote_log_dir", f"cannot write the log in {quoted(directory)}: {error.strerror}.") from error
    return []


def _link(log: Path, directory: str, logs: Path) -> list[str]:
    link = Path(os.path.realpath(directory), log.name)
    if link == log.resolve():
        return []
    if link.is_relative_to(logs.parent.resolve()):
        raise Invalid("remote_log_dir", "lies in the server's home. Give AddJob's log_dir, or a directory outside.")
    log.touch(0o600)  # A task that prints nothing would leave the link dangling.
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink() and link.readlink().is_relative_to(logs):
            link.unlink(missing_ok=True)
        if os.path.lexists(link):
            return [f"remote_log_dir: its run.log exists and was left as it is. The log is {log}"]
        link.symlink_to(log)
    except OSError as error:
        raise Invalid("remote_log_dir", f"cannot link the log into {quoted(directory)}: {error.strerror}.") from error
    return []
