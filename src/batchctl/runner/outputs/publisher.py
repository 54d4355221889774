"""Publishes outputs in a child process, so that the runner never waits for a disk.

Each job that has outputs to publish has one such process, so a job with a huge output or a slow disk delays no other.
It works in rounds. Every output that it holds takes one step, and then all that they need is synced together.
It outlives a runner that is killed, and finishes what it was sent.
"""

import errno
import fcntl
import glob
import json
import math
import os
import re
import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from batchctl.provenance import SCRATCH_PREFIX
from batchctl.runner import files, json_lines, linux, proc
from batchctl.runner.channels import Channel
from batchctl.runner.errors import SHORTAGE_DELAY
from batchctl.runner.outputs import publication, staging
from batchctl.runner.outputs.permits import Permits
from batchctl.runner.outputs.publication import SPARE, Steps
from batchctl.runner.outputs.staging import Request, Staging
from batchctl.runner.process_tree import ProcessTrees
from batchctl.runner.protocol import Assignment, Launch
from batchctl.runner.reactor import Callback, Reactor, Timer

OnAnswer = Callable[[str], None]

_IDLE_TIMEOUT = 0.1  # Too low, and short tasks each pay for a fork. Too high, and many small jobs leave many processes.
_POLL_INTERVAL = 0.02
_READ_SIZE = 120 * 1024  # malloc maps a larger buffer anew for each read.
_MOST_SINGLE_SYNCS = 4  # For no more paths than this, syncing a whole file system is never worth it.
_MOST_THREADS = 16
# syncfs(2) also writes what others have left unwritten. It is used while that is less than the sum of these.
_TOLERATED_BYTES, _TOLERATED_BYTES_A_PATH = 64 * 1024**2, 256 * 1024
_UNWRITTEN = re.compile(rb"^(?:Dirty|Writeback):\s+(\d+) kB", re.MULTILINE)
# ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. On others, such as FUSE, syncfs(2) may do less than fsync(2).
_HAVE_SYNCFS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}


class Publishers:
    def __init__(
        self, reactor: Reactor, process_trees: ProcessTrees, runner_directory: str, gateway_directory: int | None = None
    ) -> None:
        """With a `gateway_directory`, each output needs a permit from the socket there."""
        self.gateway_directory = gateway_directory
        self.reactor, self.process_trees, self.runner_directory = reactor, process_trees, runner_directory
        self.by_job: dict[str, _Publisher] = {}

    def staging_for(self, launch: Launch, assignment: Assignment) -> Staging | None:
        if not launch["output_dir"]:
            return None
        publisher = self.by_job.get(assignment["id"].partition(".")[0])
        return Staging(launch, assignment, self.runner_directory, publisher.spares if publisher else [])

    def send(self, output: Staging, request: Request, on_answer: OnAnswer, within: float = 0) -> None:
        """The answer is a message for the user. For a request to publish, it is empty unless that has failed.

        The request may wait for `within` seconds, to share its syncs with those that follow.
        """
        job_id = output.job_id
        if job_id not in self.by_job:
            try:
                self.by_job[job_id] = _Publisher(self, job_id)
            except OSError:  # A shortage of processes or descriptors delays the attempt, and does not fail it.
                self.reactor.after(SHORTAGE_DELAY, lambda: self.send(output, request, on_answer))
                return
        self.by_job[job_id].send(output, request, on_answer, within)


