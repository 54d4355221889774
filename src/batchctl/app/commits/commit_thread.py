"""The one thread that writes the store. An executor would double the cost of handing a commit over and back."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from batchctl.core.model.decision import Decision
from batchctl.store.writer import Writer

_Result = TypeVar("_Result")


class CommitThread:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._unfinished = 0
        self._thread = threading.Thread(target=self._work, name="commit", daemon=True)
        self._thread.start()

    def commit(self, decision: Decision) -> "asyncio.Future[None]":
        # While the thread is idle, the event loop may use its connection. That is quicker for a small decision, as the
        # thread would have to win the GIL back after each statement.
        if not self._unfinished:
            self._writer.stage(decision)
        return self.run(partial(self._writer.commit, decision))

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """The work is done even if the future is cancelled."""
        done = self._loop.create_future()
        self._unfinished += 1
        self._queue.put((work, done))
        return done

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        for work, done in iter(self._queue.get, None):
            try:
                self._loop.call_soon_threadsafe(self._settle, done, done.set_result, work())
            except Exception as error:
                self._loop.call_soon_threadsafe(self._settle, done, done.set_exception, error)

    def _settle(self, done: "asyncio.Future[Any]", setter: Callable[[Any], None], outcome: object) -> None:
        self._unfinished -= 1
        if not done.cancelled():
            setter(outcome)
