"""Runs the ranks of one step, each on an Exec stream, and relays their input, output, signals and exit codes."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, Full, Queue, SimpleQueue
from typing import BinaryIO

from batchctl.client import processes, stdio
from batchctl.client.errors import BatchctlError
from batchctl.client.wire.connection import Connection
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.compat.slurm.translation import KILL_WAIT
from batchctl.compat.slurm.values import SlurmError, show_ranges
from batchctl.v1.exec_service_pb2 import ExecExit, ExecRequest, ExecStart

_LONGEST_LINE = 64 * 1024
_PIECES_AHEAD = 8  # of input, for a rank that reads slower than the others
_CHECK_PERIOD = 0.1
_ERRNO_OF = {127: 2, 126: 13}  # A rank that cannot start exits with the errno.


@dataclass
class Rank:
    host: str
    start: ExecStart
    streams: tuple[BinaryIO, BinaryIO]  # for the stdout and stderr that its node writes to no file
    label: bytes = b""
    process: processes.AsyncProcess | None = None
    ending: ExecExit | None = None
    inbox: Queue[bytes] = field(default_factory=lambda: Queue(_PIECES_AHEAD))


@dataclass(frozen=True)
class Rules:
    """The times are in seconds."""

    kills_on_bad_exit: bool
    is_unbuffered: bool
    start_limit: float = math.inf
    time_limit: float = math.inf
    wait_limit: float = math.inf  # for the others, once a rank has ended


class Supervisor:
    """Starts the ranks in a background thread, and handles their exits and our own signals in the main one."""

    def __init__(self, connection: Connection, ranks: Sequence[Rank], rules: Rules) -> None:
        self._connection = connection
        self._ranks = ranks
        self._rules = rules
        # An int is a signal that this process received, and None says that all ranks have started.
        self._events = SimpleQueue[ExecExit | Exception | int | None]()
        self._output_lock = threading.Lock()
        self._is_raw = ranks[0].start.tty and os.isatty(0)

    def run(self) -> ExecExit:
        """Returns the ending with the highest exit code."""
        handlers = dict.fromkeys((*stdio.RELAYED, signal.SIGWINCH), self._events.put)
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # Reading the terminal from the background would stop us.
        with stdio.raw_terminal(self._is_raw), stdio.handling(handlers):
            stdio.in_background(self._start_all)
            self._supervise()
        self._report()
        return max((rank.ending or ExecExit() for rank in self._ranks), key=lambda ending: ending.exit_code)

    def _supervise(self) -> None:
        rules, now = self._rules, time.monotonic
        give_up_at = now() + rules.start_limit
        stop_at, stop_signal = math.inf, signal.SIGTERM
        is_starting = True
        running = len(self._ranks)
        while running:
            try:
                left = (give_up_at if is_starting else stop_at) - now()
                event = self._events.get(timeout=None if left == math.inf else max(left, 0))
            except Empty:
                if is_starting:
                    raise SlurmError("Unable to create step: Requested nodes are busy") from None
                self._signal(stop_signal)
                stop_at, stop_signal = now() + KILL_WAIT, signal.SIGKILL
                continue
            match event:
                case Exception():
                    raise event
                case None:
                    is_starting = False
                    stop_at = min(stop_at, now() + rules.time_limit)
                case ExecExit():
                    running -= 1
                    is_fatal = event.exit_code and rules.kills_on_bad_exit and stop_signal is signal.SIGTERM
                    stop_at = min(stop_at, now() + (0 if is_fatal else rules.wait_limit))
                case signal.SIGWINCH:
                    if self._is_raw and (process := self._ranks[0].process) and (size := stdio.terminal_size()):
                        run_blocking(process.resize(*size))
                case _ if is_starting and event not in (signal.SIGUSR1, signal.SIGUSR2):
                    raise SlurmError("Cancelled pending job step", code=128 + event)
                case _:
                    self._signal(signal.Signals(event))

    def _signal(self, number: signal.Signals) -> None:
        for rank in self._ranks:
            if rank.process and not rank.ending:
                run_blocking(rank.process.signal(number))

    def _start_all(self) -> None:
        """Starts the ranks in order, so that two steps never each hold a node that the other waits for."""
        try:
            for rank in self._ranks:
                stdin = iter(rank.inbox.get, b"") if rank.start.stdin else b""
                rank.process = run_blocking(processes.start(self._connection, ExecRequest(start=rank.start), stdin))
                threading.Thread(target=self._relay, args=[rank, rank.process], daemon=True).start()
        except Exception as error:
            self._events.put(error)
            return
        self._events.put(None)
        if readers := [rank for rank in self._ranks if rank.start.stdin]:
            self._feed(readers)

    def _feed(self, readers: Sequence[Rank]) -> None:
        """Copies our stdin to each of these ranks."""

        def pieces() -> Iterator[bytes]:
            with suppress(BatchctlError):
                yield from stdio.read_input(self._is_raw)
            yield b""

        for piece in pieces():
            for rank in readers:
                while not rank.ending:
                    with suppress(Full):
                        rank.inbox.put(piece, timeout=_CHECK_PERIOD)
                        break
            if all(rank.ending for rank in readers):
                return

    def _relay(self, rank: Rank, process: processes.AsyncProcess) -> None:
        """Runs in a thread for each rank, until that rank has exited."""
        try:
            self._copy_output(rank, process)
            ending = run_blocking(process.wait())
            if ending.message and ending.exit_code in _ERRNO_OF:
                ending.exit_code = _ERRNO_OF[ending.exit_code]
                problem = f"execve(): {rank.start.command[0]}: {os.strerror(ending.exit_code)} ({ending.message})"
                self._write(rank, 1, f"slurmstepd: error: {problem}\n".encode())
            rank.ending = ending
            self._events.put(ending)
        except Exception as error:
            self._events.put(error)

    def _copy_output(self, rank: Rank, process: processes.AsyncProcess) -> None:
        """Several ranks are copied in whole lines, so that their output does not mix within a line."""
        is_by_line = rank.label or (len(self._ranks) > 1 and not self._rules.is_unbuffered and not rank.start.tty)
        partial_lines = [b"", b""]  # of stdout and stderr
        for piece in iterate_blocking(process.output()):
            which = int(bool(piece.stderr))
            data = partial_lines[which] + piece[which]
            end = data.rfind(b"\n") + 1
            if not is_by_line or len(data) - end > _LONGEST_LINE:
                end = len(data)
            self._write(rank, which, data[:end])
            partial_lines[which] = data[end:]
        for which, rest in enumerate(partial_lines):
            self._write(rank, which, rest)

    def _write(self, rank: Rank, which: int, data: bytes) -> None:
        if rank.label and data:
            data = b"".join(rank.label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
        with self._output_lock:
            rank.streams[which].write(data)
            rank.streams[which].flush()

    def _report(self) -> None:
        failed: dict[tuple[str, str], list[int]] = {}
        for number, rank in enumerate(self._ranks):
            if (ending := rank.ending) and ending.exit_code:
                how = signal.strsignal(ending.signal) if ending.signal else f"Exited with exit code {ending.exit_code}"
                failed.setdefault((rank.host, str(how)), []).append(number)
        for (host, how), numbers in failed.items():
            noun = "tasks" if len(numbers) > 1 else "task"
            print(f"srun: error: {host}: {noun} {show_ranges(numbers)}: {how}", file=sys.stderr)
