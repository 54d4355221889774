"""`batchctl.v1.JobService`."""

from collections.abc import AsyncIterator

from batchctl.api import pages
from batchctl.api.records import JOB_STATES, attempt_to, event_to, job_to, time_to
from batchctl.api.specs import inheritance_from, seconds_from, spec_from, spec_to
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.app.task_logs import LogQuery
from batchctl.core import checks, limits
from batchctl.core.errors import Invalid
from batchctl.core.records import AttemptId
from batchctl.core.spec import JobSpec, Submission
from batchctl.store.views import JobFilter
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["JobService"]


class JobService:
    def __init__(self, app: App) -> None:
        self._app = app

    async def CreateJob(self, request: pb.CreateJobRequest, context: Context) -> pb.CreateJobResponse:
        checks.check_label("request_id", request.request_id)
        submission = Submission(
            spec=spec_from(request.spec, JobSpec()),
            user=self._app.account.name,
            inheritance=inheritance_from(request.inheritance) if request.HasField("inheritance") else None,
            request_id=request.request_id or None,
        )
        return pb.CreateJobResponse(job=self._job(await self._app.commands.submit(submission)))

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        job = self._job(request.job_id)
        job.spec.CopyFrom(spec_to(self._app.queries.spec(request.job_id)))
        return pb.GetJobResponse(job=job)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        size = pages.page_size(request.page_size)
        views = await self._app.queries.views(_filter_from(request), size + 1)
        jobs, token = pages.page_of(map(job_to, views), size, lambda job: (job.job_id,))
        return pb.ListJobsResponse(jobs=jobs, next_page_token=token)

    async def WaitJob(self, request: pb.WaitJobRequest, context: Context) -> pb.WaitJobResponse:
        timeout = seconds_from(request.timeout) if request.HasField("timeout") else None
        checks.check_duration("timeout", timeout or 0)
        await self._app.queries.wait(request.job_id, timeout)
        return pb.WaitJobResponse(job=self._job(request.job_id))

    async def CancelJob(self, request: pb.CancelJobRequest, context: Context) -> pb.CancelJobResponse:
        await self._app.commands.cancel_known([request.job_id])
        return pb.CancelJobResponse(job=self._job(request.job_id))

    async def BatchCancelJobs(self, request: pb.BatchCancelJobsRequest, context: Context) -> pb.BatchCancelJobsResponse:
        checks.check_count("job_ids", request.job_ids, limits.IDS_PER_REQUEST)
        return pb.BatchCancelJobsResponse(cancelled_job_ids=await self._app.commands.cancel(request.job_ids))

    async def ListAttempts(self, request: pb.ListAttemptsRequest, context: Context) -> pb.ListAttemptsResponse:
        size = pages.page_size(request.page_size)
        after = AttemptId(request.job_id, *(pages.position_in(request.page_token, 2) or (-1, 0)))
        found = await self._app.queries.attempts_after(after, size + 1)
        attempts, token = pages.page_of(map(attempt_to, found), size, lambda last: (last.task_index, last.attempt))
        return pb.ListAttemptsResponse(attempts=attempts, next_page_token=token)

    async def ReadLog(self, request: pb.ReadLogRequest, context: Context) -> AsyncIterator[pb.ReadLogResponse]:
        async for attempt, piece in self._app.logs.read(_log_query_from(request)):
            yield pb.ReadLogResponse(
                data=piece.data,
                offset=piece.offset,
                attempt=attempt,
                time=time_to(piece.time),
                dropped_bytes=piece.dropped,
            )

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        checks.check_not_negative("after_sequence", request.after_sequence)
        job_id = request.job_id if request.HasField("job_id") else None
        async for sequence, event in self._app.queries.events(job_id, request.after_sequence, request.follow):
            yield pb.WatchEventsResponse(event=event_to(sequence, event))

    def _job(self, job_id: int) -> job_pb2.Job:
        return job_to(self._app.queries.view(job_id))


def _filter_from(request: pb.ListJobsRequest) -> JobFilter:
    wanted = request.filter
    if unknown := set(wanted.states) - set(JOB_STATES.values()):
        raise Invalid("filter.states", f"{min(unknown)} is not a state of a job.")
    checks.check_label("filter.name", wanted.name)
    checks.check_count("filter.labels", wanted.labels, limits.LABELS)
    highest = [wanted.max_job_id] if wanted.HasField("max_job_id") else []
    if last_seen := pages.position_in(request.page_token, 1):
        highest.append(last_seen[0] - 1)
    return JobFilter(
        states=[ours for ours, theirs in JOB_STATES.items() if theirs in wanted.states],
        name=wanted.name or None,
        labels=dict(wanted.labels),
        user=wanted.user or None,
        min_id=wanted.min_job_id if wanted.HasField("min_job_id") else None,
        max_id=min(highest, default=None),
    )


def _log_query_from(request: pb.ReadLogRequest) -> LogQuery:
    checks.check_not_negative("offset", request.offset)
    checks.check_not_negative("tail_lines", request.tail_lines)
    return LogQuery(
        job_id=request.job_id,
        task_index=request.task_index,
        attempt=request.attempt if request.HasField("attempt") else None,
        offset=request.offset,
        last_lines=request.tail_lines if request.HasField("tail_lines") else None,
        follow=request.follow,
        timestamps=request.timestamps,
    )
