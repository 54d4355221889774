"""This process's stdin, terminal and signals, for a command that joins them to a process in a task."""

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
from typing import TypeVar

from batchctl.client.errors import BatchctlError
from batchctl.client.processes import PIECE_SIZE

_Result = TypeVar("_Result")
_STDIN = 0
RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def read_input(is_raw: bool) -> Iterator[bytes]:
    """Yields the data on stdin as it comes. There is none if stdin is closed or unreadable, as under `nohup`."""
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
    if is_raw:  # In raw mode Ctrl-D is an ordinary byte, so the input ends only if the terminal is closed.
        raise BatchctlError("the terminal has gone.")


def terminal_size() -> tuple[int, int] | None:
    for fd in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows, columns
    return None


@contextmanager
def raw_terminal(is_wanted: bool) -> Iterator[None]:
    """Puts the terminal in raw mode, in which each key is passed on as it is typed, Ctrl-C too."""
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
def handling(handlers: Mapping[signal.Signals, Callable[[int], object]]) -> Iterator[None]:
    """Installs signal handlers for the block. A signal that is ignored, as under `nohup`, stays ignored."""
    with ExitStack() as restore:
        for number in handlers:
            if signal.getsignal(number) is not signal.SIG_IGN or number is signal.SIGURG:
                before = signal.signal(number, lambda got, _: handlers[signal.Signals(got)](got))
                restore.callback(signal.signal, number, before)
        yield


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Runs it in a daemon thread. The thread of a ThreadPoolExecutor would delay the end of the command."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
