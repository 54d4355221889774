"""Downloads the outputs that a server has stored for a job. Each file is saved whole, and never through a link."""

import hashlib
import os
import stat
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from batchctl import buckets, provenance, trees, units
from batchctl.client import blobs, calls
from batchctl.client.errors import BatchctlError, InvalidRequest, NotFound
from batchctl.client.saving import PathConflict, Target
from batchctl.client.wire.connection import Connection
from batchctl.errors import quoted
from batchctl.provenance import SCRATCH_PREFIX, Provenance
from batchctl.v1 import blob_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.v1.job_pb2 import Job
from batchctl.wire_text import from_wire, to_wire

Overwrite = bool | Literal["all but inputs"]
_SMALL = 64 * 1024  # Outputs up to this size are fetched together, or each would wait for a round trip.


class Saved(NamedTuple):
    path: Path
    is_new: bool  # Otherwise it was there already.


async def pages(connection: Connection, job_id: int, *, follow: bool) -> AsyncGenerator[Sequence[pb.Output], None]:
    request = pb.WatchOutputsRequest(job_id=job_id, follow=follow)
    async with aclosing(connection.stream(lambda stubs: stubs.blobs.WatchOutputs, request, follow=follow)) as replies:
        async for reply in replies:
            request.after_sequence = reply.outputs[-1].sequence
            yield reply.outputs


async def directory_for(connection: Connection, job: Job, given: str | os.PathLike[str] | None) -> Path:
    """Where to save the outputs: `given`, or else the job's `output_dir`, but only if the job is our own."""
    output_dir = from_wire(job.spec.output_dir)
    if not output_dir:
        raise InvalidRequest(f"job {job.job_id} has no outputs, as it was submitted without an output directory.")
    if buckets.is_url(output_dir):
        raise InvalidRequest(f"job {job.job_id} puts its outputs in {quoted(output_dir)}. Copy them from there.")
    if not job.spec.store_outputs:
        if os.path.isabs(output_dir) and await connection.is_local():
            return Path(output_dir if given is None else given)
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
    overwrite: Overwrite,
    on_progress: blobs.OnProgress | None = None,
) -> AsyncGenerator[Saved, None]:
    """Yields each file and link once it is in place. A conflict does not stop the others, and is raised at the end."""
    saver = _Saver(connection, job, directory, overwrite, on_progress)
    first_conflict = None
    blocked = 0
    async with aclosing(saver.outputs(follow)) as found:
        async for output in found:
            try:
                saved = await saver.save(output)
            except PathConflict as conflict:
                first_conflict = first_conflict or conflict
                blocked += 1
            else:
                if not stat.S_ISDIR(output.mode):
                    yield saved
    if blocked:
        advice = f"or choose another directory, with `batchctl download {job.job_id} --outputs DIR`"
        raise InvalidRequest(f"did not save {units.count(blocked, 'output')}. {first_conflict}, {advice}.")


