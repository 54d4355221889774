"""The runner's event loop: descriptors, timers and signals, as plain callbacks.

asyncio would do, but it costs a task about as much as everything else that the runner does for it.
"""

import heapq
import itertools
import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVarTuple

Callback = Callable[[], None]
_Arguments = TypeVarTuple("_Arguments")
_LONGEST_SLEEP = 86_400.0  # epoll takes its timeout as a C int of milliseconds
_EVENTS_A_TURN = 32  # epoll rotates its list, so the others come in the next turn.
_TIMER_SECONDS_A_TURN = 0.01  # Timers that are always due must not keep descriptors and signals waiting.


@dataclass(slots=True)
class Timer:
    callback: Callback | None

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._prune_at = 0
        self._signals: dict[int, Callback] = {}
        self._signal_pipe, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self.watch(self._signal_pipe, self._deliver_signals)

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        self._epoll.register(fd, events)
        self._watched[fd] = callback

    def watch_writable(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, fd: int) -> None:
        del self._watched[fd]
        with suppress(OSError):  # An owner that failed may have closed it already.
            self._epoll.unregister(fd)

    def after(self, delay: float, callback: Callback) -> Timer:
        if len(self._timers) > self._prune_at:
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._prune_at = 2 * len(self._timers) + 64
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer))
        return timer

    def on_signal(self, number: int, callback: Callback) -> None:
        """Signals that arrive together are handled in the order of these calls."""
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def turn(self, until: float) -> None:
        """Sleeps until something is due, and calls it. `until` is the latest, on the monotonic clock."""
        if self._timers and self._timers[0][0] < until:
            until = self._timers[0][0]
        wait = None if until == math.inf else min(max(until - time.monotonic(), 0), _LONGEST_SLEEP)
        for fd, _ in self._epoll.poll(wait, _EVENTS_A_TURN):
            if callback := self._watched.get(fd):
                callback()
        now = time.monotonic()
        while self._timers and (self._timers[0][0] <= now or not self._timers[0][2].callback):
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()
                if time.monotonic() > now + _TIMER_SECONDS_A_TURN:
                    break

    def _deliver_signals(self) -> None:
        arrived = os.read(self._signal_pipe, 65536)
        for number, callback in self._signals.items():
            if number in arrived:
                callback()


class Reactor:
    """The event loop as one owner uses it. Each attempt has its own, so that an error is charged to that attempt."""

    def __init__(self, loop: EventLoop, on_error: Callable[[Exception], None] | None = None) -> None:
        """After the first error in a callback it calls `on_error`, and no more callbacks. Without that, it raises."""
        self._loop = loop
        self._on_error = on_error
        self._watched: set[int] = set()
        self._has_failed = False

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        """Calls back while `fd` is ready, and now and then when it is not: reads and writes must not block."""
        self._loop.watch(fd, partial(self.call, callback), events)
        self._watched.add(fd)

    def watch_writable(self, fd: int, wanted: bool) -> None:
        self._loop.watch_writable(fd, wanted)

    def forget(self, fd: int) -> None:
        if fd in self._watched:
            self._watched.remove(fd)
            self._loop.forget(fd)

    def after(self, delay: float, callback: Callback) -> Timer:
        return self._loop.after(delay, partial(self.call, callback))

    def call(self, callback: Callable[[*_Arguments], None], *arguments: *_Arguments) -> None:
        """Calls back at once, and passes an error to the owner's `on_error`."""
        if self._has_failed:
            return
        try:
            callback(*arguments)
        except Exception as error:
            if not self._on_error:
                raise
            self._has_failed = True
            for fd in list(self._watched):
                self.forget(fd)
            self._on_error(error)


class Timers:
    """An owner's timers by name. Setting one cancels the earlier timer of that name."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._by_name: dict[int | str, Timer] = {}

    def __contains__(self, name: int | str) -> bool:
        """Whether it was set and not cancelled. It may have fired."""
        return name in self._by_name

    def set(self, name: int | str, delay: float, callback: Callback) -> None:
        self.cancel(name)
        self._by_name[name] = self._reactor.after(delay, callback)

    def cancel(self, name: int | str) -> None:
        if timer := self._by_name.pop(name, None):
            timer.cancel()

    def cancel_all(self) -> None:
        for timer in self._by_name.values():
            timer.cancel()
        self._by_name.clear()
