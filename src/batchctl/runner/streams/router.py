"""Routes each stream that a server hands over: to a program beside an attempt, or to the attempt's console."""

import socket
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from batchctl.runner.event_loop import EventLoop, Reactor
from batchctl.runner.execs import Execs
from batchctl.runner.streams import frames
from batchctl.runner.streams.console import Console
from batchctl.runner.streams.exec_sessions import ExecSessions
from batchctl.runner.streams.relay import Stream

_MOST_STREAMS = 256  # Each takes seven descriptors, which tasks need too.


class Target(Protocol):
    """What a stream needs of an attempt."""

    reactor: Reactor
    execs: Execs

    @property
    def console(self) -> Console | None: ...


class StreamRouter:
    def __init__(self, loop: EventLoop, attempts: Mapping[str, Target]) -> None:
        """`attempts` is the runner's own table of those that have begun, by id."""
        self._loop = loop
        self._attempts = attempts
        self._open: dict[Stream, Target | None] = {}
        self._sessions: dict[Target, ExecSessions] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, end: socket.socket) -> None:
        def on_error(error: Exception) -> None:
            with suppress(OSError):
                traceback.print_exception(error)
            stream.close()

        stream: Stream = Stream(Reactor(self._loop, on_error), end, self._route, self._on_closed)
        self._open[stream] = None
        stream.send(frames.message_frame({"type": "ready"}))

    def on_ended(self, attempt: Target) -> None:
        if sessions := self._sessions.pop(attempt, None):
            sessions.close()

    def close_all_of(self, attempt: Target) -> None:
        """For an attempt that has met a bug, and so will not report the exits of its processes."""
        for stream in [stream for stream, target in self._open.items() if target is attempt]:
            relay = stream.relay
            stream.close()
            if relay:
                relay.close()

    def _route(self, stream: Stream, request: frames.Open) -> None:
        attempt = self._open[stream] = self._attempts.get(request["id"])
        if attempt and request["command"]:
            if len(self._open) > _MOST_STREAMS and not request.get("is_abandoned"):
                stream.refuse(f"is on a node that serves {_MOST_STREAMS} streams, the limit. Try again later")
            else:
                self._sessions.setdefault(attempt, ExecSessions(attempt.execs)).serve(stream, request)
        elif attempt and attempt.console:
            attempt.reactor.call(attempt.console.attach, stream, request["size"])
        else:
            stream.refuse("is still waiting on its node", may_pass=True)

    def _on_closed(self, stream: Stream) -> None:
        del self._open[stream]
