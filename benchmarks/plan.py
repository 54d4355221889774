"""How much a run measures, and how the sides take turns."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.peers.roster import Roster

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Plan:
    rounds: int
    scale: float
    scratch: Path  # Removed only when the run ends, as freeing many files slows whoever comes next.
    peers: Roster

    def size(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def take_turns(self, sides: Mapping[Key, Callable[[], Result]], *, times: int = 1) -> dict[Key, list[Result]]:
        """What each side returned in each round. Quick work asks for several `times` as many rounds."""
        results, order = {name: [] for name in sides}, list(sides)
        for _ in range(self.rounds * times):
            for name in order:
                os.sync()  # Or this side would pay for what the last one wrote.
                results[name].append(sides[name]())
            order.reverse()
        return results


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[0]


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result
