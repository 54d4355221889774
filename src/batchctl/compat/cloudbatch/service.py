"""`google.cloud.batch.v1.BatchService`, and `google.longrunning.Operations` for what CancelJob and DeleteJob began."""

import asyncio
import threading

from google.protobuf.empty_pb2 import Empty

from batchctl.api import paging, statuses
from batchctl.api.auth import Call, for_readers, for_writers
from batchctl.app.app import App
from batchctl.compat.cloudbatch import listing, messages, names
from batchctl.compat.cloudbatch.creation import Creation
from batchctl.compat.cloudbatch.jobs import CloudJobs, no_such_job, seen_by
from batchctl.compat.cloudbatch.messages import ListJobsResponse, ListTasksResponse, Message
from batchctl.compat.cloudbatch.operations import Operations
from batchctl.compat.cloudbatch.replies import job_to, operation_to, task_to
from batchctl.compat.cloudbatch.store import NamedJob, Operation, Verb
from batchctl.core.model.principal import Principal
from batchctl.spec.wire import seconds_from


class BatchService:
    def __init__(self, app: App, jobs: CloudJobs, operations: Operations) -> None:
        self._app = app
        self._jobs = jobs
        self._operations = operations

    @for_writers
    async def CreateJob(self, request: Message, call: Call) -> Message:
        creation = await asyncio.to_thread(Creation, request)
        allowed = self._app.settings.spec_limits
        warnings_for = self._app.admission.warnings
        with creation.translating_errors():
            new, submission, lists = await asyncio.to_thread(creation.submission, call.by.user, allowed, warnings_for)
            named = await self._operations.create(new, submission, lists, call.by)
        statuses.warn(call.context, creation.warnings)
        return await asyncio.to_thread(self._job_to, named, call.by)

    @for_readers
    async def GetJob(self, request: Message, call: Call) -> Message:
        return await asyncio.to_thread(self._job_to, self._jobs.named(names.job_from(request.name)), call.by)

    @for_readers
    async def ListJobs(self, request: Message, call: Call) -> Message:
        has_ended = threading.Event()
        try:
            return await asyncio.to_thread(self._list_jobs, request, has_ended, call.by)
        finally:
            has_ended.set()  # A scan whose caller has left would otherwise keep its thread to the end.

    @for_writers
    async def CancelJob(self, request: Message, call: Call) -> Message:
        return await self._stop(Verb.CANCEL, request, call)

    @for_writers
    async def DeleteJob(self, request: Message, call: Call) -> Message:
        if request.reason:
            statuses.warn(call.context, ["reason: ignored, as nothing is kept of a job that is deleted"])
        return await self._stop(Verb.DELETE, request, call)

    @for_readers
    async def GetTask(self, request: Message, call: Call) -> Message:
        job_name, index = names.task_from(request.name)
        named = self._jobs.named(job_name)
        call.by.check_may_read(named.job)
        return task_to(named.name, await self._jobs.task(named, index))

    @for_readers
    async def ListTasks(self, request: Message, call: Call) -> Message:
        size = paging.page_size(request.page_size)
        start = paging.first_task_in(request.page_token)
        states = listing.task_states_from(request.filter)
        named = self._jobs.named(names.job_of_group(request.parent), "parent")
        call.by.check_may_read(named.job)
        found = (task_to(named.name, task) for task in await self._jobs.tasks(named.job.id, start, states, size + 1))
        tasks, token = paging.page_of(found, size, lambda task: (names.task_from(task.name)[1],))
        return ListTasksResponse(tasks=tasks, next_page_token=token)

    async def _stop(self, verb: Verb, request: Message, call: Call) -> Message:
        name, request_id = names.job_from(request.name), names.request_id_from(request.request_id)
        return operation_to(await self._operations.stop(verb, name, request_id, call.by))

    def _job_to(self, named: NamedJob, by: Principal) -> Message:
        if (details := self._jobs.details(named.job, by)) is None:
            raise no_such_job(named.name)
        return job_to(seen_by(by, named), details)

    def _list_jobs(self, request: Message, has_ended: threading.Event, by: Principal) -> Message:
        parent = names.parent_from("parent", request.parent, may_be_any=True)
        order = listing.order_from(request.order_by)
        after = listing.position_in(request.page_token, order)
        is_wanted = listing.job_filter_from(request.filter)
        # Once the caller has left, every job matches. That fills the page, and so ends the scan.
        matching = self._jobs.matching(parent, order, after, lambda named: has_ended.is_set() or is_wanted(named), by)
        found = (job_to(named, details) for named in matching if (details := self._jobs.details(named.job, by)))
        jobs, token = listing.page_of(found, paging.page_size(request.page_size), order)
        return ListJobsResponse(jobs=jobs, next_page_token=token)


class OperationsService:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    @for_readers
    async def GetOperation(self, request: Message, call: Call) -> Message:
        return operation_to(self._named_in(request))

    @for_readers
    async def ListOperations(self, request: Message, call: Call) -> Message:
        parent = names.parent_from("name", request.name.removesuffix("/operations"))
        size = paging.page_size(request.page_size)
        [after] = paging.position_in(request.page_token, 1) or [0]
        found = await self._operations.in_parent(parent, listing.doneness_from(request.filter), after, size + 1)
        page, token = paging.page_of(map(operation_to, found), size, lambda last: (names.operation_from(last.name)[1],))
        return messages.ListOperationsResponse(operations=page, next_page_token=token)

    @for_readers
    async def WaitOperation(self, request: Message, call: Call) -> Message:
        timeout = seconds_from("timeout", request.timeout) if request.HasField("timeout") else None
        return operation_to(await self._operations.wait(self._named_in(request), timeout))

    @for_writers
    async def CancelOperation(self, request: Message, call: Call) -> Empty:
        self._operations.cancel(self._named_in(request))
        return Empty()

    @for_writers
    async def DeleteOperation(self, request: Message, call: Call) -> Empty:
        await self._operations.hide(self._named_in(request), call.by)
        return Empty()

    def _named_in(self, request: Message) -> Operation:
        return self._operations.get(*names.operation_from(request.name))
