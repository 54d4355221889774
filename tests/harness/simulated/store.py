"""Stands in for the store, and checks that each commit's events agree with its records."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.declared import Pool
from batchctl.core.model.events import JobEvent, PoolEvent, PoolEventType
from batchctl.core.model.transitions import TaskState

LICENCES = 3
UP = (PoolEventType.CREATED, PoolEventType.RESIZED, PoolEventType.WOKEN)


class Store:
    def __init__(self):
        self.jobs, self.attempts, self.submissions, self.deleted = {}, {}, {}, set()
        self.on_nodes = {}  # those of the attempts
        self.prefetched_jobs = {}
        self.totals, self.drains = {"licence": LICENCES}, {}
        self.job_states, self.task_states = {}, defaultdict(dict)  # from the events alone
        self.declared = {}
        self.limits, self.recent_use = {}, {}
        self.pool_sizes = {}  # likewise, and 0 unless it is up

    @property
    def pools(self):
        return self.all_of(Pool)

    def all_of(self, kind):
        return {record.key: record for record in self.declared.values() if isinstance(record, kind)}

    def commit(self, decision):
        for records, new in ((self.jobs, decision.jobs), (self.attempts, decision.attempts)):
            for key, record in new.items():
                assert key not in records or not records[key].state.is_final, "a final state changed"
                records[key] = record
        self.on_nodes = {key: one for key, one in (self.on_nodes | decision.attempts).items() if one.state.is_on_node}
        self.prefetched_jobs = {
            n: slot for n, slot in (self.prefetched_jobs | decision.prefetched_jobs).items() if slot
        }
        self.submissions |= decision.submissions
        self.declared = {key: record for key, record in (self.declared | decision.declared).items() if record}
        self.totals |= decision.totals
        self.limits = {user: limit for user, limit in (self.limits | decision.limits).items() if limit}
        self.recent_use |= decision.recent_use
        self.drains = {node: drain for node, drain in (self.drains | decision.drains).items() if drain}
        self.deleted |= decision.deleted
        for event in decision.events:
            if isinstance(event, JobEvent):
                self.job_states[event.job_id] = event.state
            elif isinstance(event, PoolEvent):
                self.pool_sizes[event.job_id] = event.size if event.type in UP else 0
            else:
                self.task_states[event.attempt_id.job_id][event.attempt_id.task_index] = event.state
        for job_id in decision.jobs.keys() | {key for kind, key in decision.declared if kind is Pool}:
            self._check_replay(self.jobs[job_id])

    def live_records(self):
        live = {job.id: job for job in self.jobs.values() if not job.state.is_final}
        attempts = [
            attempt
            for (job_id, index, _), attempt in self.attempts.items()
            if job_id in live and (not attempt.state.is_final or index >= live[job_id].next_task)
        ]
        subsets = {job_id: subset for job_id in live if (subset := self.submissions[job_id].subset)}
        last_id, last_internal_id = max([0, *self.jobs]), min([0, *self.jobs])
        totals, drains = dict(self.totals), dict(self.drains)
        records = LiveRecords(last_id, list(live.values()), subsets, attempts, totals, drains, last_internal_id)
        records = replace(records, declared=list(self.declared.values()))
        return replace(records, limits=self.limits, recent_use=self.recent_use, prefetched_jobs=self.prefetched_jobs)

    def _check_replay(self, job):
        if job.is_internal:
            assert job.id not in self.job_states.keys() | self.task_states.keys(), "an internal job has events"
            size = pool.size if (pool := self.pools.get(job.id)) and pool.is_up else 0
            assert self.pool_sizes[job.id] == size, "a pool's events do not replay"
            return
        counts = Counter(self.task_states[job.id].values())
        is_cancelled = job.is_stopping and job.id not in self.prefetched_jobs
        counts[TaskState.CANCELLED if is_cancelled else TaskState.PENDING] += job.total - counts.total()
        states = (TaskState.RUNNING, TaskState.SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED)
        replayed = (self.job_states[job.id], *(counts[state] for state in states))
        assert replayed == (job.state, job.running, job.succeeded, job.failed, job.cancelled), "events do not replay"