class _Publisher:
    """The runner's end of one process."""

    def __init__(self, publishers: Publishers, job_id: str) -> None:
        self._publishers, self._job_id = publishers, job_id
        self.spares: list[Staging] = []
        self._pending: dict[str, tuple[Staging, Request, OnAnswer]] = {}  # by scratch directory
        self._expects_more = False  # Another task was queued behind the latest.
        self._batch: list[Request] = []  # those of `_pending` that are not sent yet
        self._batch_due_at = math.inf
        self._timer = Timer(None)  # It sends the batch, or ends the process when that is idle.
        self._channel = Channel(publishers.reactor, self._on_answers, self._on_death)
        try:
            pid = os.fork() or _run(self._channel.child_end.fileno(), publishers)
        except OSError:
            self._channel.close()
            raise
        self._channel.child_end.close()
        publishers.process_trees.exclude(pid)

    def send(self, output: Staging, request: Request, on_answer: OnAnswer, within: float) -> None:
        self._pending[request["scratch"]] = output, request, on_answer
        self._expects_more = request["is_reused"]
        self._batch.append(request)
        if not within:
            self._send_batch()
        elif (due_at := time.monotonic() + within) < self._batch_due_at:
            self._batch_due_at = due_at
            self._after(within, self._send_batch)

    def _send_batch(self) -> None:
        self._timer.cancel()
        self._channel.send(b"".join(map(json_lines.encode, self._batch)))
        self._batch, self._batch_due_at = [], math.inf

    def _after(self, delay: float, callback: Callback) -> None:
        self._timer.cancel()
        self._timer = self._publishers.reactor.after(delay, callback)

    def _on_answers(self, lines: list[bytes]) -> None:
        for line in lines:
            with suppress(json.JSONDecodeError):  # The publisher died in the middle of a line.
                self._on_answer(*json.loads(line))

    def _on_answer(self, scratch: str, message: str) -> None:
        output, _, on_answer = self._pending.pop(scratch)
        if message == SPARE:
            self.spares.append(output)
            message = ""
        if self.spares and not (self._pending or self._expects_more):
            # This may be the job's last task. Its result waits, so that a finished job has no scratch directories.
            last = self.spares.pop()
            self._discard_spares()
            self.send(last, last.request("discard"), lambda _: on_answer(message), 0)
            return
        if not self._pending:
            self._after(_IDLE_TIMEOUT, self._on_idle)
        on_answer(message)

    def _on_idle(self) -> None:
        if self.spares:
            self._discard_spares()
        else:
            self._close()

    def _discard_spares(self) -> None:
        while self.spares:
            spare = self.spares.pop()
            self._publishers.send(spare, spare.request("discard"), lambda _: None)

    def _on_death(self) -> None:
        self._close()
        self._discard_spares()
        for output, request, on_answer in self._pending.values():
            if request["is_repeat"]:
                on_answer(f"the process that publishes outputs died twice. Look for them in {request['scratch']!r}")
            else:
                self._publishers.send(output, request | {"is_repeat": True}, on_answer)

    def _close(self) -> None:
        self._timer.cancel()
        self._channel.close()
        del self._publishers.by_job[self._job_id]


def have_finished(runner_directory: str, timeout: float) -> bool:
    """Waits for the publishers of a dead runner, each of which holds a lock on its directory. Blocks."""
    deadline = time.monotonic() + timeout
    with suppress(FileNotFoundError), _opened(runner_directory) as fd:
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_INTERVAL)
    return True


def recover(scratch: str, partial: str) -> str:
    """Publishes or keeps one output that a dead runner left, and returns a message for the user. Blocks."""
    return _take_all(scratch, publication.steps_after_crash(scratch, partial))


def publish(request: Request) -> str:
    """Publishes one output in this process. Returns a message for the user if that fails. Blocks."""
    return _take_all(request["scratch"], publication.steps_of(request))


def _take_all(scratch: str, of_one_output: Steps) -> str:
    steps, answers = {scratch: of_one_output}, dict[str, str]()
    errors: dict[str, OSError] = {}
    while steps:
        errors = _sync(_advance(steps, errors, answers))
    return answers[scratch]


def discard_spares(runner: str, scratches: Collection[str]) -> None:
    """Removes the empty scratch directories that a dead runner had beside those of its attempts. Blocks."""
    for parent in set(map(os.path.dirname, scratches)):
        for spare in glob.glob(glob.escape(f"{parent}/{SCRATCH_PREFIX}{runner}-") + "*[0-9]"):
            if not publication.has_data(spare):
                staging.discard(spare)


def _run(fd: int, publishers: Publishers) -> NoReturn:
    """The child. It keeps the runner's signal handlers, which do nothing, so a logout does not cut it short."""
    try:
        permits = None
        if publishers.gateway_directory is not None:
            os.fchdir(publishers.gateway_directory)
            permits = Permits()
        linux.close_inherited_fds(keep=fd)
        os.setsid()
        proc.stamp_children(0)  # It would otherwise be ended with the attempt whose stamp it has inherited.
        with suppress(OSError):
            fcntl.flock(os.open(publishers.runner_directory, os.O_RDONLY), fcntl.LOCK_SH)
        _serve(socket.socket(fileno=fd), permits)
    finally:
        os._exit(0)


