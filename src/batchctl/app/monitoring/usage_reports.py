"""Reports what jobs were granted and used: over a span of time, for one job, and at this moment."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple, Self

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.monitoring.sampling import Running, Sampling
from batchctl.core import accounting
from batchctl.core.accounting import HOUR, Usage
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Job
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks
from batchctl.spec.spec import Shape
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store
from batchctl.store.usage import Entry, Grouping

_DEFAULT_SPAN = 30 * 24 * HOUR
_SAMPLE_AGE_FOR_PAGES = 10.0  # A sample reads all of /proc, and a page may ask every second.


class Load(NamedTuple):
    """One row of `batchctl top`: what a running attempt uses now, and what it was granted."""

    running: Running
    name: str
    granted: Shape


class Group(NamedTuple):
    """The usage of all jobs that have one user, name or label value."""

    key: str
    total: Usage
    periods: dict[int, Usage]  # by number, without the empty ones


class Span(NamedTuple):
    """The time that a report covers, divided into numbered periods of equal length."""

    since: float
    until: float
    periods: int = 1

    @classmethod
    def of(cls, since: float | None, until: float | None) -> Self:
        """By default, the last 30 days."""
        now = time.time()
        since = (until or now) - _DEFAULT_SPAN if since is None else since
        if since >= (now if until is None else until):
            raise Invalid("since", "must be in the past, and before `until` if that is given.")
        return cls(since, now + HOUR if until is None else until)  # Running attempts are measured after `now`.

    @property
    def period(self) -> float:
        return (self.until - self.since) / self.periods

    def start_of(self, number: int) -> float:
        return self.since + number * self.period if number < self.periods else self.until

    def number_at(self, time: float) -> int:
        return min(max(int((time - self.since) // self.period), 0), self.periods - 1)


def grouping_from(text: str) -> Grouping:
    column, _, label = (text or "user").partition(":")
    if not ((column == "label" and label) or text in ("", "user", "name")):
        raise Invalid("by", f"{quoted(text)} is nothing to group by. Give user, name or label:KEY.")
    checks.check_label("by", label)
    return Grouping(column, label)


class UsageReports:
    def __init__(self, store: Store, job_cache: JobCache, commits: CommitLoop, sampling: Sampling) -> None:
        self._store = store
        self._job_cache = job_cache
        self._commits = commits
        self._sampling = sampling
        self._scans = ScanCache()

    async def report(self, span: Span, grouping: Grouping, by: Principal) -> list[Group]:
        """Largest first. It counts running attempts up to now, and only the jobs that the caller may read."""
        stored = await asyncio.to_thread(self._store.usage.between, span.since, span.until, span.period, grouping)
        return await self._sum(stored, await self._sampling.running(with_processes=True), span, grouping, by)

    async def cached_report(self, span: Span, grouping: Grouping, by: Principal) -> ScanResult[list[Group]]:
        """As `report`, for the dashboard, whose pages ask again after each commit."""
        scan = partial(self._store.usage.between, span.since, span.until, span.period, grouping)
        stored = await self._scans.get((span, grouping), self._store.events.last_sequence(), scan)
        if stored.value is None:
            return ScanResult(None, is_current=False)
        running = await self._sampling.recent(_SAMPLE_AGE_FOR_PAGES)
        return ScanResult(await self._sum(stored.value, running, span, grouping, by), stored.is_current)

    def of_job(self, job_id: int, by: Principal) -> tuple[Usage, list[str]]:
        """The usage of the job's ended attempts, and a note on each resource of which it asked for far too much."""
        job = self._job_cache.job(job_id)
        by.check_may_read(job)
        usage = self._store.usage.of_job(job_id)
        sees_gpus = bool(usage.gpus_granted) and self._store.usage.has_gpu_samples(job_id)
        # The processes of Docker's containers are no children of the runner, so it gets no figures of them.
        sees_processes = not any(step.container for step in self._job_cache.submission(job_id).spec.steps)
        return usage, list(accounting.overrequests(job, usage, sees_processes=sees_processes, sees_gpus=sees_gpus))

    async def top(self, by: Principal) -> list[Load]:
        """The busiest first. A pool's task takes the place of its worker."""
        visible = []
        for running in await self._sampling.with_cpus():
            granted = running.job.policy.shape
            slot = self._commits.state.slots.by_worker.get(running.attempt.id)
            if slot and by.may_read(slot.live.job):
                visible.append((running._replace(job=slot.live.job, attempt=slot.first), granted))
            elif by.may_read(running.job):
                visible.append((running, granted))
        names = self._keys_of([running.job for running, _ in visible], Grouping("name"))
        loads = [Load(running, names[running.job.id], granted) for running, granted in visible]
        return sorted(loads, key=_busiest_first)

    async def _sum(
        self, stored: list[Entry], running: list[Running], span: Span, grouping: Grouping, by: Principal
    ) -> list[Group]:
        """Adds what the running attempts have used so far to the stored usage, and groups it all."""
        now = time.time()
        jobs = {attempt.job.id: attempt.job for attempt in running}
        ongoing = [(attempt.job, _so_far(attempt, now)) for attempt in running]
        ongoing += [(job, accounting.count_job(Usage(now, now), job)) for job in jobs.values()]
        keys = self._keys_of(jobs.values(), grouping)
        entries = stored + [Entry(job.user, job.os_user, keys[job.id], usage) for job, usage in ongoing]
        return await asyncio.to_thread(_grouped, filter(by.may_read, entries), span)

    def _keys_of(self, jobs: Collection[Job], grouping: Grouping) -> dict[int, str]:
        if grouping.column == "user":
            return {job.id: job.user for job in jobs}
        keys = self._store.usage.keys_of({job.id for job in jobs}, grouping)
        return {job.id: job.title if job.is_internal and not grouping.label else keys.get(job.id, "") for job in jobs}


def _busiest_first(load: Load) -> tuple[object, ...]:
    _, attempt, sample, cpus = load.running
    return -sample.get("gpu_utilization", 0), -(cpus or 0), attempt.id


def _so_far(running: Running, now: float) -> Usage:
    sample = running.sample
    attempt = replace(running.attempt, ended_at=now, cpu_time=sample.get("cpu_time"), peak_memory=sample.get("memory"))
    return accounting.usage_of_attempts(running.job, [attempt])


def _grouped(entries: Iterable[Entry], span: Span) -> list[Group]:
    periods: defaultdict[str, defaultdict[int, Usage]] = defaultdict(lambda: defaultdict(Usage))
    for _, _, key, usage in entries:
        if usage.ended_at > span.since and usage.started_at <= span.until:
            for number in range(span.number_at(usage.started_at), span.number_at(usage.ended_at) + 1):
                periods[key][number].add(usage, span.start_of(number), span.start_of(number + 1))
    groups = [Group(key, Usage.total(own.values()), dict(own)) for key, own in periods.items()]
    return sorted(groups, key=lambda group: (-group.total.gpus_granted, -group.total.cpus_granted, group.key))