class _Saver:
    """Saves the outputs of one job: from the server's blobs, or by copying them if they are on this machine."""

    def __init__(
        self,
        connection: Connection,
        job: Job,
        directory: Path,
        overwrite: Overwrite,
        on_progress: blobs.OnProgress | None,
    ) -> None:
        self._connection = connection
        self._job = job
        self._directory = directory
        self._overwrite = overwrite
        self._on_progress = on_progress
        self._offload = connection.transport.offload
        self._run = hashlib.blake2b(job.create_time.SerializeToString(), digest_size=6).hexdigest()
        self._fetched: dict[str, bytes] = {}  # the small files of the present page, by hash
        self._files = self._bytes = 0

    async def outputs(self, follow: bool) -> AsyncGenerator[pb.Output, None]:
        if not self._job.spec.store_outputs:
            if follow:
                await calls.wait(self._connection, self._job.job_id, None)
            found = _in_place(from_wire(self._job.spec.output_dir), self._directory)
            while output := await self._offload(partial(next, found, None)):
                yield output
            return
        async with aclosing(pages(self._connection, self._job.job_id, follow=follow)) as stored:
            async for page in stored:
                self._fetched = {}
                if sizes := await self._offload(partial(self._small_and_missing, page)):
                    with suppress(NotFound, blobs.Damaged):  # They are then read one by one, up to the bad one.
                        self._fetched = await blobs.read_together(self._connection, self._job.job_id, sizes)
                for output in page:
                    yield output

    async def save(self, output: pb.Output) -> Saved:
        path = from_wire(output.path)
        replaces = not self._may_be_input(path) if self._overwrite == "all but inputs" else self._overwrite
        with closing(Target(self._directory, path, replaces)) as target:
            try:
                is_new = await self._write(output, target)
            except OSError as error:
                problem = f"cannot save {quoted(str(target.path))}: {error.strerror}."
                raise BatchctlError(f"{problem} Try `batchctl download {self._job.job_id} --outputs DIR`.") from error
        return Saved(target.path, is_new)

    async def _write(self, output: pb.Output, target: Target) -> bool:
        """Returns False if it was there already."""
        if stat.S_ISLNK(output.mode):
            return await self._offload(partial(target.link, from_wire(output.link_target)))
        if stat.S_ISDIR(output.mode):
            await self._offload(target.make_directory)
            await self._offload(partial(self._mark, output, target.path))
            return True
        resumes = output.size > _SMALL and self._job.spec.store_outputs
        if not await self._offload(partial(target.begin, output.size, output.sha256, output.mode & 0o777, resumes)):
            return False
        if not self._job.spec.store_outputs:
            source = from_wire(f"{self._job.spec.output_dir}/{output.path}")
            await self._offload(partial(self._append, target, trees.pieces_of(source, 0, output.size)))
        elif output.sha256 in self._fetched:
            await self._offload(partial(self._append, target, [self._fetched[output.sha256]]))
        else:
            await self._fetch(output, target)
        # Once it is finished it may be read-only, and then it cannot be marked.
        await self._offload(partial(self._mark, output, target.unfinished_path))
        await self._offload(target.finish)
        self._files += 1
        self._report()
        return True

    async def _fetch(self, output: pb.Output, target: Target) -> None:
        offset, checksum = await self._offload(target.beginning)
        request = pb.ReadBlobRequest(sha256=output.sha256, offset=offset, job_id=self._job.job_id)
        try:
            async with aclosing(blobs.read(self._connection, request, checksum)) as pieces:
                async for data in pieces:
                    await self._offload(partial(self._append, target, [data]))
        except (blobs.Damaged, InvalidRequest, NotFound):
            target.keeps_beginning = False
            raise

    def _append(self, target: Target, pieces: Iterable[bytes]) -> None:
        for data in pieces:
            target.write(data)
            self._bytes += len(data)
            self._report()

    def _small_and_missing(self, page: Sequence[pb.Output]) -> dict[str, int]:
        """The sizes of the small files that are to be fetched, by hash: all if we overwrite, and else the missing."""
        small = (one for one in page if stat.S_ISREG(one.mode) and one.size <= _SMALL)
        return {
            one.sha256: one.size
            for one in small
            if self._overwrite or not os.path.lexists(self._directory / from_wire(one.path))
        }

    def _may_be_input(self, path: str) -> bool:
        """Whether a file may be one of the user's inputs: it lies below their root, and no job has written it."""
        if not self._job.spec.input_root:
            return False
        root, real = Path(from_wire(self._job.spec.input_root)).resolve(), self._directory.resolve()
        is_set_aside = real != root and real.is_relative_to(root)
        return (real / path).is_relative_to(root) and not is_set_aside and not provenance.read(str(real / path))

    def _mark(self, output: pb.Output, place: Path) -> None:
        """Records which task made the file, so that a later job can tell it from the user's own and skip its input."""
        own = from_wire(output.task_output)
        if own and provenance.is_supported(str(place)):
            is_part = os.path.dirname(from_wire(output.path)) == os.path.dirname(own)
            parts = output.part_count if is_part else 0
            origin = Provenance(self._run, output.task_index, provenance.source_of(own), parts)
            with suppress(OSError):
                provenance.write(str(place), origin)

    def _report(self) -> None:
        if self._on_progress:
            self._on_progress(blobs.Progress(self._files, self._bytes, None))


def _in_place(output_dir: str, destination: Path) -> Iterator[pb.Output]:
    """All that is in the output directory of a job on this machine, except the destination of its copy."""
    inner = os.fsencode(os.path.relpath(os.path.realpath(destination), os.path.realpath(output_dir)) + "/")

    def keeps(path: bytes) -> bool:
        return path != inner and not os.path.basename(os.fsdecode(path).rstrip("/")).startswith(SCRATCH_PREFIX)

    try:
        for found in trees.walk(output_dir, keeps) if os.path.isdir(output_dir) else ():
            entry = trees.entry_of(output_dir, *found)
            sha256, link = entry.content if entry.is_file else "", to_wire(entry.target) if entry.is_link else ""
            yield pb.Output(path=to_wire(entry.name), mode=entry.mode, size=entry.size, sha256=sha256, link_target=link)
    except OSError as error:
        raise BatchctlError(f"cannot read {quoted(os.fsdecode(error.filename))}: {error.strerror}.") from error
