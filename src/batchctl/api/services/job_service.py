"""`batchctl.v1.JobService`: submits, reads and changes jobs."""

from collections.abc import AsyncIterator
from functools import partial
from itertools import starmap

from batchctl import patterns
from batchctl.api import paging
from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.api.requests import optional, request_id_from, submission_from
from batchctl.api.responses import (
    JOB_STATES,
    TASK_STATES,
    attempt_to,
    event_to,
    failure_group_to,
    job_to,
    states_from,
    task_to,
)
from batchctl.api.spec_readers import read_large_job, read_spec
from batchctl.app.app import App
from batchctl.app.jobs.logs import LogQuery
from batchctl.errors import Invalid
from batchctl.spec import checks, limits
from batchctl.spec.wire import seconds_from, signal_target_from, spec_to, time_from, time_to, with_retry_changes
from batchctl.store.reader import JobFilter
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["JobService"]


class JobService:
    def __init__(self, app: App) -> None:
        self._app = app

    @for_writers
    async def CreateJob(self, request: pb.CreateJobRequest, call: Call) -> pb.CreateJobResponse:
        spec, lists = await read_spec(request.spec, self._app.settings.spec_limits)
        submission = submission_from(request, spec, call.by.user)
        job_id = await self._app.submissions.submit(submission, lists, call.by)
        return pb.CreateJobResponse(job=self._job(job_id, call), warnings=self._app.admission.warnings(spec))

    @for_writers
    async def CreateLargeJob(
        self, parts: AsyncIterator[pb.CreateLargeJobRequest], call: Call
    ) -> pb.CreateLargeJobResponse:
        request, spec, lists = await read_large_job(parts, self._app.settings.spec_limits, call.count_memory)
        submission = submission_from(request, spec, call.by.user)
        job_id = await self._app.submissions.submit(submission, lists, call.by)
        return pb.CreateLargeJobResponse(job=self._job(job_id, call), warnings=self._app.admission.warnings(spec))

    @for_writers
    async def RetryJob(self, request: pb.RetryJobRequest, call: Call) -> pb.RetryJobResponse:
        job_id = await self._app.retries.retry(
            request.job_id,
            partial(with_retry_changes, request),
            request_id_from(request),
            call.by,
            again=request.again,
            ignore_dependencies=request.ignore_dependencies,
        )
        return pb.RetryJobResponse(job=self._job(job_id, call))

    @for_readers
    async def GetJob(self, request: pb.GetJobRequest, call: Call) -> pb.GetJobResponse:
        status = self._app.jobs.status(request.job_id, call.by)
        job = job_to(*status)
        if not job.redacted:
            spec = self._app.jobs.current_spec(status.view.job)
            job.spec.CopyFrom(spec_to(spec))
            job.has_calls = bool(spec.calls)
        return pb.GetJobResponse(job=job)

    @for_readers
    async def ListJobs(self, request: pb.ListJobsRequest, call: Call) -> pb.ListJobsResponse:
        size = paging.page_size(request.page_size)
        found = await self._app.jobs.statuses(_filter_from(request), size + 1, call.by)
        jobs, token = paging.page_of(starmap(job_to, found), size, lambda job: (job.job_id,))
        return pb.ListJobsResponse(jobs=jobs, next_page_token=token)

    @for_readers
    async def WaitJob(self, request: pb.WaitJobRequest, call: Call) -> pb.WaitJobResponse:
        timeout = seconds_from("timeout", request.timeout) if request.HasField("timeout") else None
        await self._app.jobs.wait(request.job_id, timeout)
        return pb.WaitJobResponse(job=self._job(request.job_id, call))

    @for_writers
    async def UpdateJob(self, request: pb.UpdateJobRequest, call: Call) -> pb.UpdateJobResponse:
        priority = optional(request, "priority")
        max_parallel = optional(request, "max_parallel")
        await self._app.jobs.update(request.job_id, priority, max_parallel, call.by)
        return pb.UpdateJobResponse(job=self._job(request.job_id, call))

    @for_writers
    async def CancelJob(self, request: pb.CancelJobRequest, call: Call) -> pb.CancelJobResponse:
        if request.HasField("task_index"):
            await self._app.jobs.cancel_task(request.job_id, request.task_index, call.by)
        else:
            await self._app.jobs.cancel_known([request.job_id], call.by)
        return pb.CancelJobResponse(job=self._job(request.job_id, call))

    @for_writers
    async def BatchCancelJobs(self, request: pb.BatchCancelJobsRequest, call: Call) -> pb.BatchCancelJobsResponse:
        return pb.BatchCancelJobsResponse(cancelled_job_ids=await self._app.jobs.cancel(request.job_ids, call.by))

    @for_writers
    async def SignalJob(self, request: pb.SignalJobRequest, call: Call) -> pb.SignalJobResponse:
        number = checks.signal_from("signal", request.signal)
        target = signal_target_from("target", request.target)
        count = await self._app.jobs.signal(request.job_id, optional(request, "task_index"), number, target, call.by)
        return pb.SignalJobResponse(task_count=count)

    @for_writers
    async def RequeueJob(self, request: pb.RequeueJobRequest, call: Call) -> pb.RequeueJobResponse:
        count = await self._app.jobs.requeue(request.job_id, optional(request, "task_index"), call.by)
        return pb.RequeueJobResponse(task_count=count)

    @for_writers
    async def HoldJob(self, request: pb.HoldJobRequest, call: Call) -> pb.HoldJobResponse:
        await self._app.jobs.hold(request.job_id, call.by)
        return pb.HoldJobResponse(job=self._job(request.job_id, call))

    @for_writers
    async def ReleaseJob(self, request: pb.ReleaseJobRequest, call: Call) -> pb.ReleaseJobResponse:
        await self._app.jobs.release(request.job_id, call.by)
        return pb.ReleaseJobResponse(job=self._job(request.job_id, call))

    @for_writers
    async def DeleteJob(self, request: pb.DeleteJobRequest, call: Call) -> pb.DeleteJobResponse:
        await self._app.jobs.delete(request.job_id, call.by)
        return pb.DeleteJobResponse()

    @for_readers
    async def ListTasks(self, request: pb.ListTasksRequest, call: Call) -> pb.ListTasksResponse:
        self._app.jobs.readable(request.job_id, call.by)
        size = paging.page_size(request.page_size)
        start = paging.first_task_in(request.page_token)
        states = states_from("states", request.states, TASK_STATES) or list(TASK_STATES)
        found = await self._app.tasks.find(request.job_id, optional(request, "task_index"), start, states, size + 1)
        tasks, token = paging.page_of(map(task_to, found), size, lambda task: (task.task_index,))
        return pb.ListTasksResponse(tasks=tasks, next_page_token=token)

    @for_readers
    async def ListFailures(self, request: pb.ListFailuresRequest, call: Call) -> pb.ListFailuresResponse:
        self._app.jobs.readable(request.job_id, call.by)
        return pb.ListFailuresResponse(groups=map(failure_group_to, await self._app.tasks.failures(request.job_id)))

    @for_readers
    async def ListAttempts(self, request: pb.ListAttemptsRequest, call: Call) -> pb.ListAttemptsResponse:
        self._app.jobs.readable(request.job_id, call.by)
        size = paging.page_size(request.page_size)
        after = paging.position_in(request.page_token, 2)
        found = await self._app.tasks.attempts(request.job_id, optional(request, "task_index"), after, size + 1)
        attempts, token = paging.page_of(map(attempt_to, found), size, lambda last: (last.task_index, last.attempt))
        return pb.ListAttemptsResponse(attempts=attempts, next_page_token=token)

    @for_readers
    async def ReadLog(self, request: pb.ReadLogRequest, call: Call) -> AsyncIterator[pb.ReadLogResponse]:
        self._app.jobs.readable(request.job_id, call.by)
        async for attempt, piece in self._app.logs.read(_log_query_from(request)):
            yield pb.ReadLogResponse(
                data=piece.data,
                offset=piece.offset,
                attempt=attempt,
                time=time_to(piece.time),
                dropped_bytes=piece.dropped,
            )

    @for_readers
    async def WatchEvents(self, request: pb.WatchEventsRequest, call: Call) -> AsyncIterator[pb.WatchEventsResponse]:
        job_id = optional(request, "job_id")
        events = self._app.events.read(job_id, request.after_sequence, call.by, follow=request.follow)
        async for sequence, event in events:
            yield pb.WatchEventsResponse(event=event_to(sequence, event))

    def _job(self, job_id: int, call: Call) -> job_pb2.Job:
        return job_to(*self._app.jobs.status(job_id, call.by))


