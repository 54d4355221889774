"""The process that does one job's transfers, each in a thread. It is a fork of the runner, and ends with it.

It works in the job's directory on this node:

    work/           the copy of the working directory, which the job's tasks share
    inputs/NAME/    one attempt's input
    outputs/NAME/   where the runner publishes that attempt's output, which is then stored from here

NAME is new for each attempt, and both are removed when it ends. Only an output that was not stored stays.
"""

import fcntl
import itertools
import os
import queue
import socket
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn, TypedDict, TypeVar

from batchctl import trees, units
from batchctl.buckets import BucketError
from batchctl.buckets.bucket import Buckets
from batchctl.data import artifacts, log_files
from batchctl.errors import quoted
from batchctl.runner import files, json_lines, linux, proc
from batchctl.runner.outputs.permits import Refused
from batchctl.runner.protocol import Assignment, Launch, Transfer
from batchctl.runner.transfers import server
from batchctl.runner.transfers.cache import Cache
from batchctl.runner.transfers.objects import Objects
from batchctl.runner.transfers.remotes import Operation, Sink, Source, TransferError

_READ_SIZE = 64 * 1024
_CLOCK_TICK = 0.002  # of the times of files
_LONGEST_PROBLEM = 2000
_MOST_NAMED = 5
_COPY = "work"
_CHECKED = "checked"  # Its time is when the copy was last known to hold nothing new.
_Result = TypeVar("_Result")
_Done = threading.Event
_Call = tuple[Callable[[], None], _Done]
_Stamp = tuple[str, int, int]  # a file's path, size and time


class Request(TypedDict):
    """`store` and `discard` end an attempt's transfers, and `cancel` cuts short the one that is under way."""

    type: Literal["fetch", "store", "discard", "cancel"]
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
    warnings: list[str]  # about what the attempt wrote and nobody keeps


def remotes_of(launch: Launch, transfer: Transfer, cache: Cache) -> tuple[Source | None, Sink | None]:
    sources: dict[str, Source] = {"blobs": server.Blobs(cache), "server": server.ServerFiles(cache)}
    sink = server.ServerOutputs(launch, may_be_shared=transfer["sink"] == "server") if transfer["sink"] else None
    if "objects" in (transfer["source"], transfer["sink"]):
        storage = Buckets.of_job(launch["bucket_access"], launch["env"])
        sources["objects"] = objects = Objects(launch, storage, transfer["is_remote"])
        if transfer["sink"] == "objects":
            return sources.get(transfer["source"]), objects
    return sources.get(transfer["source"]), sink


def run(launch: Launch, transfer: Transfer, fd: int, runner_directory: int) -> NoReturn:
    try:
        os.fchdir(runner_directory)
        linux.close_inherited_fds(keep=fd)
        os.setsid()
        proc.stamp_children(0)  # It would otherwise be ended with the attempt whose stamp it has inherited.
        os.umask(launch["umask"])
        with suppress(OSError):  # Otherwise its threads interrupt each other at every system call, to pass the GIL.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        _Job(launch, transfer, socket.socket(fileno=fd)).serve()
    finally:
        os._exit(0)


