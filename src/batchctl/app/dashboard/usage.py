"""Who holds the CPUs, memory and GPUs now, and how much of them was in use over time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from batchctl.core.records import Job, Slot
from batchctl.core.specs.spec import Shape
from batchctl.core.state import State
from batchctl.store.summary_queries import Runs


@dataclass(frozen=True, slots=True)
class Holder:
    job: Job  # It may be the hidden one of a pool's workers.
    slots: list[Slot]

    @property
    def held(self) -> Shape:
        shape, times = self.job.policy.shape, len(self.slots)
        named = tuple((name, amount * times) for name, amount in shape.named)
        return Shape(shape.cpu_milli * times, shape.memory * times, shape.gpu_milli * times, named)


@dataclass(frozen=True, slots=True)
class Usage:
    """Each list has the mean of every step."""

    since: float
    attempts: list[float]
    held: list[Shape]

    @classmethod
    def of(cls, all_runs: Iterable[Runs], since: float, steps: int) -> Self:
        attempts, cpus, memory, gpus = ([0.0] * steps for _ in range(4))
        for runs in all_runs:
            number, first, last = runs.attempt_count, runs.first_step, runs.last_step
            for step in range(first, min(last + 1, steps)):
                starts = runs.sum_of_starts if step == first else number * step
                ends = runs.sum_of_ends if step == last else number * (step + 1)
                attempts[step] += ends - starts
                cpus[step] += (ends - starts) * runs.shape.cpu_milli
                memory[step] += (ends - starts) * runs.shape.memory
                gpus[step] += (ends - starts) * runs.shape.gpu_milli
        held = [Shape(round(a), round(b), round(c)) for a, b, c in zip(cpus, memory, gpus, strict=True)]
        return cls(since, attempts, held)


def holders_in(state: State, node: str | None) -> list[Holder]:
    """On one node or on all. Those with the most GPUs come first, and then those with the most CPUs."""
    holders = [
        Holder(live.job, slots)
        for live in state.live.values()
        if live.leases and (slots := [slot for slot in live.leases if node in (None, slot.node) and not slot.worker])
    ]
    return sorted(holders, key=lambda holder: (-holder.held.gpu_milli, -holder.held.cpu_milli, holder.job.id))
