"""Sums what attempts were granted and what they used, and finds the jobs that asked for far too much."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from batchctl import units
from batchctl.core.model.decision import Decision
from batchctl.core.model.records import Attempt, Job
from batchctl.spec.spec import MILLI, Shape

HOUR = 3600
# A job asked for far too much if it used less than this part. Below these sizes, asking for less would gain little.
_FAR_LESS = 1 / 4
_LEAST_CPUS, _LEAST_MEMORY = 2, 256 * 1024**2
_IDLE_GPUS = 1 / 10
_LEAST_FAILED_RUN = 60.0  # An attempt that failed sooner may not have reached its real work.
_SAMPLED_RUN = 2.0  # A shorter attempt may have fallen between two samples of its GPUs.


class Usage(Struct):
    """The sum of some attempts. CPUs, GPUs and `memory_granted` are multiplied by the seconds that they were held."""

    started_at: float = math.inf
    ended_at: float = -math.inf
    jobs: int = 0
    wait_time: float = 0.0  # of those jobs
    attempts: int = 0
    run_time: float = 0.0
    cpus_granted: float = 0.0
    cpus_used: float = 0.0
    gpus_granted: float = 0.0
    gpus_used: float = 0.0
    memory_granted: float = 0.0
    peak_memory: int = 0
    peak_gpu_memory: int = 0

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Usage", start: float = -math.inf, end: float = math.inf) -> None:
        """Adds the part of `other` that lies between these times, as if it had been spread evenly."""
        first, last = max(other.started_at, start), min(other.ended_at, end)
        length = other.ended_at - other.started_at
        part = max(last - first, 0) / length if length > 0 else 1
        self.started_at, self.ended_at = min(self.started_at, first), max(self.ended_at, last)
        if start < other.ended_at <= end:
            for name in COUNTS:
                setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in AMOUNTS:
            setattr(self, name, getattr(self, name) + part * getattr(other, name))
        for name in PEAKS:
            setattr(self, name, max(getattr(self, name), getattr(other, name)))


COUNTS = ("jobs", "wait_time", "attempts")  # These are counted whole, at the time of the end.
AMOUNTS = ("run_time", "cpus_granted", "cpus_used", "gpus_granted", "gpus_used", "memory_granted")
PEAKS = ("peak_memory", "peak_gpu_memory")


def usage_ended_in(decision: Decision) -> dict[tuple[int, int], Usage]:
    """The usage of the attempts and jobs that end in the decision, by job and by the hour of their end."""
    ended: defaultdict[tuple[int, int], list[Attempt]] = defaultdict(list)
    for attempt in decision.attempts.values():
        if attempt.ended_at is not None and attempt.started_at is not None:
            ended[attempt.id.job_id, int(attempt.ended_at // HOUR)].append(attempt)
    found = {key: usage_of_attempts(decision.jobs[key[0]], attempts) for key, attempts in ended.items()}
    for job in decision.jobs.values():
        if job.ended_at is not None and job.started_at is not None:
            count_job(found.setdefault((job.id, int(job.ended_at // HOUR)), Usage(job.ended_at, job.ended_at)), job)
    return found


def usage_of_attempts(job: Job, attempts: Sequence[Attempt]) -> Usage:
    """Sums attempts that have run and ended. A pool's tasks are granted nothing, as its workers hold the capacity."""
    shape = Shape(cpu_milli=0) if job.policy.pool else job.policy.shape
    starts, ends = [attempt.started_at or 0 for attempt in attempts], [attempt.ended_at or 0 for attempt in attempts]
    lengths = [end - start if end > start else 0 for start, end in zip(starts, ends, strict=True)]
    run_time = sum(lengths)
    usage = Usage(
        min(starts),
        max(ends),
        attempts=len(attempts),
        run_time=run_time,
        cpus_granted=run_time * shape.cpu_milli / MILLI,
        cpus_used=sum([attempt.cpu_time or 0 for attempt in attempts]),
        memory_granted=run_time * shape.memory,
        peak_memory=max([attempt.peak_memory or 0 for attempt in attempts]),
    )
    if shape.gpu_milli:
        busy = sum(length * (attempt.gpu_utilization or 0) for length, attempt in zip(lengths, attempts, strict=True))
        usage.gpus_granted = run_time * shape.gpu_milli / MILLI
        usage.gpus_used = busy * math.ceil(shape.gpu_milli / MILLI)
        usage.peak_gpu_memory = max(attempt.peak_gpu_memory or 0 for attempt in attempts)
    return usage


def count_job(usage: Usage, job: Job) -> Usage:
    """Adds the job and its wait, which runs from its submission or its `start_after` to its first process."""
    if job.started_at is not None and not job.is_internal:
        usage.jobs += 1
        usage.wait_time += max(job.started_at - max(job.created_at, job.policy.start_after or 0), 0)
    return usage


def overrequests(job: Job, usage: Usage, *, sees_processes: bool, sees_gpus: bool) -> Iterator[str]:
    """Says what the job asked far too much of. Each phrase completes a sentence that starts with "job 7".

    The flags say whether the attempts' processes and GPUs were measured.
    """
    if (
        job.policy.pool
        or not usage.run_time
        or not (job.succeeded or usage.run_time >= _LEAST_FAILED_RUN * usage.attempts)
    ):
        return
    shape, cpus = job.policy.shape, usage.cpus_used / usage.run_time
    asked_cpus = shape.cpu_milli / MILLI
    if sees_processes and asked_cpus >= _LEAST_CPUS and cpus < _FAR_LESS * asked_cpus:
        yield f"asked for {units.count(asked_cpus, 'CPU')}, far more than the {cpus:.2f} that it used on average"
    if sees_processes and shape.memory >= _LEAST_MEMORY and 0 < usage.peak_memory < _FAR_LESS * shape.memory:
        yield _too_much(shape.memory, "memory", usage.peak_memory)
    if sees_gpus and usage.run_time >= _SAMPLED_RUN * usage.attempts:
        if usage.gpus_used < _IDLE_GPUS * usage.gpus_granted:
            asked, busy = units.count(shape.gpu_milli / MILLI, "GPU"), usage.gpus_used / usage.run_time
            yield f"asked for {asked}, far more than the {busy:.2f} that it used on average"
        if 0 < usage.peak_gpu_memory < _FAR_LESS * shape.gpu_memory:
            yield _too_much(shape.gpu_memory, "GPU memory", usage.peak_gpu_memory)


def _too_much(asked: int, what: str, peak: int) -> str:
    return f"asked for {units.size(asked)} of {what}, far more than the {units.size(peak)} that it used at most"
