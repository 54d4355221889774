"""Joins this command's stdin, stdout, stderr, terminal and signals to a process in a task."""

import fcntl
import os
import select
import signal
import stat
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_error, say
from batchctl.cli.following import follow, outcome_of_only_task, wait_for_start
from batchctl.client.blocking import JobHandle, Process
from batchctl.client.errors import BatchctlError
from batchctl.client.processes import PIECE_SIZE
from batchctl.v1.job_pb2 import Job

_Result = TypeVar("_Result")
_STDIN = 0
_RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def exec_beside(job: JobHandle, command: list[str], task: int | None, has_tty: bool, **options: Any) -> int:
    """Returns the program's exit code. `options` are further ones of `JobHandle.exec`."""
    relayed = set()

    def relay(number: int) -> None:
        relayed.add(number)
        process.signal(signal.Signals(number))

    env = {"TERM": os.environ["TERM"]} if has_tty and "TERM" in os.environ else {}
    is_raw = has_tty and os.isatty(_STDIN)
    with _raw_terminal(is_raw):
        process = job.exec(command, task, stdin=_input(is_raw), env=env, tty=has_tty, size=_size(), **options)
        with _handling(dict.fromkeys(_RELAYED, relay)):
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
    attaching = _in_background(lambda: client.job(job.job_id).attach(_input(is_raw), size=_size()))
    wait_for_start(client, job)
    process = attaching.result()
    # These signals end the command, and with it the job. As exceptions, they leave the terminal as it was.
    with _handling(dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number))):  # noqa: SIM117
        with _raw_terminal(is_raw):
            _copy_output(process)
    return outcome_of_only_task(client, job.job_id)


def run_with_stdin(client: CommandClient, job: Job) -> int:
    """Returns the exit code of `run`. The output comes from the log, as it does without stdin."""
    is_whole, turns = threading.Event(), SimpleQueue[int]()

    def whole_input() -> Iterator[bytes]:
        yield from _input(is_raw=False)
        # Ctrl-C also ends the program that writes to us, which looks like the end of the input. The main thread
        # handles signals in order, so this one comes after any SIGINT.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if turns.get() == signal.SIGINT:
            threading.Event().wait()  # The command is about to end.
        is_whole.set()

    def on_interrupt(number: int) -> None:
        turns.put(number)
        raise KeyboardInterrupt

    def feed() -> None:
        try:
            client.job(job.job_id).attach(whole_input()).wait()
        except BatchctlError as error:  # The job fails too, which ends the command.
            if not is_whole.is_set():
                print_error(error)

    client.attach()
    with _handling({signal.SIGINT: on_interrupt, signal.SIGURG: turns.put}):
        feeding = _in_background(feed)
        code = follow(client, job, goes_on=is_whole.is_set)
    feeding.result()
    return code


def _input(is_raw: bool) -> Iterator[bytes]:
    """Empty if stdin is closed, or cannot be read, as under `nohup`."""
    if sys.stdin is None or fcntl.fcntl(_STDIN, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
        return
    if stat.S_ISFIFO(os.fstat(_STDIN).st_mode):
        with suppress(OSError):  # Each read becomes one message, and small ones are slow.
            fcntl.fcntl(_STDIN, fcntl.F_SETPIPE_SZ, PIECE_SIZE)
    try:
        while select.select([_STDIN], [], []) and (data := os.read(_STDIN, PIECE_SIZE)):
            yield data
    except OSError as error:
        raise BatchctlError(f"cannot read stdin: {error.strerror}.") from None
    if is_raw:  # There, Ctrl-D is a byte like any other.
        raise BatchctlError("the terminal has gone.")


def _copy_output(process: Process) -> None:
    def resize(_: int = 0) -> None:
        if size := _size():
            process.resize(*size)

    with _handling({signal.SIGWINCH: resize}):
        resize()  # It may have changed while the job waited.
        for piece in process.output():
            stream = sys.stderr if piece.stderr else sys.stdout
            stream.buffer.write(piece.stderr or piece.stdout)
            stream.buffer.flush()


def _size() -> tuple[int, int] | None:
    for fd in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows, columns
    return None


@contextmanager
def _raw_terminal(is_wanted: bool) -> Iterator[None]:
    """Passes each key on as it is typed, Ctrl-C too."""
    if not is_wanted:
        yield
        return
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has gone.
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


@contextmanager
def _handling(handlers: Mapping[signal.Signals, Callable[[int], object]]) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    with ExitStack() as restore:
        for number in handlers:
            if signal.getsignal(number) is not signal.SIG_IGN or number is signal.SIGURG:
                before = signal.signal(number, lambda got, _: handlers[signal.Signals(got)](got))
                restore.callback(signal.signal, number, before)
        yield


def _in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """In a thread that does not delay the end of the command, as an executor's would."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
