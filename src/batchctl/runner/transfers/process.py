"""The process that does one job's transfers, in threads. It is a fork of the runner, and ends with it."""

import itertools
import os
import queue
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypedDict

from batchctl import trees
from batchctl.buckets import BucketError
from batchctl.buckets.bucket import Buckets
from batchctl.errors import quoted
from batchctl.runner import files
from batchctl.runner.ipc import json_lines
from batchctl.runner.launch_options import Transfer
from batchctl.runner.outputs.fencing import Refused
from batchctl.runner.processes import proc
from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.transfers import server
from batchctl.runner.transfers.cache import Cache
from batchctl.runner.transfers.directories import AttemptDirectories, Workdir, warning_of_dropped
from batchctl.runner.transfers.objects import Objects
from batchctl.runner.transfers.remotes import Contents, Operation, Sink, Source, TransferError

_READ_SIZE = 64 * 1024
_LONGEST_PROBLEM = 2000
_MOST_THREADS = 32  # Too low, and small transfers wait for a distant bucket. Too high, and they wait for the GIL.
# While requests wait for a thread, answers are collected for this long, so that the runner is woken once for many.
_BATCH_DELAY = 0.02
_MOST_MISSES = 4  # Fetching ahead stops when it has been in vain this many times more often than it has helped.

Kind = Literal["fetch", "store", "discard", "cancel", "check"]


class Request(TypedDict):
    """`store` and `discard` end an attempt's transfers, and `cancel` cuts short the one that is under way.

    `check` only asks for a warning about what is new in the copy of the working directory.
    """

    type: Kind
    name: str
    assignment: Assignment


class Answer(TypedDict, total=False):
    name: str
    type: str  # of the request
    problem: str
    # After a fetch, the paths that take the place of the launch's. Those that stay are left out.
    workdir: str
    input: str
    input_root: str
    output_dir: str
    input_size: int
    warnings: list[str]  # about what the attempt wrote and nobody keeps


def serve(launch: Launch, transfer: Transfer, runner: socket.socket) -> None:
    proc.stamp_children(0)  # It would otherwise be ended with the attempt whose stamp it has inherited.
    os.umask(launch["umask"])
    with suppress(OSError):  # Otherwise its threads interrupt each other at every system call, to pass the GIL.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    job = _Job(launch, transfer, runner)
    decoder = json_lines.Decoder()
    with suppress(ConnectionError):
        while data := runner.recv(_READ_SIZE):
            for request in decoder.feed(data):
                job.on_request(request)
    job.close()


def _remotes_of(launch: Launch, transfer: Transfer, cache: Cache) -> tuple[Source | None, Sink | None]:
    sources: dict[str, Source] = {"blobs": server.Blobs(cache), "server": server.ServerFiles(cache)}
    sink = server.ServerOutputs(launch, may_be_shared=transfer["sink"] == "server") if transfer["sink"] else None
    if "objects" in (transfer["source"], transfer["sink"]):
        storage = Buckets.for_job(launch["bucket_access"], launch["env"])
        sources["objects"] = objects = Objects(launch, storage, transfer["is_remote"])
        if transfer["sink"] == "objects":
            return sources.get(transfer["source"]), objects
    return sources.get(transfer["source"]), sink


class _Call:
    """Work that runs once. Whoever needs it done calls `finish`, and so never waits for a thread to become free."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()

    def finish(self) -> None:
        with self._lock:
            work, self._work = self._work, None
            if work:
                work()


class _Threads:
    """A pool of threads. `ThreadPoolExecutor` is slow to load, and a job of one task would wait for that."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._count = 0
        self._unfinished: set[_Call] = set()

    def start(self, work: Callable[[], None]) -> _Call:
        """One thread at a time may call it."""
        self._unfinished.add(call := _Call(work))
        self.waiting.put(call)
        if self._count < min(len(self._unfinished), _MOST_THREADS):
            self._count += 1
            threading.Thread(target=self._serve).start()
        return call

    def _serve(self) -> None:
        while True:
            (call := self.waiting.get()).finish()
            self._unfinished.remove(call)


@dataclass(slots=True)
class _Attempt:
    """The transfers of one attempt, or of a task that may come next, whose input is fetched ahead."""

    name: str
    operation: Operation
    input_path: str  # its input, as the job names it
    latest: _Call | None = None  # Its requests are carried out in order, so each finishes the one before.
    fetched: os.stat_result | None = None  # the copy of its input, as it was at first

    def finish_latest(self) -> None:
        if self.latest:
            self.latest.finish()


