"""What Prometheus is shown. It holds numbers only: no name, user or label of any job."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.values import Address
from batchctl.core.model.decision import Decision
from batchctl.core.model.events import TaskEvent, TaskEventType
from batchctl.core.model.transitions import JobState
from batchctl.spec.spec import MILLI, Shape

_QUICK = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SLOW = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86_400, 7 * 86_400)
_SCRAPE_TIMEOUT = 10.0


class Metrics(Collector):
    def __init__(self, commits: CommitLoop) -> None:
        self._commits = commits
        self._loop = asyncio.get_running_loop()
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self._jobs = self._counter("jobs_ended", "Jobs that reached a final state.", "state")
        self._attempts = self._counter("attempts_ended", "Attempts, by how they ended or why they failed.", "outcome")
        self._calls = self._counter("rpcs", "Calls that were answered.", "method", "code")
        self._waits = self._histogram("attempt_wait", "From a job's creation, or a retry's time, to a start.", _SLOW)
        self._runs = self._histogram("attempt_run", "From an attempt's start to its end.", _SLOW)
        self._commit_times = self._histogram("commit", "How long a commit took.", _QUICK)
        self._call_times = self._histogram("rpc", "How long a call took, but for streams.", _QUICK, "method")

    @contextmanager
    def served_on(self, address: Address) -> Iterator[Address]:
        """Yields the address, with its port if that was 0."""
        server, _ = prometheus.start_http_server(address.port, address.host, self._registry)
        try:
            yield address._replace(port=server.server_port)
        finally:
            server.shutdown()
            server.server_close()

    def on_commit(self, decision: Decision, seconds: float) -> None:
        self._commit_times.observe(seconds)
        for job in decision.jobs.values():
            if job.state.is_final and not job.is_internal:
                self._jobs.labels(job.state).inc()
        for event in decision.events:
            if isinstance(event, TaskEvent) and event.type is TaskEventType.STARTED:
                attempt = decision.attempts[event.attempt_id]
                since = attempt.not_before or decision.jobs[attempt.id.job_id].created_at
                self._waits.observe(max((attempt.started_at or since) - since, 0))
        for attempt in decision.attempts.values():
            if attempt.ended_at is not None and not decision.jobs[attempt.id.job_id].is_internal:
                self._attempts.labels(attempt.failure.kind if attempt.failure else attempt.state).inc()
                if attempt.started_at is not None:
                    self._runs.observe(max(attempt.ended_at - attempt.started_at, 0))

    def on_call(self, method: str, code: str, seconds: float | None) -> None:
        self._calls.labels(method, code).inc()
        if seconds is not None:
            self._call_times.labels(method).observe(seconds)

    def collect(self) -> list[Metric]:
        """Called on the thread of a scrape, while the state belongs to the event loop."""
        return asyncio.run_coroutine_threadsafe(self._gauges(), self._loop).result(_SCRAPE_TIMEOUT)

    async def _gauges(self) -> list[Metric]:
        state = self._commits.state
        jobs, ledger = [live.job for live in state.live.values() if not live.job.is_internal], state.ledger
        states, running = Counter(job.state for job in jobs), sum(job.running for job in jobs)
        tasks = {"waiting": sum(job.unfinished for job in jobs) - running, "running": running}
        gauges = [
            _gauge("jobs", "Unfinished jobs.", "state", {s: states[s] for s in JobState if not s.is_final}),
            _gauge("tasks", "Unfinished tasks. Those that wait are the depth of the queue.", "state", tasks),
            GaugeMetricFamily("batchctl_store_writable", "Whether commits work.", self._commits.is_writable),
        ]
        offered, used = [node.capacity.shape for node in ledger.nodes.values()], list(map(ledger.used_on, ledger.nodes))
        for name, shapes in (("offered", offered), ("used", used)):
            gauges += _amounts(name, shapes)
        return list(gauges)

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"batchctl_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"batchctl_{name}_seconds", meaning, labels, registry=self._registry, buckets=buckets
        )


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"batchctl_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def _amounts(how: str, shapes: list[Shape]) -> list[GaugeMetricFamily]:
    """One metric for each unit, so that any sum over one of them means something."""
    amounts = (
        (f"cpus_{how}", "CPUs", sum(shape.cpu_milli for shape in shapes) / MILLI),
        (f"gpus_{how}", "GPUs", sum(shape.gpu_milli for shape in shapes) / MILLI),
        (f"memory_{how}_bytes", "Memory", sum(shape.memory for shape in shapes)),
    )
    return [
        GaugeMetricFamily(f"batchctl_{name}", f"{what} {how} on all nodes.", value) for name, what, value in amounts
    ]
