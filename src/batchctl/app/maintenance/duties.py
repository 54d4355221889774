"""The work that a server does in the background, and the one loop that runs each piece of it.

A duty runs when the server starts, when its topic wakes, and at the time that it asks for. So an idle server does none.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from batchctl.app.commits.watchers import Watchers
from batchctl.errors import Unavailable
from batchctl.runner.errors import SHORTAGES
from batchctl.store.store import StoreError

logger = logging.getLogger(__name__)

_RETRY_DELAY = 3.0
_RETRY_DELAY_AFTER_BUG = 3600.0


class Duty(NamedTuple):
    name: str
    run: Callable[[], Awaitable[float | None]]  # returns the time of its next run, if it needs one
    topic: Hashable  # of `Watchers`
    min_interval: float = 0.0


async def run_forever(duty: Duty, watchers: Watchers) -> None:
    """Until it is cancelled, or the watchers are closed."""
    with watchers.watch(duty.topic) as watch, suppress(Unavailable):
        while True:
            try:
                next_run = await duty.run()
            except (Unavailable, StoreError):  # The database cannot be written, which the commit loop logs.
                next_run = time.time() + _RETRY_DELAY
            except Exception as error:
                is_shortage = isinstance(error, OSError) and error.errno in SHORTAGES
                logger.error("%s failed, and will run again: %s", duty.name, error, exc_info=not is_shortage)
                next_run = time.time() + (_RETRY_DELAY if is_shortage else _RETRY_DELAY_AFTER_BUG)
            await asyncio.sleep(duty.min_interval)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if next_run is None else next_run - time.time()):
                    await watch.changed()
