"""Samples running attempts: their GPUs every second while a job holds or wants one, and the rest when asked."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import GPU_JOBS, Watchers
from batchctl.core.model.records import Attempt, AttemptId, Job
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import gpus
from batchctl.core.state.state import State
from batchctl.engines.engine import Engine
from batchctl.engines.sampling import Sample

# NVML's utilisation covers up to this long. Too high, and a GPU is granted although somebody has begun to use it.
_GPU_PERIOD = 1.0
_CPU_INTERVAL = 0.5  # Linux counts CPU time in hundredths of a second.


class Running(NamedTuple):
    job: Job
    attempt: Attempt
    sample: Sample
    cpus: float | None = None  # how many it has just kept busy


class _GpuHistory(Struct):
    peak_memory: int | None
    utilization: float | None
    samples: float  # how many the mean is of

    @classmethod
    def recorded_for(cls, attempt: Attempt, now: float) -> "_GpuHistory":
        """Continues from what an earlier server has recorded of the attempt."""
        age = 0 if attempt.gpu_utilization is None else now - (attempt.started_at or now)
        return cls(attempt.peak_gpu_memory, attempt.gpu_utilization, max(age, 0) / _GPU_PERIOD)

    def add(self, sample: Sample) -> None:
        if "gpu_memory" in sample:
            self.peak_memory = max(self.peak_memory or 0, sample["gpu_memory"])
        if "gpu_utilization" in sample:
            self.samples += 1
            mean = self.utilization or 0
            self.utilization = mean + (sample["gpu_utilization"] - mean) / self.samples

    @property
    def to_record(self) -> tuple[int | None, float | None]:
        """Rounded, so that a steady task soon needs no more commits."""
        return self.peak_memory, self.utilization and round(self.utilization, 2)


class Sampling:
    def __init__(self, commits: CommitLoop, engine: Engine, watchers: Watchers) -> None:
        self._commits = commits
        self._watchers = watchers
        self._has_gpu_jobs = False  # as of the last decision
        self._engine = engine
        self._histories: dict[AttemptId, _GpuHistory] = {}
        self._recent: dict[AttemptId, Sample] = {}
        self._recent_at = -math.inf
        self._rates: asyncio.Task[list[Running]] | None = None

    def after_decision(self) -> None:
        """Wakes `watch_gpus` when the first job comes that holds or wants a GPU, and when the last one goes."""
        has_gpu_jobs = bool(self._commits.state.index.gpu_jobs)
        if has_gpu_jobs != self._has_gpu_jobs:
            self._has_gpu_jobs = has_gpu_jobs
            self._watchers.wake([GPU_JOBS])

    async def watch_gpus(self) -> float | None:
        """Samples the attempts that have GPUs, and records what has changed. Returns the time of its next run."""
        self._engine.watch_gpus(self._has_gpu_jobs)
        cluster = self._engine.cluster
        has_no_driver = cluster.is_fixed and not any(node.gpus for node in cluster.nodes.values())
        if has_no_driver or not self._has_gpu_jobs:
            self._histories = {}
            return None
        histories, changed, now = {}, {}, time.time()
        for _, attempt, sample, _ in await self.running(with_processes=False):
            history = histories[attempt.id] = self._histories.get(attempt.id) or _GpuHistory.recorded_for(attempt, now)
            history.add(sample)
            if history.to_record != (attempt.peak_gpu_memory, attempt.gpu_utilization):
                changed[attempt.id] = history.to_record
        self._histories = histories
        if changed:
            await self._commits.apply(lambda state, _: gpus.on_sampled(state, changed))
        return time.time() + _GPU_PERIOD

    async def refresh_gpus(self) -> None:
        """Updates stale readings of the GPUs before they are shown. An idle server takes none by itself."""
        if any(gpu.is_stale for node in self._engine.cluster.nodes.values() for gpu in node.gpus.values()):
            await self.running(with_processes=False)

    async def running(self, *, with_processes: bool) -> list[Running]:
        """Samples the running attempts now: all of them if `with_processes`, and otherwise those that have GPUs.

        A pool's workers are sampled, and not the tasks that they run.
        """
        found = list(_begun(self._commits.state, only_gpus=not with_processes))
        if with_processes and not found:
            return []
        return _running(found, await self._engine.sample([attempt for _, attempt in found], with_processes))

    async def recent(self, max_age: float) -> list[Running]:
        """The attempts that run now, with their processes as they were at most this long ago."""
        if time.monotonic() > self._recent_at + max_age:
            self._recent_at = time.monotonic()
            self._recent = {one.attempt.id: one.sample for one in await self.running(with_processes=True)}
        return _running(_begun(self._commits.state, only_gpus=False), self._recent)

    async def with_cpus(self) -> list[Running]:
        """The running attempts with their present CPU use. That takes two samples, which concurrent callers share."""
        if self._rates is None or self._rates.done():
            self._rates = asyncio.create_task(self._sample_twice())
        return await uninterrupted(self._rates)

    async def _sample_twice(self) -> list[Running]:
        earlier = {one.attempt.id: one.sample for one in await self.running(with_processes=True)}
        await asyncio.sleep(_CPU_INTERVAL if earlier else 0)
        later = await self.running(with_processes=True)
        return [one._replace(cpus=_cpus_between(earlier.get(one.attempt.id, {}), one.sample)) for one in later]


def _begun(state: State, only_gpus: bool) -> Iterator[tuple[Job, Attempt]]:
    """Every attempt that is in a slot. It includes assigned ones, which may have begun before any report says so."""
    if only_gpus:
        slots = {slot: None for live in state.index.gpu_jobs.values() for slot in live.slots.values()}
    else:
        slots = {slot: None for on_node in state.slots.by_node.values() for slot in on_node}
    for slot in slots:
        if not slot.record.worker:
            for attempt in slot.attempts():
                yield state.live[attempt.id.job_id].job, attempt


def _running(begun: Iterable[tuple[Job, Attempt]], samples: Mapping[AttemptId, Sample]) -> list[Running]:
    return [Running(job, one, samples.get(one.id, {})) for job, one in begun if one.state is TaskState.RUNNING]


def _cpus_between(earlier: Sample, later: Sample) -> float | None:
    """The total falls when a step ends, as it is the runner that waits for that process."""
    if "cpu_time" not in earlier or "cpu_time" not in later or later["time"] <= earlier["time"]:
        return None
    return max(later["cpu_time"] - earlier["cpu_time"], 0) / (later["time"] - earlier["time"])