class _Job:
    def __init__(self, launch: Launch, transfer: Transfer, runner: socket.socket) -> None:
        self._launch, self._transfer, self._runner = launch, transfer, runner
        self._directory = transfer["directory"]
        cache = Cache(transfer["cache"], transfer["cache_size"])
        self._source, self._sink = remotes_of(launch, transfer, cache)
        self._workdir = _Workdir(launch, transfer, server.Blobs(cache))
        self._operations: dict[str, tuple[Operation, _Done]] = {}  # by name, with the latest request
        self._ahead: dict[str, tuple[str, Operation, _Done]] = {}  # by input, with the name that it has
        self._fetched_ahead: set[str] = set()
        self._as_fetched: dict[str, set[_Stamp]] = {}  # by name
        self._threads, self._directories = _Threads(), _Directories()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def serve(self) -> None:
        decoder = json_lines.Decoder()
        with suppress(ConnectionError):
            while data := self._runner.recv(_READ_SIZE):
                for request in decoder.feed(data):
                    self._on_request(request)
        for given in list(self._ahead):
            self._drop_ahead(given)

    def _on_request(self, request: Request) -> None:
        name, kind = request["name"], request["type"]
        with self._lock:
            operation, earlier = self._operations.get(name, (Operation(request["assignment"], threading.Event()), None))
            if kind in ("cancel", "discard"):
                operation.cancelled.set()
            if kind != "cancel":
                self._operations[name] = operation, self._threads.start(self._answer, kind, name, operation, earlier)

    def _answer(self, kind: str, name: str, operation: Operation, earlier: _Done | None) -> None:
        answer = Answer(name=name, type=kind)
        if earlier:
            earlier.wait()
        try:
            if kind == "fetch":
                self._fetch(name, operation, answer)
            else:
                self._finish(name, operation, kind == "store", answer)
        except Exception as error:
            answer["problem"] = _cause_of(error)[:_LONGEST_PROBLEM]
        with self._lock, suppress(ConnectionError):
            self._runner.sendall(json_lines.encode(answer))

    def _fetch(self, name: str, operation: Operation, answer: Answer) -> None:
        given = operation.assignment["identity"].get("BATCH_INPUT", "")
        if copy := _or_fail("cannot copy its working directory", lambda: self._workdir.prepare(operation)):
            answer["workdir"] = copy
        if (source := self._source) and given:
            problem = f"cannot fetch its input {quoted(given)}"
            if self._transfer["source"] == "server" and (in_copy := self._workdir.find(given)):
                answer["input"] = in_copy
            elif self._take_ahead(operation, given, name) or _or_fail(
                problem, lambda: self._input(source, operation, given, name)
            ):
                answer["input"], answer["input_root"] = self._place_of(given, name), self._inputs(name)
                self._as_fetched[name] = _stamps_in(self._inputs(name))
            if upcoming := operation.assignment.get("upcoming_input"):
                self._fetch_ahead(source, operation.assignment, upcoming)
        if self._sink and not self._sink.is_reachable(operation):
            answer["output_dir"] = self._outputs(name)
            _or_fail("cannot make a directory for its output", lambda: self._directories.make(self._outputs(name)))

    def _input(self, source: Source, operation: Operation, given: str, name: str) -> bool:
        self._directories.make(self._inputs(name))
        if (parent := os.path.dirname(place := self._place_of(given, name))) != self._inputs(name):
            os.makedirs(parent)
        return source.fetch(operation, given, place)

    def _fetch_ahead(self, source: Source, assignment: Assignment, given: str) -> None:
        def fetch() -> None:
            with suppress(Exception):  # Its own attempt will try again, and report the error.
                if self._input(source, operation, given, name):
                    self._fetched_ahead.add(name)

        name, operation = f"ahead-{os.getpid()}-{next(self._numbers)}", Operation(assignment, threading.Event())
        with self._lock:
            if given not in self._ahead:
                self._ahead[given] = name, operation, self._threads.start(fetch)
            # The oldest was meant for a task that has gone elsewhere.
            surplus = list(self._ahead)[: -2 * len(self._operations) - 1]
        for one in surplus:
            self._drop_ahead(one)

    def _take_ahead(self, operation: Operation, given: str, name: str) -> bool:
        if not (ahead := self._ahead.pop(given, None)):
            return False
        its_name, its_operation, done = ahead
        while not done.wait(0.25):
            if operation.cancelled.is_set():
                its_operation.cancelled.set()
        if its_name not in self._fetched_ahead:
            files.remove_tree(self._inputs(its_name))
            return False
        self._fetched_ahead.remove(its_name)
        os.rename(self._inputs(its_name), self._inputs(name))
        return True

    def _drop_ahead(self, given: str) -> None:
        if ahead := self._ahead.pop(given, None):
            name, operation, done = ahead
            operation.cancelled.set()
            done.wait()
            self._fetched_ahead.discard(name)
            files.remove_tree(self._inputs(name))

    def _finish(self, name: str, operation: Operation, is_good: bool, answer: Answer) -> None:
        outputs, sink, is_stored = self._outputs(name), self._sink, False
        try:
            if is_good and sink and os.path.isdir(outputs):
                _or_fail("cannot store its output", lambda: sink.store(operation, outputs))
                is_stored = True
        except TransferError as error:
            if self._transfer["is_remote"]:
                raise
            raise TransferError(f"{error}. What it wrote is kept in {outputs!r}") from None
        finally:
            with suppress(OSError):
                (self._directories.remove if is_stored else os.rmdir)(outputs)
            warnings = answer["warnings"] = []
            if name in self._as_fetched and (new := _stamps_in(self._inputs(name)) - self._as_fetched.pop(name)):
                warnings.append(_dropping({path for path, _, _ in new}, "in or beside the copy of an input"))
            if self._transfer["is_remote"] and not is_good and _stamps_in(outputs):
                warnings.append("the node drops the unfinished output of a task, since only a whole one is sent")
            self._directories.remove(self._inputs(name))
            with self._lock:
                del self._operations[name]
                is_last = not self._operations
            if is_last:
                self._directories.remove_spares()
            if self._transfer["is_remote"]:
                warnings += filter(None, [self._workdir.on_attempt_end(operation.assignment, is_last)])

    def _place_of(self, given: str, name: str) -> str:
        """It keeps its path below the input root, or else its name."""
        root = self._launch["input_root"]
        return f"{self._inputs(name)}/{given.removeprefix(root).lstrip('/') if root else os.path.basename(given)}"

    def _inputs(self, name: str) -> str:
        return f"{self._directory}/inputs/{name}"

    def _outputs(self, name: str) -> str:
        return f"{self._directory}/outputs/{name}"


