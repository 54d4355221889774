"""Joins a caller to a program that runs beside a task, or to the stdin or terminal of a job.

Nothing is buffered here. Input is taken from the caller only while the runner confirms it, and output from the runner
only while the caller takes it.
"""

import asyncio
import shlex
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, closing, suppress
from typing import NamedTuple

from msgspec import Struct

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watch, Watchers
from batchctl.app.launching.launches import file_names
from batchctl.core.inputs import execs
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Job
from batchctl.core.model.transitions import JobState
from batchctl.engines.engine import Engine
from batchctl.engines.streams import Output, RunnerStream
from batchctl.errors import Invalid, Unavailable, WrongState
from batchctl.runner.streams import frames
from batchctl.spec import checks, job_checks, limits, step_checks
from batchctl.spec.spec import MILLI, Shape, Step
from batchctl.store.job_cache import JobCache

Input = bytes | frames.Resize | frames.Signal | frames.CloseStdin
Reply = Output | frames.Opened | frames.Confirmed | frames.Exited

_LARGEST_INPUT = 1024 * 1024
# A runner may not be ready for an attempt that is already committed: the launch may be on its way, an image may be
# being pulled, or a new server may not have found it yet. So opening a stream is retried.
_FIRST_DELAY = 0.02
_LONGEST_DELAY = 0.5
_REACH_TIMEOUT = 20.0
_FAILED = 1  # the exit code of a job that has none


class Share(NamedTuple):
    """The part of a task's CPUs and GPUs that one program asks for."""

    group: str
    cpus: float
    gpus: int


class Program(Struct, frozen=True):
    """A command to run beside a task, as `batchctl exec` does."""

    job_id: int
    service: str  # in place of the job
    task_index: int | None  # or the replica's number. None is the first
    command: list[str]
    env: dict[str, str]
    has_stdin: bool
    has_terminal: bool
    share: Share | None
    workdir: str
    stdout_file: str
    stderr_file: str
    append_files: bool
    request_id: str
    is_resumed: bool


