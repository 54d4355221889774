"""`jobs.v1.JobsService`, SkyPilot's protocol."""

from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from batchctl.api.auth import Call, for_admins, for_readers, for_writers
from batchctl.api.middleware import IDEMPOTENCY_KEY, idempotency_key
from batchctl.api.statuses import warn
from batchctl.app.access import visibility
from batchctl.app.app import App
from batchctl.compat.skypilot import logs, messages
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import FailureKind, Job
from batchctl.core.model.transitions import JobState
from batchctl.core.state.ledger import Unsatisfiable
from batchctl.errors import AlreadyExists, Exhausted, NotFound, Pruned, with_field
from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.spec import checks, limits
from batchctl.store.reader import JobFilter
from batchctl.wire_text import to_wire

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["JobsService"]

_REPLY_BYTES = 4 * 1024 * 1024  # what gRPC clients accept unless told otherwise
_ENTRY_OVERHEAD = 4
# With these the log is empty, and TailLogs is the only place where this service can say why.
_SILENT_FAILURES = {
    *(FailureKind.COULD_NOT_START, FailureKind.UNSCHEDULABLE),
    *(FailureKind.NEVER_QUEUED, FailureKind.DEPENDENCY),
}

_NamesOneJob = (
    pb.TailLogsRequest | pb.GetJobSubmittedTimestampRequest | pb.GetJobEndedTimestampRequest | pb.GetJobExitCodesRequest
)


