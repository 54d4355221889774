"""Serves the streams that a server hands over. Each runs a program beside an attempt, or attaches to the attempt."""

from __future__ import annotations

import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from batchctl.runner.event_loop import EventLoop, Reactor
from batchctl.runner.streams import frames
from batchctl.runner.streams.exec_sessions import Programs
from batchctl.runner.streams.relay import Stream

if TYPE_CHECKING:
    from batchctl.runner.attempt import Attempt

_MOST_STREAMS = 256  # Each takes seven descriptors, which tasks need too.


class Streams:
    def __init__(self, loop: EventLoop, find: Callable[[str], tuple[Attempt, Reactor] | None]) -> None:
        self._loop = loop
        self._find = find
        self._open: dict[Stream, Attempt | None] = {}
        self._programs: dict[Attempt, Programs] = {}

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
        stream.send(frames.message_frame({"type": "ready"}))

    def on_ended(self, attempt: Attempt) -> None:
        if programs := self._programs.pop(attempt, None):
            programs.close()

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
        if attempt and asked["command"] and len(self._open) > _MOST_STREAMS and not asked.get("is_abandoned"):
            stream.refuse(f"is on a node that serves {_MOST_STREAMS} streams, the limit. Try again later")
        elif attempt and asked["command"]:
            self._programs.setdefault(attempt, Programs(attempt)).serve(stream, asked)
        elif attempt and reactor and attempt.console:
            reactor.call(partial(attempt.console.attach, stream, asked["size"]))
        else:
            stream.refuse("is still waiting on its node", may_pass=True)
