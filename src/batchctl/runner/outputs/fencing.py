"""On a node of a cluster, asks the server just before an output is moved into place.

The node may have been cut off from the server and not from the output directory. The server may then have given up on
the attempt, and started another. So while the server cannot be reached, finished outputs wait.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl.runner.ipc import gateway

# An older answer is not used, as the node may have been frozen since. Too low, and a slow network gives none in time.
_LONGEST_AGE = 3.0
_LONGEST_ABSENCE = 3.0  # of the agent's socket, which is also gone for a second after a shortage


class Refused(Exception):
    """The attempt may never publish."""


class Fence:
    def __init__(self) -> None:
        self._expected: set[str] = set()
        self._answers: dict[str, bool] = {}
        self._asked_at = 0.0
        self._absent_since: float | None = None

    @contextmanager
    def expecting(self, attempt_id: str) -> Iterator[None]:
        """Meanwhile, a request for any attempt asks for this one too."""
        self._expected.add(attempt_id)
        try:
            yield
        finally:
            self._expected.discard(attempt_id)

    def check(self, attempt_id: str) -> None:
        """Raises Refused. Blocks."""
        while attempt_id not in self._answers or _now() - self._asked_at > _LONGEST_AGE:
            self._ask([*self._expected | {attempt_id}])
        if not self._answers[attempt_id]:
            raise Refused("the server has given up on this attempt")

    def _ask(self, attempt_ids: list[str]) -> None:
        asked_at = _now()
        try:
            allowed = set(gateway.exchange({"type": "may_publish", "ids": attempt_ids})[0]["ids"])
        except OSError as error:
            is_absent = isinstance(error, ConnectionRefusedError | FileNotFoundError)
            self._absent_since = (self._absent_since or asked_at) if is_absent else None
            if asked_at - (self._absent_since or asked_at) > _LONGEST_ABSENCE:
                raise Refused("its node has left the cluster") from None
            time.sleep(gateway.RETRY_DELAY)
        else:
            self._answers = {one: one in allowed for one in attempt_ids}
            self._asked_at, self._absent_since = asked_at, None


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It goes on while the machine is suspended.
