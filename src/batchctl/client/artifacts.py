"""Lists, reads and downloads the artifacts of a job."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from batchctl import units
from batchctl.client import calls, logger
from batchctl.client.errors import BatchctlError, InvalidRequest
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.v1 import artifact_service_pb2 as pb
from batchctl.v1.job_service_pb2 import GetJobRequest
from batchctl.wire_text import from_wire

if TYPE_CHECKING:
    from batchctl.client.saving import Target

_MOST_WARNINGS = 25


def pages(connection: Connection, request: pb.ListArtifactsRequest) -> AsyncGenerator[pb.ListArtifactsResponse, None]:
    return calls.pages(connection, lambda stubs: stubs.artifacts.ListArtifacts, request)


async def listed(connection: Connection, request: pb.ListArtifactsRequest) -> AsyncGenerator[pb.Artifact, None]:
    """Yields the artifacts. It logs only the first warnings, as every task of a large array may have the same."""
    count = 0
    async with aclosing(pages(connection, request)) as found:
        async for page in found:
            for warning in page.warnings[: max(_MOST_WARNINGS - count, 0)]:
                logger.warning("task %s, attempt %s: %s", warning.task_index, warning.attempt, warning.message)
            count += len(page.warnings)
            for artifact in page.artifacts:
                yield artifact
    if count > _MOST_WARNINGS:
        rest = units.count(count - _MOST_WARNINGS, "more warning")
        logger.warning("and %s, which `batchctl download %s --list --json` shows", rest, request.job_id)


def request_for(artifact: pb.Artifact) -> pb.ReadArtifactRequest:
    return pb.ReadArtifactRequest(
        job_id=artifact.job_id, task_index=artifact.task_index, attempt=artifact.attempt, path=artifact.path
    )


async def read(connection: Connection, request: pb.ReadArtifactRequest) -> AsyncGenerator[bytes, None]:
    """Resumes a broken stream, and verifies the checksum at the end."""
    expected, checksum = None, hashlib.sha256()
    stream = connection.stream(lambda stubs: stubs.artifacts.ReadArtifact, request, follow=False)
    async with aclosing(stream) as pieces:
        async for piece in pieces:
            if expected is None:
                expected, request.attempt = piece.artifact.sha256, piece.artifact.attempt
            request.offset += len(piece.data)
            checksum.update(piece.data)
            if piece.data:
                yield piece.data
    if checksum.hexdigest() != expected:
        name = f"{quoted(from_wire(request.path))} of job {request.job_id}"
        raise BatchctlError(f"the artifact {name} does not match its checksum, so it is damaged. Run the task again.")


async def download(
    connection: Connection, request: pb.ListArtifactsRequest, directory: Path, overwrite: bool
) -> AsyncGenerator[Path, None]:
    """Yields each file once it is in place. A conflict does not stop the others, and is raised at the end."""
    from batchctl.client.saving import PathConflict, Target  # Most commands do not need it.

    job = (await connection.call(lambda stubs: stubs.jobs.GetJob, GetJobRequest(job_id=request.job_id))).job
    is_array = job.spec.task_count > 1  # as first submitted, so that a retry's files join those of its original
    first_conflict = None
    blocked = 0
    async with aclosing(listed(connection, request)) as found:
        async for artifact in found:
            path = from_wire(artifact.path)
            target = Target(directory, f"{artifact.task_index}/{path}" if is_array else path, overwrite)
            try:
                await _save(connection, artifact, target)
            except PathConflict as conflict:
                first_conflict = first_conflict or conflict
                blocked += 1
            else:
                yield target.path
    if blocked:
        raise InvalidRequest(
            f"did not save {units.count(blocked, 'artifact')}. {first_conflict}, or choose another directory."
        )


async def _save(connection: Connection, artifact: pb.Artifact, target: "Target") -> None:
    offload = connection.transport.offload
    mode = 0o777 if artifact.executable else 0o666
    try:
        if await offload(partial(target.begin, artifact.size, artifact.sha256, mode)):
            async with aclosing(read(connection, request_for(artifact))) as pieces:
                async for data in pieces:
                    await offload(partial(target.write, data))
            await offload(target.finish)
    except OSError as error:
        raise BatchctlError(f"cannot save {quoted(str(target.path))}: {error.strerror}.") from error
    finally:
        target.close()