class _Job:
    """Carries out the runner's requests in threads, and sends it the answers."""

    def __init__(self, launch: Launch, transfer: Transfer, runner: socket.socket) -> None:
        self._input_root = launch["input_root"]
        self._transfer = transfer
        self._runner = runner
        cache = Cache(transfer["cache"], transfer["cache_size"])
        self._source, self._sink = _remotes_of(launch, transfer, cache)
        self._workdir = Workdir(launch, transfer, server.Blobs(cache))
        self._inputs = AttemptDirectories(f"{transfer['directory']}/inputs")
        self._outputs = AttemptDirectories(f"{transfer['directory']}/outputs")
        self._attempts: dict[str, _Attempt] = {}  # by name
        self._ahead: dict[str, _Attempt] = {}  # by input, those that are fetched ahead
        self._misses_left = _MOST_MISSES
        self._ahead_names = map(f"ahead-{os.getpid()}-{{}}".format, itertools.count())
        self._lock = threading.Lock()
        self._threads = _Threads()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        threading.Thread(target=self._send_answers).start()

    def on_request(self, request: Request) -> None:
        name, kind, assignment = request["name"], request["type"], request["assignment"]
        with self._lock:
            if not (attempt := self._attempts.get(name)):
                attempt = _Attempt(name, Operation(assignment), assignment["identity"].get("BATCH_INPUT", ""))
            if kind in ("cancel", "discard"):
                attempt.operation.cancelled.set()
            if kind not in ("cancel", "check"):
                self._attempts[name] = attempt
            if kind != "cancel":
                attempt.latest = self._threads.start(partial(self._answer, kind, attempt, attempt.latest))

    def close(self) -> None:
        for input_path in list(self._ahead):
            self._drop_fetched_ahead(input_path)

    def _send_answers(self) -> None:
        with suppress(ConnectionError):
            while True:
                answers = [self._answers.get()]
                if not self._threads.waiting.empty():
                    time.sleep(_BATCH_DELAY)
                answers += [self._answers.get() for _ in range(self._answers.qsize())]
                self._runner.sendall(b"".join(map(json_lines.encode, answers)))

    def _answer(self, kind: Kind, attempt: _Attempt, earlier: _Call | None) -> None:
        answer = Answer(name=attempt.name, type=kind)
        if earlier:
            earlier.finish()
        try:
            if kind == "fetch":
                self._prepare(attempt, answer)
            elif kind == "check":
                answer["warnings"] = self._workdir.occasional_warnings()
            else:
                self._finish(attempt, answer, has_succeeded=kind == "store")
        except Exception as error:
            answer["problem"] = _cause_of(error)[:_LONGEST_PROBLEM]
        self._answers.put(answer)

    def _prepare(self, attempt: _Attempt, answer: Answer) -> None:
        name, operation, input_path = attempt.name, attempt.operation, attempt.input_path
        with _failing_with("cannot copy its working directory"):
            if copy := self._workdir.prepare(operation):
                answer["workdir"] = copy
        if self._source and input_path:
            if self._transfer["source"] == "server" and (in_copy := self._workdir.find(input_path)):
                answer["input"] = in_copy
            else:
                with _failing_with("cannot fetch its input", input_path):
                    self._take_fetched_ahead(attempt)
                    self._fetch(attempt)
            if attempt.fetched:
                root = answer["input_root"] = self._inputs.path(name)
                answer["input"], answer["input_size"] = f"{root}/{self._place_of(input_path)}", attempt.fetched.st_size
            if upcoming := operation.assignment.get("upcoming_input"):
                self._fetch_ahead(operation.assignment, upcoming)
        if self._sink and not self._sink.is_reachable(operation):
            answer["output_dir"] = self._outputs.path(name)
            with _failing_with("cannot make a directory for its output"):
                self._outputs.make(name, operation.assignment["output"])

    def _fetch(self, attempt: _Attempt) -> None:
        if self._source and not attempt.fetched:
            attempt.operation.check()
            place = self._place_of(attempt.input_path)
            self._inputs.make(attempt.name, place)
            path = f"{self._inputs.path(attempt.name)}/{place}"
            if self._source.fetch(attempt.operation, attempt.input_path, path):
                attempt.fetched = os.stat(path)

    def _place_of(self, input_path: str) -> str:
        """Where the copy of an input goes: it keeps its path below the input root, or else its name."""
        if self._input_root:
            return input_path.removeprefix(self._input_root).lstrip("/")
        return os.path.basename(input_path)

    def _fetch_ahead(self, assignment: Assignment, input_path: str) -> None:
        """Fetches an input whose task has not come yet. It may go to another node."""

        def fetch() -> None:
            with suppress(Exception):  # Its own attempt will try again, and report the error.
                self._fetch(guess)

        guess = _Attempt(next(self._ahead_names), Operation(assignment), input_path)
        with self._lock:
            if input_path not in self._ahead and self._misses_left > 0:
                guess.latest = self._threads.start(fetch)
                self._ahead[input_path] = guess
            oldest = list(self._ahead)[: -2 * len(self._attempts) - 1]
            self._misses_left -= len(oldest)
        for unused in oldest:
            self._drop_fetched_ahead(unused)

    def _take_fetched_ahead(self, attempt: _Attempt) -> None:
        if not (guess := self._ahead.pop(attempt.input_path, None)):
            return
        self._misses_left += 1
        guess.operation.cancelled = attempt.operation.cancelled
        guess.finish_latest()
        if guess.fetched:
            os.rename(self._inputs.path(guess.name), self._inputs.path(attempt.name))
            attempt.fetched = guess.fetched
        else:
            files.remove_tree(self._inputs.path(guess.name))

    def _drop_fetched_ahead(self, input_path: str) -> None:
        if guess := self._ahead.pop(input_path, None):
            guess.operation.cancelled.set()
            guess.finish_latest()
            files.remove_tree(self._inputs.path(guess.name))

    def _finish(self, attempt: _Attempt, answer: Answer, has_succeeded: bool) -> None:
        """Stores the output of an attempt that has succeeded, and removes its directories."""
        written = self._outputs.contents(attempt.name)
        is_remote = self._transfer["is_remote"]
        warnings = answer["warnings"] = []
        try:
            if changed := self._remove_input(attempt):
                warnings.append(warning_of_dropped(changed, "in or beside the copy of an input"))
            if _is_empty(written, attempt.operation.assignment["output"]):
                files.remove_tree(self._outputs.path(attempt.name))
            elif has_succeeded:
                self._store(attempt, written)
            elif is_remote:
                warnings.append("the node drops the unfinished output of a task, since only a whole one is sent")
        finally:
            with self._lock:
                del self._attempts[attempt.name]
                is_last = not self._attempts
            if is_last:
                self._inputs.remove_spares()
                self._outputs.remove_spares()
            if is_remote:
                self._workdir.note_artifacts(attempt.operation.assignment)
                if is_last:
                    warnings += self._workdir.warnings()

    def _store(self, attempt: _Attempt, written: Contents) -> None:
        assert self._sink
        directory = self._outputs.path(attempt.name)
        try:
            self._sink.store(attempt.operation, directory, written)
        except Exception as error:
            kept = "" if self._transfer["is_remote"] else f". What it wrote is kept in {directory!r}"
            raise TransferError(f"cannot store its output: {_cause_of(error)}{kept}") from None
        self._outputs.remove(attempt.name, attempt.operation.assignment["output"], written)

    def _remove_input(self, attempt: _Attempt) -> list[str]:
        """Removes the copy of the input, and returns the files that its task has written in or beside it."""
        place, contents = self._place_of(attempt.input_path), self._inputs.contents(attempt.name)
        self._inputs.remove(attempt.name, place, contents)
        if not (fetched := attempt.fetched):
            return []
        return [
            path
            for path, status in contents.items()
            if status
            and stat.S_ISREG(status.st_mode)
            and (path, status.st_size, status.st_mtime_ns) != (place, fetched.st_size, fetched.st_mtime_ns)
        ]


def _is_empty(written: Contents, output: str) -> bool:
    """Whether the task has written nothing. The directories above its output were there before it."""
    return all(output.startswith(f"{path}/") for path in written)


@contextmanager
def _failing_with(problem: str, name: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        what = f"{problem} {quoted(name)}" if name else problem
        raise TransferError(f"{what}: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> str:
    if isinstance(error, TransferError | BucketError | Refused | trees.Damaged):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{quoted(os.fsdecode(error.filename))}: {error.strerror}" if error.filename else error.strerror
    return ascii(error)[:300]
