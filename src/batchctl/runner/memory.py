"""Holds an attempt to its memory limit, by sampling what its processes have resident."""

import time

from batchctl.runner import proc
from batchctl.runner.family import Families, Family
from batchctl.runner.reactor import Callback, Reactor

# The next sample comes before a process that fills memory at this rate could reach the limit...
_BYTES_PER_SECOND = 2 * 1024**3
# ...within these bounds, and never so soon that one attempt's samples take more than this part of our time.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_PART_OF_OUR_TIME = 0.02


class MemorySampler:
    def __init__(self, reactor: Reactor, families: Families, family: Family, limit: int, on_excess: Callback) -> None:
        self.peak = 0
        self._reactor = reactor
        self._families = families
        self._family = family
        self._limit = limit
        self._on_excess = on_excess
        self._timer = reactor.after(_SHORTEST_PAUSE, self._sample)

    def close(self) -> None:
        self._timer.cancel()

    def _sample(self) -> None:
        start = time.process_time()
        pids = [process.pid for process in self._families.members(self._family)]
        used = sum(map(proc.resident, pids))
        if used > self.peak and len(pids) > 1:
            used = sum(map(proc.resident_share, pids))  # Forked workers share most of what they seem to have.
        self.peak = max(self.peak, used)
        pause = min(max((self._limit - used) / _BYTES_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._timer = self._reactor.after(max(pause, (time.process_time() - start) / _PART_OF_OUR_TIME), self._sample)
        if used > self._limit:
            self._on_excess()