class JobsService:
    def __init__(self, app: App) -> None:
        self._app = app

    @for_writers
    async def AddJob(self, request: pb.AddJobRequest, call: Call) -> pb.AddJobResponse:
        try:
            submission = replace(messages.submission_from(request, call.by), request_id=idempotency_key())
            job_id = await self._app.two_step_jobs.add(submission, call.by)
        except AlreadyExists as error:
            raise with_field(error, IDEMPOTENCY_KEY) from None
        except Unsatisfiable as error:
            raise with_field(error, "resources_str") from None
        return pb.AddJobResponse(job_id=job_id, log_dir=self._log_dir(job_id))

    @for_writers
    async def QueueJob(self, request: pb.QueueJobRequest, call: Call) -> pb.QueueJobResponse:
        app = self._app
        job = app.jobs.job(request.job_id)
        call.by.check_may_change(job)
        added = app.jobs.spec(job.id)
        spec, lists = await messages.queued_spec_from(request, added, job.os_user, app.settings.spec_limits)
        log_dir = messages.path_from("remote_log_dir", request.remote_log_dir, job.os_user)
        spec = logs.with_log_copy(spec, log_dir, job, app)
        app.two_step_jobs.check_queueable(job.id, spec, call.by)
        warnings = await logs.prepare_directory(log_dir, job, app) + app.admission.warnings(spec)
        await app.two_step_jobs.queue(job.id, spec, lists, call.by)
        if request.HasField("managed_job"):
            warnings.append("managed_job: has no effect, as there is no managed-jobs controller here")
        warn(call.context, warnings)
        return pb.QueueJobResponse()

    @for_readers
    async def UpdateStatus(self, request: pb.UpdateStatusRequest, call: Call) -> pb.UpdateStatusResponse:
        return pb.UpdateStatusResponse()

    @for_readers
    async def GetJobQueue(self, request: pb.GetJobQueueRequest, call: Call) -> pb.GetJobQueueResponse:
        wanted = JobFilter(
            states=() if request.all_jobs else (JobState.QUEUED, JobState.RUNNING),
            username=request.user_hash if request.HasField("user_hash") else None,
        )
        reply, size = pb.GetJobQueueResponse(), 0
        async for view in self._app.jobs.all_views(wanted):
            info = messages.info_of(visibility.view_for(call.by, view), self._log_dir(view.job.id))
            if request.all_jobs or info.status in messages.IN_PROGRESS:
                reply.jobs.append(info)
                size += info.ByteSize() + _ENTRY_OVERHEAD
                _check_size(size, "Use batchctl.v1.JobService/ListJobs, which has pages.")
        return reply

    @for_writers
    async def CancelJobs(self, request: pb.CancelJobsRequest, call: Call) -> pb.CancelJobsResponse:
        checks.check_count("job_ids", request.job_ids, limits.IDS_PER_REQUEST)

        def is_wanted(job: Job) -> bool:
            return not request.HasField("user_hash") or job.username == request.user_hash

        also = is_wanted if request.cancel_all else None
        cancelled = await self._app.jobs.cancel_known(request.job_ids, call.by, also)
        return pb.CancelJobsResponse(cancelled_job_ids=cancelled)

    @for_admins
    async def FailAllInProgressJobs(
        self, request: pb.FailAllInProgressJobsRequest, call: Call
    ) -> pb.FailAllInProgressJobsResponse:
        await self._app.two_step_jobs.fail_all(call.by)
        return pb.FailAllInProgressJobsResponse()

    @for_readers
    async def TailLogs(self, request: pb.TailLogsRequest, call: Call) -> AsyncIterator[pb.TailLogsResponse]:
        try:
            job_id = self._app.jobs.readable(self._job(request, call.by).id, call.by).id
        except NotFound:
            if request.HasField("job_id"):
                yield pb.TailLogsResponse(log_line=f"{_title(request, request.job_id)} not found.\n")
            yield pb.TailLogsResponse(exit_code=messages.UNKNOWN_JOB)
            return
        try:
            async for text in logs.tail(request, job_id, call, self._app):
                yield pb.TailLogsResponse(log_line=text)
        except Pruned as error:
            yield pb.TailLogsResponse(log_line=f"[batchctl: {error.problem}]\n")
        if request.follow:
            await self._app.jobs.wait(job_id)  # The log is that of one task, and others may still run.
        job = self._app.jobs.job(job_id)
        if job.failure and job.failure.kind in _SILENT_FAILURES:
            yield pb.TailLogsResponse(log_line=f"{_title(request, job_id)} failed: {job.failure.message}\n")
        yield pb.TailLogsResponse(exit_code=messages.exit_code_of(job))

    @for_readers
    async def GetJobStatus(self, request: pb.GetJobStatusRequest, call: Call) -> pb.GetJobStatusResponse:
        job_ids = self._job_ids(request.job_ids, call.by)
        jobs, reply = self._app.jobs.outcomes_or_jobs(job_ids), pb.GetJobStatusResponse()
        statuses = reply.job_statuses
        for job_id in job_ids:
            statuses[job_id] = messages.status_of(jobs[job_id]) if job_id in jobs else pb.JOB_STATUS_UNSPECIFIED
        return reply

    @for_readers
    async def GetJobSubmittedTimestamp(
        self, request: pb.GetJobSubmittedTimestampRequest, call: Call
    ) -> pb.GetJobSubmittedTimestampResponse:
        return pb.GetJobSubmittedTimestampResponse(timestamp=self._job(request, call.by).created_at)

    @for_readers
    async def GetJobEndedTimestamp(
        self, request: pb.GetJobEndedTimestampRequest, call: Call
    ) -> pb.GetJobEndedTimestampResponse:
        job = self._job(request, call.by)
        if (end_time := messages.end_time_of(job)) is None:
            raise NotFound(f"job {job.id} has not ended yet.", field="job_id")
        return pb.GetJobEndedTimestampResponse(timestamp=end_time)

    @for_readers
    async def GetLogDirsForJobs(self, request: pb.GetLogDirsForJobsRequest, call: Call) -> pb.GetLogDirsForJobsResponse:
        jobs = self._app.jobs.find(self._job_ids(request.job_ids, call.by))
        reply = pb.GetLogDirsForJobsResponse(job_log_dirs={job_id: self._log_dir(job_id) for job_id in jobs})
        _check_size(reply.ByteSize(), "Give fewer job_ids at a time.")
        await logs.fill_directories(filter(call.by.may_read, jobs.values()), self._app)
        return reply

    @for_readers
    async def GetJobExitCodes(self, request: pb.GetJobExitCodesRequest, call: Call) -> pb.GetJobExitCodesResponse:
        job = self._job(request, call.by)
        call.by.check_may_read(job)
        remedy = "Use batchctl.v1.JobService/ListTasks, which has pages."
        _check_size(job.total, remedy)  # A code takes at least a byte.
        codes = await self._app.tasks.exit_codes(job)
        reply = pb.GetJobExitCodesResponse(exit_codes=[-1 if code is None else code for code in codes])
        _check_size(reply.ByteSize(), remedy)
        return reply

    def _job(self, request: _NamesOneJob, by: Principal) -> Job:
        job_id = request.job_id if request.HasField("job_id") else self._app.jobs.newest_job_id(by.confined_to)
        if job_id is None:
            raise NotFound("is absent, which means the newest job, but there is no job yet.", field="job_id")
        return self._app.jobs.job(job_id)

    def _job_ids(self, given: Sequence[int], by: Principal) -> Sequence[int]:
        checks.check_count("job_ids", given, limits.IDS_PER_REQUEST)
        if given:
            return given[:]  # A plain list is quicker to go through twice.
        newest = self._app.jobs.newest_job_id(by.confined_to)
        return [] if newest is None else [newest]

    def _log_dir(self, job_id: int) -> str:
        return to_wire(str(self._app.log_store.job_directory(job_id)))


def _title(request: pb.TailLogsRequest, job_id: int) -> str:
    return f"Managed job {request.managed_job_id}" if request.HasField("managed_job_id") else f"Job {job_id}"


def _check_size(size: int, remedy: str) -> None:
    if size > _REPLY_BYTES:
        raise Exhausted(f"the reply would pass the 4 MiB that clients accept. {remedy}")