def remove_unchanged(directory: str) -> None:
    """Leaves in a job's copy of its working directory only what its tasks have written. Blocks."""
    with suppress(OSError):
        since = os.stat(f"{directory}/{_CHECKED}").st_mtime_ns
        for path, status in reversed(list(files.walk(f"{directory}/{_COPY}"))):
            if status and status.st_ctime_ns <= since:
                with suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)


class _Workdir:
    def __init__(self, launch: Launch, transfer: Transfer, blobs: server.Blobs) -> None:
        self._original, self._kind, self._blobs = launch["workdir"], transfer["workdir"], blobs
        self._directory = transfer["directory"]
        self._copy = f"{self._directory}/{_COPY}"
        self._checked = f"{self._directory}/{_CHECKED}"
        self._chosen: str | None = None if self._kind else ""
        self._collected: set[str] = set()
        self._lock = threading.Lock()

    def prepare(self, operation: Operation) -> str:
        """Returns the copy, or nothing if the original is used."""
        with self._lock:
            if self._chosen is None:
                may_be_shared = self._kind == "snapshot" and os.path.isdir(self._original)
                if may_be_shared and not os.path.isdir(self._copy) and server.is_shared(operation, self._original):
                    self._chosen = ""
                else:
                    self._make_copy(operation)
                    self._chosen = self._copy
            return self._chosen

    def find(self, path: str) -> str:
        """The copy of a file, if there is one."""
        if not (self._chosen and files.lies_in(self._original, path)):
            return ""
        in_copy = os.path.join(self._chosen, os.path.relpath(path, self._original))
        return in_copy if os.path.exists(in_copy) else ""

    def on_attempt_end(self, assignment: Assignment, is_last: bool) -> str:
        """After the last attempt here, returns a notice of what tasks have written in the copy and nobody keeps."""
        with suppress(FileNotFoundError, artifacts.Damaged):
            found = artifacts.items_after(log_files.artifacts_path(assignment["log"]), 0)
            self._collected.update(item.path for _, item in found if isinstance(item, artifacts.Entry))
        if not (is_last and os.path.exists(self._checked)):
            return ""
        since = os.stat(self._checked).st_mtime_ns
        os.utime(self._checked)
        changed = (
            os.path.relpath(path, self._copy)
            for path, status in files.walk(self._copy)
            if status and status.st_ctime_ns > since and os.path.isfile(path) and "/__pycache__/" not in path
        )
        if not (written := {*changed} - self._collected):
            return ""
        return f"{_dropping(written, 'in the copy of its working directory')}, or name them with --artifact"

    def _make_copy(self, operation: Operation) -> None:
        os.makedirs(self._directory, exist_ok=True)
        with open(f"{self._directory}/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another runner may have tasks of this job too.
            if not os.path.isdir(self._copy):
                files.remove_tree(unfinished := f"{self._copy}-unfinished")
                os.mkdir(unfinished)
                if self._kind != "empty":
                    self._blobs.copy_workdir(operation, unfinished)
                open(self._checked, "w").close()
                while os.fstat(lock.fileno()).st_ctime_ns <= os.stat(self._checked).st_mtime_ns:
                    time.sleep(_CLOCK_TICK)  # What a task writes must get a later time.
                    os.utime(lock.fileno())
                os.rename(unfinished, self._copy)


def _stamps_in(directory: str) -> set[_Stamp]:
    found = files.walk(directory) if os.path.isdir(directory) else ()
    return {
        (path[len(directory) + 1 :], status.st_size, status.st_mtime_ns)
        for path, status in found
        if status and stat.S_ISREG(status.st_mode)
    }


def _dropping(paths: set[str], place: str) -> str:
    names = ", ".join(map(quoted, sorted(paths)[:_MOST_NAMED])) + ", ..." * (len(paths) > _MOST_NAMED)
    problem = f"the node drops {units.count(len(paths), 'file')} that the job wrote {place}: {names}"
    return f"{problem}. To keep files, write them to $BATCH_OUTPUT"


class _Threads:
    """Runs each piece of work at once. Starting a thread costs as much as a small transfer, so they are used again."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[_Call]] = []

    def start(self, work: Callable[..., None], *arguments: object) -> _Done:
        try:
            calls = self._idle.pop()
        except IndexError:
            calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[calls]).start()
        calls.put((partial(work, *arguments), done := _Done()))
        return done

    def _serve(self, calls: "queue.SimpleQueue[_Call]") -> None:
        while True:
            work, done = calls.get()
            try:
                work()
            finally:
                done.set()
            self._idle.append(calls)


class _Directories:
    """Makes and removes the directories of attempts. Renaming an emptied one is several times as fast as either."""

    def __init__(self) -> None:
        self._spares: defaultdict[str, list[str]] = defaultdict(list)  # by parent

    def make(self, path: str) -> None:
        try:
            os.rename(self._spares[os.path.dirname(path)].pop(), path)
        except (IndexError, OSError):
            os.makedirs(path)

    def remove(self, path: str) -> None:
        try:
            if os.path.islink(path):
                raise NotADirectoryError
            for name in os.listdir(path):
                os.unlink(f"{path}/{name}")
        except OSError:
            files.remove_tree(path)
        else:
            self._spares[os.path.dirname(path)].append(path)

    def remove_spares(self) -> None:
        for spares in list(self._spares.values()):
            with suppress(IndexError):
                while True:
                    files.remove_tree(spares.pop())


def _or_fail(problem: str, work: Callable[[], _Result]) -> _Result:
    try:
        return work()
    except Exception as error:
        raise TransferError(f"{problem}: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> str:
    if isinstance(error, TransferError | BucketError | Refused | trees.Damaged):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{quoted(os.fsdecode(error.filename))}: {error.strerror}" if error.filename else error.strerror
    return ascii(error)[:300]