class Execs:
    def __init__(
        self, commits: CommitLoop, job_cache: JobCache, watchers: Watchers, engine: Engine, stopping: asyncio.Event
    ) -> None:
        self._commits = commits
        self._job_cache = job_cache
        self._watchers = watchers
        self._engine = engine
        self._stopping = stopping
        self._attached: set[int] = set()

    async def exec(
        self, program: Program, size: frames.Resize, inputs: AsyncIterator[Input], by: Principal
    ) -> AsyncGenerator[Reply]:
        """Starts the program, or resumes its stream after a broken connection, and relays its input and output."""
        _check(program)
        job, index = await self._task_of(program, by)
        request = _open_request_for(program, job.policy.shape, size)
        line = shlex.join(program.command)

        async def find_host() -> AttemptId:
            return await self._commits.read(lambda state: execs.host_of(state, job, index, by))

        if program.is_resumed:
            attempt_id = await find_host()
        else:
            attempt_id = await self._commits.apply(
                lambda state, now: execs.on_exec(state, job, index, line, by, now), by
            )
        request["id"] = str(attempt_id)
        has_exited = False
        try:
            relay = await self._open_when_reached(attempt_id, request, find_host)
            async with aclosing(relay.run(inputs, program.has_stdin)) as replies:
                async for reply in replies:
                    has_exited = relay.has_exited
                    yield reply
        except Unavailable:  # The caller may resume it.
            raise
        except BaseException:
            if program.request_id and not has_exited and not self._stopping.is_set():
                with suppress(WrongState, Unavailable):
                    await self._open(attempt_id, request | {"is_abandoned": True})
            raise

    async def _task_of(self, program: Program, by: Principal) -> tuple[Job, int]:
        if program.service:
            return await self._commits.read(
                lambda state: execs.find_replica(state, program.service, program.task_index, by)
            )
        job = self._job_cache.job(program.job_id)
        by.check_may_change(job)  # First, so that no error tells another user which tasks the job has.
        return job, self._job_cache.task_index(job.id, program.task_index)

    async def _open_when_reached(
        self, attempt_id: AttemptId, request: frames.Open, find_host: Callable[[], Awaitable[AttemptId]]
    ) -> "_Relay":
        deadline = time.monotonic() + _REACH_TIMEOUT
        delay = _FIRST_DELAY
        while isinstance(relay := await self._open(attempt_id, request), WrongState):
            if await find_host() != attempt_id or time.monotonic() > deadline:
                raise relay
            delay = await _pause(delay)
        return relay

    async def attach(
        self, job_id: int, size: frames.Resize, inputs: AsyncIterator[Input], by: Principal
    ) -> AsyncGenerator[Reply]:
        """Relays the stdin or terminal of an interactive job, from its start until its end."""
        execs.check_may_attach(self._job_cache.job(job_id), by)
        if job_id in self._attached:
            raise WrongState(f"another client is attached to job {job_id}.", field="job_id")
        has_terminal = self._job_cache.submission(job_id).spec.tty
        relay = None
        self._attached.add(job_id)
        try:
            with self._watchers.watch(job_id) as watch:
                if relay := await self._open_when_started(job_id, size, watch):
                    async with aclosing(relay.run(inputs, has_stdin=True)) as replies:
                        async for reply in replies:
                            if isinstance(reply, Output) or reply["type"] != "exited":
                                yield reply
                while not (job := self._job_cache.job(job_id)).state.is_final:
                    await watch.changed()
        except Unavailable:  # The caller will attach again.
            raise
        except BaseException:
            if self._still_needs_client(job_id, has_terminal, relay) and not self._stopping.is_set():
                with suppress(Unavailable):  # The runner then ends the attempt, a little later.
                    await self._commits.apply(lambda state, now: execs.on_disconnect(state, job_id, has_terminal, now))
            raise
        finally:
            self._attached.remove(job_id)
        yield _exit_of(job)

    def _still_needs_client(self, job_id: int, has_terminal: bool, relay: "_Relay | None") -> bool:
        if relay:
            return not relay.has_exited and (has_terminal or not relay.has_whole_input)
        # If the job has started, only its runner knows whether it has all of its input.
        job = self._commits.find(job_id)
        return job is not None and job.started_at is None

    async def _open_when_started(self, job_id: int, size: frames.Resize, watch: Watch) -> "_Relay | None":
        """None if the job ends first."""
        index = self._job_cache.task_index(job_id, None)
        delay = _FIRST_DELAY
        while not self._job_cache.job(job_id).state.is_final:
            if not (attempt_id := await self._commits.read(lambda state: execs.attempt_on_node(state, job_id, index))):
                await watch.changed()
            elif isinstance(relay := await self._open(attempt_id, _open_request(str(attempt_id), size)), _Relay):
                return relay
            else:
                delay = await _pause(delay)
        return None

    async def _open(self, attempt_id: AttemptId, request: frames.Open) -> "_Relay | WrongState":
        """Opens a stream to the runner. A temporary refusal, which starts nothing, is returned. Others are raised."""
        with ExitStack() as unless_opened:
            stream = unless_opened.enter_context(closing(RunnerStream(self._engine, attempt_id)))
            if not await stream.receive():
                return _refusal("is on a node that is out of reach, or was started by a release without exec")
            await stream.send(request)
            match await stream.receive():
                case {"type": "opened", "offset": int(offset), "is_whole": bool(is_whole)}:
                    unless_opened.pop_all()
                    return _Relay(stream, offset, is_whole)
                case {"type": "refused", "problem": str(problem), "may_pass": True}:
                    return _refusal(problem)
                case {"type": "refused", "problem": str(problem)}:
                    raise _refusal(problem)
            raise _broken()


