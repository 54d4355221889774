"""The handle of a job, which waits for it, reads its logs and results, and controls it."""

import os
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, Unpack

from batchctl.client import artifacts, calls, processes, results, values
from batchctl.client.errors import JobFailed, NotFinished, NotFound
from batchctl.client.processes import AsyncProcess, Input
from batchctl.client.requests import submission
from batchctl.client.wire.connection import Connection
from batchctl.spec.options import Duration, RetryOptions, States, Text
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.artifact_service_pb2 import Artifact, ListArtifactsRequest, ReadArtifactRequest
from batchctl.v1.event_pb2 import Event
from batchctl.v1.exec_service_pb2 import ExecAttach, ExecRequest, ExecStart, Share
from batchctl.v1.job_pb2 import Attempt, FailureGroup, Job, Task
from batchctl.v1.spec_pb2 import SignalTarget
from batchctl.v1.usage_service_pb2 import GetJobUsageRequest, GetJobUsageResponse


class AsyncJobHandle:
    """One job on one server. It holds nothing but the id, so every answer is fresh."""

    def __init__(self, connection: Connection, job_id: int, /) -> None:
        self._connection = connection
        with values.converting("job_id"):
            self._id = pb.GetJobRequest(job_id=job_id).job_id

    def __repr__(self) -> str:
        return f"<job {self.id} on {self._connection.endpoint}>"

    @property
    def id(self) -> int:
        return self._id

    async def get(self) -> Job:
        """The job as it is now, with its spec."""
        return (await self._connection.call(lambda stubs: stubs.jobs.GetJob, pb.GetJobRequest(job_id=self.id))).job

    async def wait(self, timeout: Duration | None = None, *, check: bool = False) -> Job:
        """Returns the job once it has ended, even if the server is down meanwhile.

        Raises NotFinished after `timeout`, and with `check` JobFailed unless the job succeeded.
        """
        until = values.deadline(timeout)
        job = await calls.wait(self._connection, self.id, until)
        if not calls.has_ended(job):
            raise NotFinished(f"job {self.id} has not ended yet. Wait again, or cancel it.", job)
        if check and job.state != job_pb2.JOB_STATE_SUCCEEDED:
            raise JobFailed(f"job {self.id} {calls.describe_failure(job)}", job)
        return job

    async def logs(
        self, task: int | None = None, *, attempt: int | None = None, follow: bool = False, tail: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields what a task wrote, in pieces. Default: the first task's latest attempt.

        With `follow` it goes on until the task has ended, through its retries unless `attempt` is given.
        """
        request = pb.ReadLogRequest(job_id=self.id, task_index=task, attempt=attempt, follow=follow)
        request.through_retries = follow and attempt is None
        if tail is not None:
            request.tail_lines = tail
        async with aclosing(calls.read_log(self._connection, request)) as pieces:
            async for piece in pieces:
                if piece.data:
                    yield piece.data

    def artifacts(self, task: int | None = None, *, attempt: int | None = None) -> AsyncGenerator[Artifact, None]:
        """Yields the artifacts of one task or of all. Default: those of each task's latest attempt that has ended."""
        request = ListArtifactsRequest(job_id=self.id, task_index=task, attempt=attempt)
        return artifacts.listed(self._connection, request)

    def read_artifact(
        self, artifact: Artifact | Text, task: int | None = None, *, attempt: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields the bytes of a listed artifact, or of one by its path, and raises if they fail their checksum."""
        if isinstance(artifact, Artifact):
            return artifacts.read(self._connection, artifacts.request_for(artifact))
        request = ReadArtifactRequest(job_id=self.id, task_index=task, attempt=attempt, path=values.text(artifact))
        return artifacts.read(self._connection, request)

    async def download(
        self,
        directory: str | os.PathLike[str] = ".",
        task: int | None = None,
        *,
        attempt: int | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Saves what `artifacts` lists, and returns the files. Each task of an array gets `directory/INDEX`."""
        request = ListArtifactsRequest(job_id=self.id, task_index=task, attempt=attempt)
        return [path async for path in artifacts.download(self._connection, request, Path(directory), overwrite)]

    async def download_outputs(
        self, directory: str | os.PathLike[str] | None = None, *, follow: bool = False, overwrite: bool = False
    ) -> list[Path]:
        """Fetches the outputs of a job with `upload` that are missing in `directory`, and returns all that are there.

        Default: the job's `output_dir`. With `follow` it saves each as its task succeeds, until the job has ended.
        """
        from batchctl.client import outputs  # Slow to load.

        job = await self.get()
        place = await outputs.directory_for(self._connection, job, directory)
        saved = outputs.download(self._connection, job, place, follow=follow, overwrite=overwrite)
        return [one.path async for one in saved]

    async def tasks(self, *, state: States = ()) -> AsyncGenerator[Task, None]:
        """Yields the tasks by index, each with its input and its latest attempt."""
        with values.converting("state"):
            states = values.members(job_pb2.TaskState.DESCRIPTOR, state)
        request = pb.ListTasksRequest(job_id=self.id, states=states)
        async with aclosing(calls.pages(self._connection, lambda stubs: stubs.jobs.ListTasks, request)) as pages:
            async for page in pages:
                for task in page.tasks:
                    yield task

    async def attempts(self, task: int | None = None) -> AsyncGenerator[Attempt, None]:
        """Yields the attempts of one task or of all, by index and then by number."""
        request = pb.ListAttemptsRequest(job_id=self.id, task_index=task)
        async with aclosing(calls.pages(self._connection, lambda stubs: stubs.jobs.ListAttempts, request)) as pages:
            async for page in pages:
                for attempt in page.attempts:
                    yield attempt

    async def results(
        self, *, sort: str | Sequence[str] = (), where: str = "", limit: int | None = None
    ) -> list[dict[str, Any]]:
        """A row for each task, also of the jobs that this one retries, with its parameters and its results.

        `pandas.DataFrame` takes the list. `sort="-score"` puts the highest first, and `where="score > 0.9"` filters.
        """
        async with aclosing(results.pages(self._connection, self.id, sort, where, limit)) as pages:
            return [row async for page in pages for row in results.records(page)]

    async def failures(self) -> list[FailureGroup]:
        """The failed tasks by cause, the commonest first."""
        request = pb.ListFailuresRequest(job_id=self.id)
        return list((await self._connection.call(lambda stubs: stubs.jobs.ListFailures, request)).groups)

    def events(self, *, after_sequence: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Yields the job's events in order. With `follow` it goes on until the job's last."""
        request = pb.WatchEventsRequest(job_id=self.id, after_sequence=after_sequence, follow=follow)
        return calls.watch_events(self._connection, request)

    async def cancel(self, task: int | None = None) -> Job:
        """Cancels the job, or one task of it. It does not wait until the processes are gone."""
        request = pb.CancelJobRequest(job_id=self.id, task_index=task)
        return (await self._connection.call(lambda stubs: stubs.jobs.CancelJob, request)).job

    async def hold(self) -> Job:
        """Makes the job start no more tasks until `release`."""
        request = pb.HoldJobRequest(job_id=self.id)
        return (await self._connection.call(lambda stubs: stubs.jobs.HoldJob, request)).job

    async def release(self) -> Job:
        """Undoes a hold."""
        request = pb.ReleaseJobRequest(job_id=self.id)
        return (await self._connection.call(lambda stubs: stubs.jobs.ReleaseJob, request)).job

    async def update(self, *, priority: int | None = None, max_parallel: int | None = None) -> Job:
        """Changes how the job is scheduled. A `max_parallel` of 0 lifts that limit."""
        request = pb.UpdateJobRequest(job_id=self.id, priority=priority, max_parallel=max_parallel)
        return (await self._connection.call(lambda stubs: stubs.jobs.UpdateJob, request)).job

    async def signal(self, signal: str | int, task: int | None = None, *, target: str = "all") -> int:
        """Sends a signal to the running tasks, or to one, and returns to how many. It is never sent twice.

        `target` is "all" of a task's processes, only its "command", or only the "execs" beside it.
        """
        request = pb.SignalJobRequest(job_id=self.id, signal=values.signal_name(signal), task_index=task)
        with values.converting("target"):
            request.target = values.member(SignalTarget.DESCRIPTOR, target)
        return (await self._connection.connect_and_call_once(lambda stubs: stubs.jobs.SignalJob, request)).task_count

    async def requeue(self, task: int | None = None) -> int:
        """Stops the running tasks, or one, to run again without spending a retry. Returns how many there were."""
        request = pb.RequeueJobRequest(job_id=self.id, task_index=task)
        return (await self._connection.connect_and_call_once(lambda stubs: stubs.jobs.RequeueJob, request)).task_count

    async def usage(self) -> GetJobUsageResponse:
        """What its ended attempts were granted and used, and the resources of which it asked for far too much."""
        return await self._connection.call(lambda stubs: stubs.usage.GetJobUsage, GetJobUsageRequest(job_id=self.id))

    async def exec(
        self,
        command: Sequence[Text],
        task: int | None = None,
        *,
        stdin: Input = b"",
        env: Mapping[str, Text] | None = None,
        tty: bool = False,
        size: tuple[int, int] | None = None,
        cpus: float | None = None,
        gpus: int | None = None,
        group: str | None = None,
        workdir: Text = "",
        stdout_file: Text = "",
        stderr_file: Text = "",
        append_files: bool = False,
    ) -> AsyncProcess:
        """Starts a program beside a running task, with its user, directory, variables, GPUs and container.

        `stdin` is read only as fast as the program takes it. If reading it raises, the program is ended, and never
        sees an end of its input. With `tty` it gets a terminal, whose `size` is rows and columns.

        With `cpus`, `gpus` or `group` it is a part of the task's work. It then waits until that share of the task's
        slot is free, which the programs of one `group` hold together, and it goes on after a restart of the server.
        """
        start = processes.program(command, env, tty, size)
        with values.converting("task"):
            start.MergeFrom(ExecStart(job_id=self.id, task_index=task))
        for name, path in (("workdir", workdir), ("stdout_file", stdout_file), ("stderr_file", stderr_file)):
            with values.converting(name):
                setattr(start, name, values.text(path))
        start.append_files = bool(append_files)
        if (cpus, gpus, group) != (None, None, None):
            with values.converting("share"):
                start.share.CopyFrom(Share(cpus=cpus or 0, gpus=gpus or 0, group=group or ""))
            start.request_id = str(uuid.uuid4())
        return await processes.start(self._connection, ExecRequest(start=start), stdin)

    async def attach(self, stdin: Input, *, size: tuple[int, int] | None = None) -> AsyncProcess:
        """Gives a job that was submitted with `stdin` or `tty` its input. Returns once the job has started.

        It goes on after a restart of the server. The process has the terminal's output, and `logs` has all output.
        """
        first = ExecRequest(attach=ExecAttach(job_id=self.id, size=processes.window_size(size)))
        return await processes.start(self._connection, first, stdin)

    async def retry(
        self,
        *,
        request_id: str | None = None,
        again: bool = False,
        ignore_dependencies: bool = False,
        **changes: Unpack[RetryOptions],
    ) -> "AsyncJobHandle":
        """Makes a new job of the tasks that did not succeed, with another shape or timeout if given.

        It is refused if the job was retried before, unless `again`, and if one of its dependencies does not hold.
        """
        request = submission.prepare_retry(
            self.id, changes, request_id, again=again, ignore_dependencies=ignore_dependencies
        )
        reply = await self._connection.call(lambda stubs: stubs.jobs.RetryJob, request)
        return AsyncJobHandle(self._connection, reply.job.job_id)

    async def delete(self) -> None:
        """Deletes a job that has ended or has not started, with its logs and secrets."""
        await self.get()
        with suppress(NotFound):  # The job was just there, so a first try has deleted it and its reply was lost.
            await self._connection.call(lambda stubs: stubs.jobs.DeleteJob, pb.DeleteJobRequest(job_id=self.id))
