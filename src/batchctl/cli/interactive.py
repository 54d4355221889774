"""Connects this command's stdin, terminal and signals to a process in a task: `exec`, `run -t` and `run --stdin`."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_error, say
from batchctl.cli.following import follow, wait_for_only_task, wait_for_start
from batchctl.client.blocking import JobHandle, Process, ServiceHandle
from batchctl.client.errors import BatchctlError
from batchctl.client.stdio import RELAYED, handling, in_background, raw_terminal, read_input, terminal_size
from batchctl.v1.job_pb2 import Job

_STDIN = 0


def exec_beside(
    target: JobHandle | ServiceHandle, command: list[str], index: int | None, *, has_tty: bool, **options: Any
) -> int:
    """Runs a program beside the task or replica `index`, and returns its exit code. `options` go to `exec`."""
    relayed = set()

    def relay(number: int) -> None:
        relayed.add(number)
        process.signal(signal.Signals(number))

    env = {"TERM": os.environ["TERM"]} if has_tty and "TERM" in os.environ else {}
    is_raw = has_tty and os.isatty(_STDIN)
    with raw_terminal(is_raw):
        process = target.exec(
            command, index, stdin=read_input(is_raw), env=env, tty=has_tty, size=terminal_size(), **options
        )
        with handling(dict.fromkeys(RELAYED, relay)):
            _copy_output(process)
    ending = process.wait()
    if ending.message:
        say(f"batchctl: {ending.message}")
    if ending.signal == signal.SIGINT and signal.SIGINT in relayed:
        raise KeyboardInterrupt
    return ending.exit_code


def run_with_terminal(client: CommandClient, job: Job) -> int:
    """Gives a new job our terminal until it ends, and returns the exit code of `run`."""
    client.connect_to_watch()
    is_raw = os.isatty(_STDIN)
    attaching = in_background(lambda: client.job(job.job_id).attach(read_input(is_raw), size=terminal_size()))
    wait_for_start(client, job)
    process = attaching.result()
    # These signals end the command, and with it the job. As exceptions, they leave the terminal as it was.
    with handling({signal.SIGTERM: _exit_on_signal, signal.SIGHUP: _exit_on_signal}), raw_terminal(is_raw):
        _copy_output(process)
    return wait_for_only_task(client, job.job_id)


def _exit_on_signal(number: int) -> None:
    sys.exit(128 + number)


def run_with_stdin(client: CommandClient, job: Job) -> int:
    """Sends our stdin to a new job while it follows the job's log, and returns the exit code of `run`."""
    stdin = _InterruptibleInput()

    def feed() -> None:
        try:
            client.job(job.job_id).attach(stdin.pieces()).wait()
        except BatchctlError as error:  # The job fails too, which ends the command.
            if not stdin.is_whole.is_set():
                print_error(error)

    client.connect_to_watch()
    with handling({signal.SIGINT: stdin.on_signal, signal.SIGURG: stdin.on_signal}):
        feeding = in_background(feed)
        code = follow(client, job, can_detach=stdin.is_whole.is_set)
    feeding.result()
    return code


class _InterruptibleInput:
    """Our stdin, which a thread reads. It does not end if Ctrl-C has cut it short.

    Ctrl-C also ends the program that writes to us, which looks like the end of the input. So at the end, the thread
    sends SIGURG to the main thread. That handles signals in order, so any SIGINT comes first.
    """

    def __init__(self) -> None:
        self.is_whole = threading.Event()
        self._signals = SimpleQueue[int]()

    def pieces(self) -> Iterator[bytes]:
        yield from read_input(is_raw=False)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if self._signals.get() == signal.SIGINT:
            threading.Event().wait()  # The command is about to end.
        self.is_whole.set()

    def on_signal(self, number: int) -> None:
        self._signals.put(number)
        if number == signal.SIGINT:
            raise KeyboardInterrupt


def _copy_output(process: Process) -> None:
    """Prints the process's output until it ends, and keeps the size of its terminal equal to ours."""

    def resize(_: int = 0) -> None:
        if size := terminal_size():
            process.resize(*size)

    with handling({signal.SIGWINCH: resize}):
        resize()  # It may have changed while the job waited.
        for piece in process.output():
            stream = sys.stderr if piece.stderr else sys.stdout
            stream.buffer.write(piece.stderr or piece.stdout)
            stream.buffer.flush()
