"""`batchctl.v1.BlobService`: uploads and downloads of content by its hash."""

import os
from collections.abc import AsyncIterator

from batchctl import trees
from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.app.app import App
from batchctl.app.files.blobs import owner_of
from batchctl.app.files.transfers import inodes_of
from batchctl.data.blob_store import Piece
from batchctl.store.blobs import Output
from batchctl.v1 import blob_service_pb2 as pb
from batchctl.wire_text import from_wire, to_wire

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["BlobService"]


class BlobService:
    def __init__(self, app: App) -> None:
        self._blobs = app.blobs
        self._outputs = app.outputs
        self._settings = app.settings

    @for_writers
    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, call: Call
    ) -> AsyncIterator[pb.FindMissingBlobsResponse]:
        async for page in self._blobs.missing(owner_of(call.by), request.blobs, request.trees):
            yield pb.FindMissingBlobsResponse(received_bytes=page)
        if page := await self._blobs.missing_fingerprints(owner_of(call.by), request.fingerprints):
            yield pb.FindMissingBlobsResponse(received_bytes=page)

    @for_writers
    async def WriteBlobs(self, requests: AsyncIterator[pb.WriteBlobsRequest], call: Call) -> pb.WriteBlobsResponse:
        messages = (
            [Piece(piece.sha256, piece.size, piece.offset, piece.data, piece.fingerprint) for piece in part.pieces]
            async for part in requests
        )
        await self._blobs.write(owner_of(call.by), messages)
        return pb.WriteBlobsResponse()

    @for_readers
    async def ReadBlob(self, request: pb.ReadBlobRequest, call: Call) -> AsyncIterator[pb.ReadBlobResponse]:
        digests = [request.sha256, *request.followed_by]
        if request.HasField("job_id"):
            pieces = self._outputs.read(request.job_id, digests, request.offset, call.by)
        else:
            pieces = self._blobs.read(owner_of(call.by), digests, request.offset)
        async for data in pieces:
            yield pb.ReadBlobResponse(data=data)

    @for_writers
    async def DeleteBlob(self, request: pb.DeleteBlobRequest, call: Call) -> pb.DeleteBlobResponse:
        await self._blobs.delete(owner_of(call.by), request.sha256)
        return pb.DeleteBlobResponse()

    @for_readers
    async def GetBlobUsage(self, request: pb.GetBlobUsageRequest, call: Call) -> pb.GetBlobUsageResponse:
        used = await self._blobs.usage(owner_of(call.by))
        return pb.GetBlobUsageResponse(used_bytes=used, quota_bytes=self._settings.blob_quota)

    @for_writers
    async def FindMissingPaths(self, request: pb.FindMissingPathsRequest, call: Call) -> pb.FindMissingPathsResponse:
        found = await inodes_of(list(map(from_wire, request.paths)), call.by, self._settings)
        return pb.FindMissingPathsResponse(
            paths=[to_wire(path) for path, inode in found.items() if inode is None],
            inodes={to_wire(path): inode for path, inode in found.items() if inode is not None},
        )

    @for_readers
    async def WatchOutputs(self, request: pb.WatchOutputsRequest, call: Call) -> AsyncIterator[pb.WatchOutputsResponse]:
        async for page in self._outputs.watch(request.job_id, request.after_sequence, call.by, follow=request.follow):
            yield pb.WatchOutputsResponse(outputs=[_output_to(sequence, output) for sequence, output in page])


def _output_to(sequence: int, output: Output) -> pb.Output:
    entry = trees.Entry(output.path, output.mode, output.size, output.content)
    return pb.Output(
        sequence=sequence,
        task_index=output.task_index,
        path=to_wire(entry.name),
        mode=entry.mode,
        size=entry.size,
        sha256=entry.content if entry.is_file else "",
        link_target=to_wire(entry.target) if entry.is_link else "",
        task_output=to_wire(os.fsdecode(output.task_output)),
        part_count=output.part_count,
    )
