"""Publishes outputs in a child process, so that the runner never waits for a disk.

Each job that has outputs to publish has one such process, so a job with a huge output or a slow disk delays no other.
It works in rounds. Every output that it holds takes one step, and then all that they need is synced together.
While short tasks follow each other, the runner collects their outputs and sends them as one batch.
The process outlives a runner that is killed, and finishes what it was sent.
"""

import fcntl
import glob
import json
import math
import os
import select
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from batchctl.provenance import SCRATCH_PREFIX
from batchctl.runner.errors import SHORTAGE_DELAY
from batchctl.runner.event_loop import Callback, Reactor, Timer
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.channels import Fork
from batchctl.runner.outputs import publication, staging, syncs
from batchctl.runner.outputs.fencing import Fence
from batchctl.runner.outputs.moves import opened
from batchctl.runner.outputs.publication import SPARE, Steps
from batchctl.runner.outputs.staging import Request, Staging
from batchctl.runner.processes import proc
from batchctl.runner.processes.process_tree import ProcessTrees
from batchctl.runner.protocol import Assignment, Launch

OnAnswer = Callable[[str], None]

_IDLE_TIMEOUT = 0.1  # Too low, and short tasks each pay for a fork. Too high, and many small jobs leave many processes.
_POLL_INTERVAL = 0.02
_READ_SIZE = 120 * 1024  # malloc maps a larger buffer anew for each read.


class Publishers:
    """The runner's side: it starts a job's publisher when that has an output, and passes requests to it."""

    def __init__(
        self, reactor: Reactor, process_trees: ProcessTrees, runner_directory: str, gateway_directory: int | None = None
    ) -> None:
        """With a `gateway_directory`, the server is asked through the socket there before each output is published."""
        self.reactor = reactor
        self.process_trees = process_trees
        self.runner_directory = runner_directory
        self.gateway_directory = gateway_directory
        self.by_job: dict[str, _Publisher] = {}

    def staging_for(self, launch: Launch, assignment: Assignment) -> Staging:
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
        self.spares: list[Staging] = []  # emptied scratch directories, for the job's next tasks
        self._pending: dict[str, tuple[Staging, Request, OnAnswer]] = {}  # by scratch directory
        self._expects_more = False  # Another task was queued behind the latest.
        self._batch: list[Request] = []  # those of `_pending` that are not sent yet
        self._batch_due_at = math.inf
        self._timer = Timer(None)  # It sends the batch, or ends the process when that is idle.
        work = partial(_serve, publishers.runner_directory, is_fenced=publishers.gateway_directory is not None)
        self._fork = Fork(publishers.reactor, work, self._on_answers, self._on_death, publishers.gateway_directory)
        publishers.process_trees.exclude(self._fork.pid)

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
        self._fork.send(b"".join(map(json_lines.encode, self._batch)))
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
        self._fork.close()
        del self._publishers.by_job[self._job_id]


def have_finished(runner_directory: str, timeout: float) -> bool:
    """Waits for the publishers of a dead runner, each of which holds a lock on its directory. Blocks."""
    deadline = time.monotonic() + timeout
    with suppress(FileNotFoundError), opened(runner_directory) as fd:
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
    return _run_to_end(scratch, publication.steps_after_crash(scratch, partial))


def publish(request: Request) -> str:
    """Publishes one output in this process. Returns a message for the user if that fails. Blocks."""
    return _run_to_end(request["scratch"], publication.steps_of(request))


def _run_to_end(scratch: str, of_one_output: Steps) -> str:
    steps = {scratch: of_one_output}
    answers: dict[str, str] = {}
    errors: dict[str, OSError] = {}
    while steps:
        errors = syncs.sync(_advance(steps, errors, answers))
    return answers[scratch]


def discard_spares(runner: str, scratches: Collection[str]) -> None:
    """Removes the empty scratch directories that a dead runner had beside those of its attempts. Blocks."""
    for parent in set(map(os.path.dirname, scratches)):
        for spare in glob.glob(glob.escape(f"{parent}/{SCRATCH_PREFIX}{runner}-") + "*[0-9]"):
            if not staging.has_data(spare):
                staging.discard(spare)


def _serve(runner_directory: str, runner: socket.socket, is_fenced: bool) -> None:
    """The main loop of a publisher's process."""
    proc.stamp_children(0)  # It would otherwise be ended with the attempt whose stamp it has inherited.
    with suppress(OSError):
        fcntl.flock(os.open(runner_directory, os.O_RDONLY), fcntl.LOCK_SH)  # `have_finished` waits for this lock.
    fence = Fence() if is_fenced else None
    decoder = json_lines.Decoder()
    steps: dict[str, Steps] = {}  # by scratch directory
    errors: dict[str, OSError] = {}
    poll = select.poll()
    poll.register(runner, select.POLLIN)
    is_open = True
    timeout: float | None = None  # in milliseconds
    while is_open or steps:
        if poll.poll(timeout):
            data = b""
            with suppress(ConnectionError):
                data = runner.recv(_READ_SIZE)
            steps |= {request["scratch"]: publication.steps_of(request, fence) for request in decoder.feed(data)}
            if not (is_open := bool(data)):
                poll.unregister(runner)
        answers: dict[str, str] = {}
        wanted = _advance(steps, errors, answers)
        if answers:
            with suppress(ConnectionError):
                runner.sendall(b"".join(map(json_lines.encode, answers.items())))
        errors = syncs.sync(wanted)
        if any(wanted.values()):
            timeout = 0
        else:  # Any outputs that are left wait for their writers.
            timeout = 1000 * _POLL_INTERVAL if steps else None


def _advance(steps: dict[str, Steps], errors: dict[str, OSError], answers: dict[str, str]) -> dict[str, list[str]]:
    """Takes one step for each output, and returns what each needs synced. Those that end move to `answers`."""
    wanted = {}
    for scratch, generator in list(steps.items()):
        try:
            wanted[scratch] = generator.throw(errors[scratch]) if scratch in errors else next(generator)
        except StopIteration as end:
            answers[scratch] = end.value
            del steps[scratch]
    return wanted
