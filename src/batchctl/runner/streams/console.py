"""The stdin or the terminal of an attempt that a caller attaches to, as `batchctl run --stdin` and `-t` do.

It outlasts a stream, so the caller can go on after a restart of the server.
"""

from functools import partial
from typing import Protocol

from batchctl import units
from batchctl.runner.attempt_log import OutputPipe
from batchctl.runner.context import Context
from batchctl.runner.event_loop import Timer
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import FailureKind, Step
from batchctl.runner.streams import frames
from batchctl.runner.streams.relay import Relay, Stream

# How many seconds an attempt waits for its caller while a server is there. A server that sees the caller go stops the
# attempt at once. Too low, and a restart of the server fails it. Too high, and it holds its slot for nobody.
_CALLER_TIMEOUT = 30


class ConsoleOwner(Protocol):
    """What a console needs of its attempt."""

    def proceed(self) -> None: ...

    def abort(self, kind: FailureKind, message: str) -> None: ...


class Console:
    def __init__(
        self, context: Context, tree: ProcessTree, pipe: OutputPipe, owner: ConsoleOwner, is_terminal: bool
    ) -> None:
        """Raises OSError. What is written to a terminal goes to the log too."""
        self.has_had_caller = False
        self._context = context
        self._owner = owner
        self._relay = Relay(
            context.reactor,
            is_terminal,
            on_signal=partial(context.process_trees.send, tree),
            on_detached=self._wait_for_caller,
            output=pipe.write_end,
            on_output=pipe.add,
        )
        self._timer: Timer | None = None
        self._wait_for_caller()

    def stdio_of(self, step: Step) -> Stdio:
        """A setup or a helper in the background must not take the input that is meant for the work."""
        return self._relay.stdio._replace(stdin=-1) if step["setup"] or step["background"] else self._relay.stdio

    def attach(self, stream: Stream, size: frames.Resize) -> None:
        self._relay.on_message(size)
        self._relay.attach(stream)
        self._stop_waiting()
        if not self.has_had_caller:
            self.has_had_caller = True
            self._owner.proceed()

    def close(self) -> None:
        self._stop_waiting()
        self._relay.finish(0)  # The server tells the caller how the job has ended.

    def _wait_for_caller(self, waited: int = 0) -> None:
        """Counts the seconds in which a server is connected and no caller is attached."""
        if self._relay.has_whole_input and not self._relay.is_terminal:
            return
        if waited < _CALLER_TIMEOUT:
            link = self._context.link
            self._timer = self._context.reactor.after(1, lambda: self._wait_for_caller(waited + link.is_connected))
        else:
            what = "terminal" if self._relay.is_terminal else "stdin"
            message = f"no client was attached to its {what} for {units.duration(_CALLER_TIMEOUT)}"
            self._owner.abort("disconnected", message)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