def _serve(runner: socket.socket, permits: Permits | None) -> None:
    decoder, is_open, is_busy = json_lines.Decoder(), True, False
    steps: dict[str, Steps] = {}  # by scratch directory
    errors: dict[str, OSError] = {}
    while is_open or steps:
        poll = select.poll()
        if is_open:
            poll.register(runner, select.POLLIN)
        if poll.poll(0 if is_busy else 1000 * _POLL_INTERVAL if steps else None):
            data = _receive(runner)
            is_open, requests = bool(data), decoder.feed(data)
            steps |= {request["scratch"]: publication.steps_of(request, permits) for request in requests}
        answers: dict[str, str] = {}
        wanted = _advance(steps, errors, answers)
        if answers:
            with suppress(ConnectionError):
                runner.sendall(b"".join(map(json_lines.encode, answers.items())))
        errors, is_busy = _sync(wanted), any(wanted.values())


def _receive(runner: socket.socket) -> bytes:
    with suppress(ConnectionError):
        return runner.recv(_READ_SIZE)
    return b""


def _advance(steps: dict[str, Steps], errors: dict[str, OSError], answers: dict[str, str]) -> dict[str, list[str]]:
    """Moves those that end from `steps` to `answers`, and returns what the others need synced."""
    wanted = {}
    for scratch, generator in list(steps.items()):
        try:
            wanted[scratch] = generator.throw(errors[scratch]) if scratch in errors else next(generator)
        except StopIteration as end:
            answers[scratch] = end.value
            del steps[scratch]
    return wanted


def _sync(wanted: dict[str, list[str]]) -> dict[str, OSError]:
    """Returns an error for each scratch directory of which a path could not be synced."""
    paths = {path for own in wanted.values() for path in own}
    if len(paths) > _MOST_SINGLE_SYNCS:
        with suppress(OSError):  # Syncing each path then shows which output has the error.
            paths = _sync_file_systems(paths)
    failed = _sync_each(paths)
    errors = {}
    for scratch, own in wanted.items() if failed else ():
        for error in filter(None, map(failed.get, own)):
            errors[scratch] = error
            if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                break
        else:
            # A task may write what we cannot open or name, and only syncfs(2) reaches that.
            with suppress(OSError), _opened(scratch) as fd:
                if scratch in errors:
                    linux.syncfs(fd)
                    del errors[scratch]
    return errors


def _sync_file_systems(paths: Iterable[str]) -> set[str]:
    """Syncs whole file systems where that is cheaper than syncing each path. Returns the paths that are left."""
    by_device: dict[int, list[str]] = {}
    tolerated = _TOLERATED_BYTES
    for path in paths:
        status = os.stat(path)
        by_device.setdefault(status.st_dev, []).append(path)
        tolerated += status.st_size + _TOLERATED_BYTES_A_PATH
    is_quiet = 1024 * sum(map(int, _UNWRITTEN.findall(Path("/proc/meminfo").read_bytes()))) < tolerated
    left = set()
    for own in by_device.values():
        with _opened(own[0]) as fd:
            if is_quiet and linux.file_system_type(fd) in _HAVE_SYNCFS:
                linux.syncfs(fd)
            else:
                left.update(own)
    return left


def _sync_each(paths: Collection[str]) -> dict[str, OSError]:
    """From several threads, as a file system commits its journal once for all the syncs that wait for it."""
    waiting, failed = list(paths), {}

    def work() -> None:
        with suppress(IndexError):
            while path := waiting.pop():
                try:
                    files.sync(path)
                except OSError as error:
                    failed[path] = error

    threads: list[threading.Thread] = []
    with suppress(RuntimeError):  # There are no more threads to be had.
        while len(threads) < min(len(paths) // _MOST_SINGLE_SYNCS, _MOST_THREADS):
            (thread := threading.Thread(target=work)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return failed


@contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)
