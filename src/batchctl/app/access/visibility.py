"""What a caller sees of the jobs and pools of others: id, name, user, state and resources, as in Slurm's `squeue`.

Each function builds a new record from the public fields. So a new field is private until it is named here.
"""

from collections.abc import Callable
from functools import lru_cache

from batchctl.core.controllers.pools import PoolView
from batchctl.core.model.events import Event, PoolEvent, ServiceEvent
from batchctl.core.model.principal import Owned, Principal
from batchctl.core.model.records import Job
from batchctl.spec.spec import Policy, PoolRules
from batchctl.store.reader import JobView

# A job's times and task counts are public too, as part of its state.
_PUBLIC_JOB_FIELDS = (
    *("id", "user", "claimed_user", "os_user", "kind", "owner", "state", "is_unneeded"),
    *("created_at", "started_at", "stopped_at", "ended_at"),
    *("total", "next_task", "running", "setting_up", "succeeded", "failed", "cancelled"),
)
_PUBLIC_POLICY_FIELDS = ("shape", "task_count", "is_gang", "held")
_OWNERS_CACHED = 4096


def job_for(by: Principal, job: Job) -> Job:
    if by.may_read(job):
        return job
    policy = Policy(**{name: getattr(job.policy, name) for name in _PUBLIC_POLICY_FIELDS})
    return Job(**{name: getattr(job, name) for name in _PUBLIC_JOB_FIELDS}, policy=policy)


def view_for(by: Principal, view: JobView) -> JobView:
    if by.may_read(view.job):
        return view
    return JobView(job_for(by, view.job), view.name, "", {}, None, None, is_redacted=True)


def pool_for(by: Principal, view: PoolView) -> PoolView:
    if by.may_read(view.job):
        return view
    return PoolView(job_for(by, view.job), PoolRules(view.rules.name), view.size, view.state, None, None, [])


class EventFilter:
    """Whether one caller may see an event."""

    def __init__(self, by: Principal, owner_of: Callable[[int], Owned | None]) -> None:
        self._by = by
        self._owner_of = lru_cache(maxsize=_OWNERS_CACHED)(owner_of)

    def __call__(self, event: Event) -> bool:
        if self._by.may_read_all:
            return True
        if owner := self._owner_of(event.job_id):
            return self._by.owns(owner)
        # Of a pool or a service that has been removed, only the name of its user is left.
        return isinstance(event, PoolEvent | ServiceEvent) and event.user == self._by.user == self._by.os_user
