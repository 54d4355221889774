"""Serves the streams that a server hands over. Each runs a program beside an attempt, or attaches to the attempt."""

import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchctl.runner import frames
from batchctl.runner.attempt import Attempt
from batchctl.runner.errors import CannotStart, NotRunning, Shortage
from batchctl.runner.reactor import EventLoop, Reactor
from batchctl.runner.relay import Relay, Stream

_MOST_STREAMS = 256  # Each takes seven descriptors, which tasks need too.
_SHORTAGE = "has no room for another program, as its node is short of processes or descriptors. Try again later"


class Streams:
    def __init__(self, loop: EventLoop, find: Callable[[str], tuple[Attempt, Reactor] | None]) -> None:
        self._loop = loop
        self._find = find
        self._open: dict[Stream, Attempt | None] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, end: socket.socket) -> None:
        def on_error(error: Exception) -> None:
            with suppress(OSError):
                traceback.print_exception(error)
            stream.close()

        def on_closed() -> None:
            del self._open[stream]

        stream: Stream = Stream(Reactor(self._loop, on_error), end, lambda asked: self._serve(stream, asked), on_closed)
        self._open[stream] = None
        stream.send(frames.of_message({"type": "ready"}))

    def close_those_of(self, attempt: Attempt) -> None:
        """For an attempt that has met an error, and so will not report the exits of its processes."""
        for stream in [stream for stream, own in self._open.items() if own is attempt]:
            relay = stream.relay
            stream.close()
            if relay:
                relay.close()

    def _serve(self, stream: Stream, asked: frames.Open) -> None:
        attempt, reactor = self._find(asked["id"]) or (None, None)
        self._open[stream] = attempt
        if attempt and asked["command"]:
            self._exec(stream, attempt, asked)
        elif attempt and reactor and attempt.console:
            reactor.call(partial(attempt.console.attach, stream, asked["size"]))
        else:
            _refuse(stream, "is still waiting on its node", may_pass=True)

    def _exec(self, stream: Stream, attempt: Attempt, asked: frames.Open) -> None:
        def on_exit(code: int) -> None:
            relay.finish(code, "the task has ended, and the program with it" if attempt.is_ending and code else "")

        def on_signal(number: int) -> None:
            process.signal(number)

        def on_detached() -> None:
            process.hang_up()

        if len(self._open) > _MOST_STREAMS:
            _refuse(stream, f"is on a node that serves {_MOST_STREAMS} streams, the limit. Try again later")
            return
        try:
            relay = Relay(stream.reactor, asked["tty"], on_signal, on_detached)
        except OSError:
            _refuse(stream, _SHORTAGE)
            return
        relay.on_message(asked["size"])
        try:
            process = attempt.exec(asked["command"], asked["env"], relay.stdio, on_exit)
        except (NotRunning, Shortage) as error:
            relay.close()
            _refuse(stream, str(error) or _SHORTAGE, may_pass=not attempt.is_ending)
        except CannotStart as error:
            relay.attach(stream)
            relay.finish(error.exit_code, str(error).replace("use -c.", "use `sh -c LINE`."))
        else:
            relay.attach(stream)


def _refuse(stream: Stream, problem: str, may_pass: bool = False) -> None:
    stream.send(frames.of_message({"type": "refused", "problem": problem, "may_pass": may_pass}))
