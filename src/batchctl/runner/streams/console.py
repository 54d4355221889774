"""The stdin or the terminal of an attempt that a caller attaches to, as `batchctl run --stdin` and `-t` do.

It outlasts a stream, so the caller can go on after a restart of the server.
"""

from collections.abc import Callable

from batchctl import units
from batchctl.runner.context import Context
from batchctl.runner.event_loop import Callback, Timer
from batchctl.runner.logwriter import OutputPipe
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import Step
from batchctl.runner.streams import frames
from batchctl.runner.streams.relay import Relay, Stream

# How many seconds an attempt waits for its caller while a server is there. A server that sees the caller go stops the
# attempt at once. Too low, and a restart of the server fails it. Too high, and it holds its slot for nobody.
_CALLER_TIMEOUT = 30


class Console:
    def __init__(
        self,
        host: Context,
        is_terminal: bool,
        output: OutputPipe,
        on_signal: Callable[[int], None],
        on_first_caller: Callback,
        on_abandoned: Callable[[str], None],
    ) -> None:
        """Raises OSError. What is written to a terminal goes to the log too."""
        self.has_had_caller = False
        self._host = host
        self._on_first_caller, self._on_abandoned = on_first_caller, on_abandoned
        self._relay = Relay(host.reactor, is_terminal, on_signal, self._wait, output.write_end, output.add)
        self._timer: Timer | None = None
        self._wait()

    def stdio_of(self, step: Step) -> Stdio:
        """A setup or a helper in the background must not take the input that is meant for the work."""
        return self._relay.stdio._replace(stdin=-1) if step["setup"] or step["background"] else self._relay.stdio

    def attach(self, stream: Stream, size: frames.Resize) -> None:
        self._relay.on_message(size)
        self._relay.attach(stream)
        self._stop_waiting()
        if not self.has_had_caller:
            self.has_had_caller = True
            self._on_first_caller()

    def close(self) -> None:
        self._stop_waiting()
        self._relay.finish(0)  # The server tells the caller how the job has ended.

    def _wait(self, waited: int = 0) -> None:
        if self._relay.has_whole_input and not self._relay.is_terminal:
            return
        if waited < _CALLER_TIMEOUT:
            self._timer = self._host.reactor.after(1, lambda: self._wait(waited + self._host.link.is_connected))
        else:
            what = "terminal" if self._relay.is_terminal else "stdin"
            self._on_abandoned(f"no client was attached to its {what} for {units.duration(_CALLER_TIMEOUT)}")

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
