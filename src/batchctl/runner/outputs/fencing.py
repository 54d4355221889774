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
    """Asks the server whether attempts may still publish, and reuses an answer for a few seconds."""

    def __init__(self) -> None:
        self._expected: set[str] = set()
        self._answers: dict[str, bool] = {}
        self._asked_at = 0.0
        self._absent_since: float | None = None

    @contextmanager
    def expecting(self, attempt_id: str) -> Iterator[None]:
        """Within this block, a question about any attempt covers this one too. So a batch of outputs needs only one."""
        self._expected.add(attempt_id)
        try:
            yield
        finally:
            self._expected.discard(attempt_id)

    def check(self, attempt_id: str) -> None:
        """Blocks until the server has answered. Raises Refused if the attempt may not publish."""
        while attempt_id not in self._answers or _now() - self._asked_at > _LONGEST_AGE:
            self._ask([*self._expected | {attempt_id}])
        if not self._answers[attempt_id]:
            raise Refused("the server has given up on this attempt")

    def _ask(self, attempt_ids: list[str]) -> None:
        asked_at = _now()
        try:
            reply, _ = gateway.exchange({"type": "may_publish", "ids": attempt_ids})
        except (ConnectionRefusedError, FileNotFoundError):  # No agent listens.
            self._absent_since = self._absent_since or asked_at
            if asked_at - self._absent_since > _LONGEST_ABSENCE:
                raise Refused("its node has left the cluster") from None
            time.sleep(gateway.RETRY_DELAY)
        except OSError:  # The agent cannot reach the server.
            self._absent_since = None
            time.sleep(gateway.RETRY_DELAY)
        else:
            allowed = set(reply["ids"])
            self._answers = {attempt_id: attempt_id in allowed for attempt_id in attempt_ids}
            self._asked_at = asked_at
            self._absent_since = None


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It goes on while the machine is suspended.
