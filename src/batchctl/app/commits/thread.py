"""The one thread that writes the store. An executor would do, at twice the cost of each commit's way there and back."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class CommitThread:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="commit", daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """The work is done even if the future is cancelled."""
        done = self._loop.create_future()
        self._queue.put((work, done))
        return done

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        for work, done in iter(self._queue.get, None):
            try:
                self._loop.call_soon_threadsafe(_settle, done, done.set_result, work())
            except Exception as error:
                self._loop.call_soon_threadsafe(_settle, done, done.set_exception, error)


def _settle(done: "asyncio.Future[Any]", setter: Callable[[Any], None], outcome: object) -> None:
    if not done.cancelled():
        setter(outcome)
