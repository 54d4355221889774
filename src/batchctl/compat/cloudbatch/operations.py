"""Creates, cancels and deletes jobs for Cloud Batch's service, once for each request id.

An operation is committed before anything is done for it, and each of its steps is safe to repeat. So the next
server can run again an operation that this one leaves unfinished.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from weakref import WeakValueDictionary

from batchctl.app.app import App
from batchctl.app.cancellation import uninterrupted
from batchctl.app.principals import own_user
from batchctl.compat.cloudbatch.jobs import CloudJobs
from batchctl.compat.cloudbatch.names import OWN_NAME, OWN_PARENT, OWN_PREFIX, Parent
from batchctl.compat.cloudbatch.store import NamedJob, NewJob, Operation, OperationTable, Verb
from batchctl.core.model.principal import Principal, Role
from batchctl.errors import AlreadyExists, Forbidden, Invalid, NotFound, Unavailable, WrongState, quoted
from batchctl.spec.spec import Lists, Submission
from batchctl.store.store import StoreError

logger = logging.getLogger(__name__)

_KEPT_FOR = 24 * 3600.0  # Google promises an hour.
_PRUNED_EVERY = 3600.0
_RETRY_DELAY = 1.0


class Operations:
    def __init__(self, app: App, jobs: CloudJobs) -> None:
        self._commits = app.commits
        self._submissions = app.submissions
        self._jobs = app.jobs
        self._table = OperationTable(app.store)
        self._cloud_jobs = jobs
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by request id, and by name
        self._running: dict[int, asyncio.Task[None]] = {}
        self._pruned_at = 0.0
        for operation in self._table.unfinished():
            self._start(operation)

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def create(self, new: NewJob, submission: Submission, lists: Lists, by: Principal) -> NamedJob:
        # If a caller gives up, the locks must be held until the commit, or its retry would not find the job.
        job_id = await uninterrupted(self._create(new, submission, lists, by))
        return self._cloud_jobs.named(f"{OWN_PREFIX}{job_id}")

    async def stop(self, verb: Verb, name: str, request_id: str | None, by: Principal) -> Operation:
        """Cancels a job. DELETE also deletes it once it has ended. Waits for that only if no process is running."""
        operation = await uninterrupted(self._accept(verb, name, request_id, by))
        if operation.ended_at is None:
            await self._jobs.cancel_known([operation.job_id], by)
            job = self._jobs.find([operation.job_id]).get(operation.job_id)
            if job is None or job.state.is_final:
                return await self.wait(operation, None)
        return operation

    def get(self, parent: Parent, operation_id: int) -> Operation:
        operation = self._table.with_id(operation_id)
        if operation is None or not operation.is_shown or operation.parent != str(parent):
            raise NotFound(f"there is no operation {operation_id} in {parent}. One is kept for a day.", field="name")
        return operation

    async def in_parent(self, parent: Parent, done: Collection[bool], after: int, limit: int) -> list[Operation]:
        return await asyncio.to_thread(self._table.shown_in, str(parent), done, after, limit)

    async def wait(self, operation: Operation, timeout: float | None) -> Operation:
        if task := self._running.get(operation.id):
            await asyncio.wait([task], timeout=timeout)
        return self._table.with_id(operation.id) or operation

    def cancel(self, operation: Operation) -> None:
        if operation.ended_at is None:
            raise WrongState("the job's processes have been signalled, and that cannot be undone.", field="name")

    async def hide(self, operation: Operation, by: Principal) -> None:
        """Implements DeleteOperation. The operation goes on running, and its request id is still known."""
        if by.role is not Role.ADMIN and by.user != operation.user:
            raise Forbidden(
                f"this operation is {quoted(operation.user)}'s. Only they or an administrator may delete it."
            )
        await self._commits.write(self._table.hide, operation.id)

    async def _create(self, new: NewJob, submission: Submission, lists: Lists, by: Principal) -> int:
        parent, job_id = str(new.parent), quoted(new.job_id)
        if OWN_NAME.fullmatch(new.name):
            raise Invalid(
                "job_id", f"in {OWN_PARENT}, {job_id} is the name of the job with that number. Choose another."
            )
        await self._prune()
        async with self._lock(new.request_id), self._lock(new.name):
            if earlier_id := self._created_before(new, submission.user):
                return earlier_id
            if self._cloud_jobs.find(new.name):
                raise AlreadyExists(
                    f"there is a job {job_id} in {parent}. Delete it, or choose another id.", field="job_id"
                )
            return await self._submissions.submit(submission, lists, by, on_created=new.add_rows)

    def _created_before(self, new: NewJob, user: str) -> int | None:
        """The id of the job that an earlier call with the same request id has made."""
        for earlier in self._earlier(Verb.CREATE, new.request_id, user):
            if earlier.parent != str(new.parent):
                continue
            if not self._jobs.find([earlier.job_id]):
                raise NotFound(f"this made {earlier.target}, which has been deleted. Use a new id.", field="request_id")
            return earlier.job_id
        return None

    async def _accept(self, verb: Verb, name: str, request_id: str | None, by: Principal) -> Operation:
        """Commits the operation and starts it, unless the same request has done so before."""
        await self._prune()
        async with self._lock(request_id):
            for earlier in self._earlier(verb, request_id, by.user):
                if name in (earlier.target, f"{OWN_PREFIX}{earlier.job_id}"):
                    return earlier
            named = self._cloud_jobs.named(name)
            by.check_may_change(named.job)
            new = Operation(verb, named.job.id, named.name, by.user, request_id, time.time())
            operation = await self._commits.write(self._table.add, new)
            self._start(operation)
            return operation

    def _lock(self, key: str | None) -> AbstractAsyncContextManager[None]:
        return self._locks.setdefault(key, asyncio.Lock()) if key else nullcontext()

    def _earlier(self, verb: Verb, request_id: str | None, user: str) -> list[Operation]:
        found = self._table.of_request(request_id) if request_id else []
        return [operation for operation in found if operation.verb is verb and operation.user == user]

    def _start(self, operation: Operation) -> None:
        task = self._running[operation.id] = asyncio.create_task(self._run_until_done(operation))
        task.add_done_callback(lambda _: self._running.pop(operation.id))

    async def _run_until_done(self, operation: Operation) -> None:
        while True:
            try:
                return await self._run(operation)
            except (Unavailable, StoreError):  # The commit loop has logged the cause.
                await asyncio.sleep(_RETRY_DELAY)
            except Exception:
                return logger.exception("an operation failed, and is left to the next server")

    async def _run(self, operation: Operation) -> None:
        by = own_user()._replace(user=operation.user)  # Permission was checked at the call.
        with suppress(NotFound):  # Somebody else has deleted the job.
            await self._jobs.cancel_known([operation.job_id], by)
            await self._jobs.wait(operation.job_id)
            if operation.verb is Verb.DELETE:
                await self._jobs.delete(operation.job_id, by)
        await self._commits.write(self._table.end, operation.id, time.time())

    async def _prune(self) -> None:
        """Runs in the calls that add rows, so that an idle server need not wake for it."""
        if (now := time.time()) > self._pruned_at + _PRUNED_EVERY:
            self._pruned_at = now
            await self._commits.write(self._table.prune, now, _KEPT_FOR)