class _Relay:
    """Copies a caller's input to an open stream, and yields what the runner sends back."""

    def __init__(self, stream: RunnerStream, offset: int, has_whole_input: bool) -> None:
        self.has_whole_input = has_whole_input
        self.has_exited = False
        self._stream = stream
        self._sent = self._confirmed = offset
        self._window_moved = asyncio.Event()

    async def run(self, inputs: AsyncIterator[Input], has_stdin: bool) -> AsyncGenerator[Reply]:
        opened = frames.Opened(type="opened", offset=self._sent, is_whole=self.has_whole_input)
        sending = asyncio.create_task(self._send_all(inputs, has_stdin))
        with closing(self._stream):
            try:
                yield opened
                while not self.has_exited:
                    yield await self._receive(sending)
            finally:
                sending.cancel()
                await asyncio.gather(sending, return_exceptions=True)

    async def _receive(self, sending: asyncio.Task[None]) -> Reply:
        reply = await self._stream.receive()
        if isinstance(reply, Output):
            return reply
        if reply and reply["type"] == "confirmed":
            self._confirmed = reply["offset"]
            self._window_moved.set()
            return reply
        if reply and reply["type"] == "exited":
            self.has_exited = True
            return reply
        if sending.done() and (error := sending.exception()):
            raise error
        raise _broken()

    async def _send_all(self, inputs: AsyncIterator[Input], has_stdin: bool) -> None:
        try:
            if not has_stdin:
                await self._send({"type": "close_stdin"})
            async for message in inputs:
                await self._send(message)
            if not self.has_whole_input:
                raise Invalid("close_stdin", "was not sent before the requests ended, so the input may be cut short.")
        except Exception:
            self._stream.interrupt()
            raise

    async def _send(self, message: Input) -> None:
        if not isinstance(message, bytes):
            await self._stream.send(message)
            self.has_whole_input |= message["type"] == "close_stdin"
        elif self.has_whole_input:
            raise Invalid("stdin", "is closed. Set `start.stdin`, and send `close_stdin` after the last input.")
        elif len(message) > _LARGEST_INPUT:
            raise Invalid(
                "stdin", f"has {len(message):,} bytes, and the limit is {_LARGEST_INPUT:,}. Send it in pieces."
            )
        elif message:
            while self._sent - self._confirmed >= frames.STDIN_WINDOW:
                self._window_moved.clear()
                await self._window_moved.wait()
            self._sent += len(message)
            await self._stream.send(message)


def _check(program: Program) -> None:
    if program.service and program.job_id:
        raise Invalid("service", "cannot stand beside `job_id`. Give only one of them.")
    if not program.command:
        raise Invalid("command", "is empty. Name a program.")
    step = Step(command=tuple(program.command), env=program.env)
    step_checks.check_step("", step)
    job_checks.check_exec_size("command", job_checks.env_bytes(program.env) + checks.bytes_in("".join(step.command)))


def _open_request_for(program: Program, shape: Shape, size: frames.Resize) -> frames.Open:
    """The first message to the runner. The caller fills in the attempt's id."""
    checks.check_text("workdir", program.workdir, limits.PATH_BYTES)
    checks.check_label("request_id", program.request_id)
    request = _open_request("", size) | {"command": program.command, "env": program.env, "tty": program.has_terminal}
    request |= {"workdir": program.workdir, "request_id": program.request_id, "is_resumed": program.is_resumed}
    if program.stdout_file or program.stderr_file:
        request["files"] = file_names(program.stdout_file, program.stderr_file, program.append_files)
    if share := program.share:
        checks.check_label("share.group", share.group)
        for field, amount, most in (
            ("cpus", share.cpus, shape.cpu_milli / MILLI),
            ("gpus", share.gpus, shape.gpu_milli // MILLI),
        ):
            if not 0 <= amount <= most:
                raise Invalid(f"share.{field}", f"must be from 0 to the {most:g} that the task has, not {amount:g}.")
        group = share.group or uuid.uuid4().hex
        cpu_milli = round(share.cpus * MILLI)
        request["share"] = frames.Share(
            group=group, cpu_milli=cpu_milli, gpus=share.gpus, task_cpu_milli=shape.cpu_milli
        )
    return request


def _open_request(attempt_id: str, size: frames.Resize) -> frames.Open:
    return frames.Open(type="open", id=attempt_id, command=[], env={}, tty=False, size=size)


async def _pause(delay: float) -> float:
    """Returns the next delay."""
    await asyncio.sleep(delay)
    return min(2 * delay, _LONGEST_DELAY)


def _exit_of(job: Job) -> frames.Exited:
    if job.state is JobState.SUCCEEDED:
        return frames.Exited(type="exited", code=0, message="")
    message = job.failure.message if job.failure else "the job was cancelled"
    return frames.Exited(type="exited", code=job.exit_code or _FAILED, message=message)


def _refusal(problem: str) -> WrongState:
    return WrongState(f"the task {problem}.", field="job_id")


def _broken() -> Unavailable:
    return Unavailable("the server has lost its connection to the task's node.")