def _filter_from(request: pb.ListJobsRequest) -> JobFilter:
    wanted = request.filter
    checks.check_label("filter.name", wanted.name)
    try:
        patterns.name_regex(wanted.name)
    except patterns.PatternError as error:
        raise Invalid("filter.name", str(error)) from None
    checks.check_label("filter.user", wanted.user)
    checks.check_count("filter.labels", wanted.labels, limits.LABELS)
    highest = [wanted.max_job_id] if wanted.HasField("max_job_id") else []
    if last_seen := paging.position_in(request.page_token, 1):
        highest.append(last_seen[0] - 1)
    return JobFilter(
        states=states_from("filter.states", wanted.states, JOB_STATES),
        name=wanted.name or None,
        labels=dict(wanted.labels),
        user=wanted.user or None,
        min_id=optional(wanted, "min_job_id"),
        max_id=min(highest, default=None),
        ended_since=time_from("filter.ended_since", wanted.ended_since) if wanted.HasField("ended_since") else None,
    )


def _log_query_from(request: pb.ReadLogRequest) -> LogQuery:
    checks.check_not_negative("offset", request.offset)
    checks.check_not_negative("tail_lines", request.tail_lines)
    return LogQuery(
        job_id=request.job_id,
        task_index=optional(request, "task_index"),
        attempt=optional(request, "attempt"),
        offset=request.offset,
        last_lines=optional(request, "tail_lines"),
        follow=request.follow,
        through_retries=request.through_retries,
        timestamps=request.timestamps,
    )
