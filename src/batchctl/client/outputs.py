"""Brings back the outputs that a server has stored for a job. Each file is saved whole, and never through a link."""

import hashlib
import os
import stat
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from batchctl import provenance, units
from batchctl.client import blobs
from batchctl.client.artifacts import PathConflict, Target
from batchctl.client.errors import BatchctlError, InvalidRequest, Unavailable
from batchctl.client.submitting.inheritance import absolute
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.ostext import from_wire
from batchctl.provenance import Provenance
from batchctl.v1 import blob_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.v1.job_pb2 import Job


class Saved(NamedTuple):
    path: Path
    is_new: bool  # Otherwise it was there already.


def listed(connection: Connection, job_id: int, *, follow: bool) -> AsyncGenerator[pb.Output, None]:
    async def outputs(request: pb.WatchOutputsRequest) -> AsyncGenerator[pb.Output, None]:
        async with aclosing(connection.stream(lambda stubs: stubs.blobs.WatchOutputs, request, follow=follow)) as pages:
            async for page in pages:
                for output in page.outputs:
                    request.after_sequence = output.sequence
                    yield output

    return outputs(pb.WatchOutputsRequest(job_id=job_id, follow=follow))


async def directory_for(connection: Connection, job: Job, given: str | os.PathLike[str] | None) -> Path:
    """Default: where the job's submitter wanted them. Somebody else's job does not get to choose that."""
    output_dir = from_wire(job.spec.output_dir)
    if not output_dir:
        raise InvalidRequest(f"job {job.job_id} has no outputs. Give it `output_dir`.", mentions=["output_dir"])
    if not job.spec.store_outputs:
        if (given is None or absolute(given) == output_dir) and await connection.is_local():
            return Path(output_dir)
        problem = f"job {job.job_id} writes its outputs straight into {quoted(output_dir)} on the server's machine."
        raise InvalidRequest(f"{problem} Copy them from there.")
    if given is not None:
        return Path(given)
    server = await connection.call(lambda stubs: stubs.admin.GetServer, GetServerRequest())
    if server.user != job.user or not os.path.isabs(output_dir):
        raise InvalidRequest(f"job {job.job_id} does not say where you want its outputs. Name a directory.")
    return Path(output_dir)


async def download(
    connection: Connection,
    job: Job,
    directory: Path,
    *,
    follow: bool,
    overwrite: bool | Literal["all but inputs"],
    on_progress: blobs.OnProgress | None = None,
) -> AsyncGenerator[Saved, None]:
    """Yields each file and link once it is in place. A conflict does not stop the others, and is raised at the end."""
    saver = _Saver(connection, job, on_progress)
    first_conflict, blocked = None, 0
    async with aclosing(listed(connection, job.job_id, follow=follow)) as found:
        async for output in found:
            path = from_wire(output.path)
            replaces = overwrite is True or (bool(overwrite) and not _may_be_input(job, directory, path))
            target = Target(directory, path, replaces)
            try:
                is_new = await saver.save(output, target)
            except PathConflict as conflict:
                first_conflict, blocked = first_conflict or conflict, blocked + 1
            except OSError as error:
                raise BatchctlError(f"cannot save {quoted(str(target.path))}: {error.strerror}.") from error
            else:
                if not stat.S_ISDIR(output.mode):
                    yield Saved(target.path, is_new)
            finally:
                target.close()
    if blocked:
        advice = f"or choose another directory, with `batchctl download {job.job_id} --outputs DIR`"
        raise InvalidRequest(f"did not save {units.count(blocked, 'output')}. {first_conflict}, {advice}.")


def _may_be_input(job: Job, directory: Path, path: str) -> bool:
    """As on a node, all that lies beside the inputs counts, except earlier outputs."""
    root, place = Path(os.path.realpath(from_wire(job.spec.input_root))), os.path.join(directory, path)
    real = Path(os.path.realpath(directory))
    is_set_aside = real != root and real.is_relative_to(root)
    is_beside = bool(job.spec.input_root) and (real / path).is_relative_to(root) and not is_set_aside
    return is_beside and not provenance.read(place)


class _Saver:
    def __init__(self, connection: Connection, job: Job, on_progress: blobs.OnProgress | None) -> None:
        self._connection, self._job, self._on_progress = connection, job, on_progress
        self._run = hashlib.blake2b(job.create_time.SerializeToString(), digest_size=6).hexdigest()
        self._files = self._bytes = 0

    async def save(self, output: pb.Output, target: Target) -> bool:
        """Returns False if it was there already."""
        offload = self._connection.transport.offload
        if stat.S_ISLNK(output.mode):
            return await offload(partial(target.link, from_wire(output.link_target)))
        if stat.S_ISDIR(output.mode):
            await offload(target.make_directory)
        elif await offload(partial(target.begin, output.size, output.sha256, output.mode & 0o777, resumes=True)):
            await self._fill(output, target)
            await offload(target.finish)
            self._files += 1
            self._report(0)
        else:
            return False
        await offload(partial(self._mark, output, target))
        return True

    async def _fill(self, output: pb.Output, target: Target) -> None:
        offload = self._connection.transport.offload
        offset, checksum = await offload(target.beginning)
        request = pb.ReadBlobRequest(sha256=output.sha256, offset=offset, job_id=self._job.job_id)
        try:
            async with aclosing(blobs.read(self._connection, request, checksum)) as pieces:
                async for data in pieces:
                    await offload(partial(target.write, data))
                    self._report(len(data))
        except (Unavailable, KeyboardInterrupt):
            target.keep_beginning()
            raise

    def _mark(self, output: pb.Output, target: Target) -> None:
        """By this `skip_existing` finds the outputs of an input, whatever their names."""
        own = from_wire(output.task_output)
        if os.path.dirname(from_wire(output.path)) == os.path.dirname(own) and provenance.is_supported(
            str(target.path)
        ):
            origin = Provenance(self._run, output.task_index, provenance.source_of(own), output.part_count)
            with suppress(OSError):
                provenance.write(str(target.path), origin)

    def _report(self, size: int) -> None:
        self._bytes += size
        if self._on_progress:
            self._on_progress(blobs.Progress(self._files, self._bytes, None))
