"""Serves `batchctl exec` for one attempt. A session is one program with its pipes, and the stream of its caller.

A program may ask for a share of the task's CPUs and GPUs, as the ranks of `srun` do, and then waits until that is free.
"""

from collections import Counter
from functools import partial

from batchctl.runner.errors import CannotStart, NotRunning, Shortage
from batchctl.runner.event_loop import Callback, Reactor, Timer
from batchctl.runner.execs import Exec, ExecRequest, Execs
from batchctl.runner.streams import frames
from batchctl.runner.streams.relay import Relay, Stream

_SHORTAGE = "cannot start another program, as its node is short of processes or descriptors. Try again later"
# How many seconds a program that can be resumed waits for its caller. A server that sees the caller go ends the program
# at once, so this counts only in an outage. Too low, and an upgrade of the server ends it.
_CALLER_TIMEOUT = 3600


class ExecSessions:
    def __init__(self, execs: Execs) -> None:
        self._execs = execs
        self._shares = _Shares(execs.task_gpus)
        self._waiting: dict[Stream, frames.Open] = {}
        self._by_request: dict[str, _Session] = {}  # Also those that have exited, so that none runs twice.

    def serve(self, stream: Stream, request: frames.Open) -> None:
        known = self._by_request.get(request.get("request_id", ""))
        if known and request.get("is_abandoned"):
            known.abandon()
            stream.refuse("has ended the program")
        elif known:
            known.attach(stream)
        elif request.get("is_abandoned") or request.get("is_resumed"):
            stream.refuse("has been started anew, so the program has ended")
        elif not self._try_to_start(stream, request):
            self._waiting[stream] = request

    def close(self) -> None:
        """For an attempt that has ended."""
        for session in self._by_request.values():
            session.abandon()
        while self._waiting:
            self._waiting.popitem()[0].refuse("has ended")

    def _try_to_start(self, stream: Stream, request: frames.Open) -> bool:
        """Returns False if the program must wait for its share."""
        if stream.is_closed:
            return True
        share, gpus = request.get("share"), None
        if share and (gpus := self._shares.take(share)) is None:
            return False
        try:
            session = _Session(stream.reactor, request["tty"], is_resumable=bool(request.get("request_id")))
            session.start(self._execs, request, gpus, partial(self._on_exit, share))
        except (NotRunning, Shortage, OSError) as error:
            problem = str(error) if isinstance(error, NotRunning) else _SHORTAGE
            stream.refuse(problem, may_pass=not self._execs.is_task_ending)
            self._on_exit(share)
            return True
        if request_id := request.get("request_id"):
            self._by_request[request_id] = session
        session.attach(stream)
        return True

    def _on_exit(self, share: frames.Share | None) -> None:
        if share and self._shares.give_back(share):
            waiting, self._waiting = self._waiting, {}
            for stream, request in waiting.items():
                if not self._try_to_start(stream, request):
                    self._waiting[stream] = request


class _Shares:
    """What the groups of programs hold. A group keeps its share until its last program has exited."""

    def __init__(self, gpus: list[str]) -> None:
        self._gpus = gpus
        self._free_gpus = list(gpus)
        self._held: dict[str, tuple[int, list[str]]] = {}  # thousandths of a CPU, and GPUs
        self._members: Counter[str] = Counter()

    def take(self, share: frames.Share) -> list[str] | None:
        """Returns the group's GPUs, or None if too little is free."""
        group, count = share["group"], share["gpus"]
        if group not in self._held:
            free_cpu_milli = share["task_cpu_milli"] - sum(milli for milli, _ in self._held.values())
            if share["cpu_milli"] > free_cpu_milli or count > len(self._free_gpus):
                return None
            self._held[group] = share["cpu_milli"], sorted(self._free_gpus[:count], key=self._gpus.index)
            del self._free_gpus[:count]
        self._members[group] += 1
        return self._held[group][1]

    def give_back(self, share: frames.Share) -> bool:
        """Returns whether the group has let go of its share."""
        self._members -= Counter([group := share["group"]])
        if group in self._members:
            return False
        # They go last, so that ranks get different GPUs even if one exits before the next has started.
        self._free_gpus += self._held.pop(group)[1]
        return True


class _Session:
    """One process and its pipes. If it can be resumed, it outlasts its stream, and its output waits for the next."""

    def __init__(self, reactor: Reactor, has_terminal: bool, is_resumable: bool) -> None:
        """Raises OSError."""
        self._reactor = reactor
        self._relay = Relay(reactor, has_terminal, self._signal, self._wait if is_resumable else self.abandon)
        self._relay.holds_output = is_resumable
        self._process: Exec | None = None  # while it runs
        self._exit: tuple[int, str] | None = None
        self._timer: Timer | None = None

    def start(self, execs: Execs, request: frames.Open, gpus: list[str] | None, on_gone: Callback) -> None:
        """`gpus` are those of its share, if it has one. Raises NotRunning or Shortage, and then holds nothing."""

        def on_exit(code: int) -> None:
            self._process = None
            message = "the task has ended, and the program with it" if execs.is_task_ending and code else ""
            self._exit = code, message
            if self._relay.stream or not self._relay.holds_output:
                self._relay.finish(*self._exit)
            on_gone()

        program = ExecRequest(
            request["command"], request["env"], request.get("workdir", ""), request.get("files"), gpus
        )
        self._relay.on_message(request["size"])
        try:
            self._process = execs.start(program, self._relay.stdio, on_exit)
        except (NotRunning, Shortage):
            self._relay.close()
            raise
        except CannotStart as error:
            self._exit = error.exit_code, str(error).replace("use -c.", "use `sh -c LINE`.")
            on_gone()

    def attach(self, stream: Stream) -> None:
        self._relay.attach(stream)
        self._stop_waiting()
        if self._exit:
            self._relay.finish(*self._exit)

    def abandon(self) -> None:
        self._stop_waiting()
        self._relay.holds_output = False
        if self._process:
            self._relay.update_watches()
            self._process.hang_up()
        else:
            self._relay.close()

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.relay(number)

    def _wait(self) -> None:
        self._timer = self._reactor.after(_CALLER_TIMEOUT, self.abandon)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
