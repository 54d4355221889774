"""`batchctl.v1.ArtifactService`: the files that attempts have left."""

from collections.abc import AsyncIterator

from batchctl.api import paging
from batchctl.api.auth import Call, for_readers
from batchctl.api.requests import optional
from batchctl.app.app import App
from batchctl.app.jobs.artifacts import Artifact, Omission
from batchctl.v1 import artifact_service_pb2 as pb
from batchctl.wire_text import from_wire, to_wire

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ArtifactService"]


class ArtifactService:
    def __init__(self, app: App) -> None:
        self._artifacts = app.artifacts
        self._jobs = app.jobs

    @for_readers
    async def ListArtifacts(self, request: pb.ListArtifactsRequest, call: Call) -> pb.ListArtifactsResponse:
        self._jobs.readable(request.job_id, call.by)
        size = paging.page_size(request.page_size)
        after = paging.position_in(request.page_token, 3)
        found = await self._artifacts.after(request.job_id, *_task_and_attempt(request), after, size + 1)
        messages = [_warning_to(item) if isinstance(item, Omission) else _artifact_to(item) for _, item in found]
        page, has_more = paging.cut(messages, size)
        return pb.ListArtifactsResponse(
            artifacts=[message for message in page if isinstance(message, pb.Artifact)],
            warnings=[message for message in page if isinstance(message, pb.ArtifactWarning)],
            next_page_token=paging.token_for(found[len(page) - 1][0]) if has_more else "",
        )

    @for_readers
    async def ReadArtifact(self, request: pb.ReadArtifactRequest, call: Call) -> AsyncIterator[pb.ReadArtifactResponse]:
        self._jobs.readable(request.job_id, call.by)
        artifact = await self._artifacts.find(request.job_id, *_task_and_attempt(request), from_wire(request.path))
        offset = request.offset
        async for data in self._artifacts.read(artifact, offset):
            described = _artifact_to(artifact) if offset == request.offset else None
            yield pb.ReadArtifactResponse(artifact=described, offset=offset, data=data)
            offset += len(data)


def _task_and_attempt(request: pb.ListArtifactsRequest | pb.ReadArtifactRequest) -> tuple[int | None, int | None]:
    return optional(request, "task_index"), optional(request, "attempt")


def _artifact_to(artifact: Artifact) -> pb.Artifact:
    job_id, index, number = artifact.attempt_id
    entry = artifact.entry
    return pb.Artifact(
        job_id=job_id,
        task_index=index,
        attempt=number,
        path=to_wire(entry.path),
        size=entry.size,
        sha256=entry.sha256,
        executable=entry.executable,
    )


def _warning_to(omission: Omission) -> pb.ArtifactWarning:
    _, index, number = omission.attempt_id
    return pb.ArtifactWarning(task_index=index, attempt=number, message=omission.message)
