"""Joins this command's stdin, stdout, stderr, terminal and signals to a process in a task."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_error, say
from batchctl.cli.following import follow, outcome_of_only_task, wait_for_start
from batchctl.client.blocking import JobHandle, Process, ServiceHandle
from batchctl.client.errors import BatchctlError
from batchctl.client.stdio import RELAYED, handling, in_background, raw_terminal, read_input, terminal_size
from batchctl.v1.job_pb2 import Job

_STDIN = 0


def exec_beside(
    target: JobHandle | ServiceHandle, command: list[str], index: int | None, has_tty: bool, **options: Any
) -> int:
    """Returns the program's exit code. `index` names the task or the replica, and `options` go to `target.exec`."""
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
    """Returns the exit code of `run`."""
    client.attach()
    is_raw = os.isatty(_STDIN)
    attaching = in_background(lambda: client.job(job.job_id).attach(read_input(is_raw), size=terminal_size()))
    wait_for_start(client, job)
    process = attaching.result()
    # These signals end the command, and with it the job. As exceptions, they leave the terminal as it was.
    with handling(dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number))):  # noqa: SIM117
        with raw_terminal(is_raw):
            _copy_output(process)
    return outcome_of_only_task(client, job.job_id)


def run_with_stdin(client: CommandClient, job: Job) -> int:
    """Returns the exit code of `run`. The output comes from the log, as it does without stdin."""
    is_whole, signals = threading.Event(), SimpleQueue[int]()

    def whole_input() -> Iterator[bytes]:
        yield from read_input(is_raw=False)
        # Ctrl-C also ends the program that writes to us, which looks like the end of the input. The main thread
        # handles signals in order, so this one comes after any SIGINT.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if signals.get() == signal.SIGINT:
            threading.Event().wait()  # The command is about to end.
        is_whole.set()

    def on_interrupt(number: int) -> None:
        signals.put(number)
        raise KeyboardInterrupt

    def feed() -> None:
        try:
            client.job(job.job_id).attach(whole_input()).wait()
        except BatchctlError as error:  # The job fails too, which ends the command.
            if not is_whole.is_set():
                print_error(error)

    client.attach()
    with handling({signal.SIGINT: on_interrupt, signal.SIGURG: signals.put}):
        feeding = in_background(feed)
        code = follow(client, job, can_detach=is_whole.is_set)
    feeding.result()
    return code


def _copy_output(process: Process) -> None:
    def resize(_: int = 0) -> None:
        if size := terminal_size():
            process.resize(*size)

    with handling({signal.SIGWINCH: resize}):
        resize()  # It may have changed while the job waited.
        for piece in process.output():
            stream = sys.stderr if piece.stderr else sys.stdout
            stream.buffer.write(piece.stderr or piece.stdout)
            stream.buffer.flush()
