"""Who holds the CPUs, memory and GPUs now, and how much of them was in use over time."""

from collections.abc import Iterable
from dataclasses import dataclass

from batchctl.core.records import Job, Slot
from batchctl.core.spec import Shape
from batchctl.core.state import State
from batchctl.store.surveyor import Runs


@dataclass(frozen=True, slots=True)
class Holder:
    job: Job
    slots: list[Slot]

    @property
    def held(self) -> Shape:
        shape, times = self.job.policy.shape, len(self.slots)
        named = tuple((name, amount * times) for name, amount in shape.named)
        return Shape(shape.cpu_milli * times, shape.memory * times, shape.gpu_milli * times, named)


@dataclass(frozen=True, slots=True)
class Usage:
    since: float
    step: float
    means: list[Shape]  # one a step


def holders_in(state: State, node: str | None) -> list[Holder]:
    """On one node or on all. Those with the most GPUs come first, and then those with the most CPUs."""
    holders = [
        Holder(live.job, slots)
        for live in state.live.values()
        if live.leases and (slots := [slot for slot in live.leases if node in (None, slot.node)])
    ]
    return sorted(holders, key=lambda holder: (-holder.held.gpu_milli, -holder.held.cpu_milli, holder.job.id))


def means_of(all_runs: Iterable[Runs], steps: int) -> list[Shape]:
    """What the runs held in each step, on average."""
    cpus, memory, gpus = ([0.0] * steps for _ in range(3))
    for runs in all_runs:
        number, first, last = runs.attempt_count, runs.first_step, runs.last_step
        for step in range(first, min(last + 1, steps)):
            starts = runs.sum_of_starts if step == first else number * step
            ends = runs.sum_of_ends if step == last else number * (step + 1)
            cpus[step] += (ends - starts) * runs.shape.cpu_milli
            memory[step] += (ends - starts) * runs.shape.memory
            gpus[step] += (ends - starts) * runs.shape.gpu_milli
    return [Shape(round(a), round(b), round(c)) for a, b, c in zip(cpus, memory, gpus, strict=True)]
