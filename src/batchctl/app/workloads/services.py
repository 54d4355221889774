"""Makes, reads, updates and removes services."""

import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from msgspec.structs import replace

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.replicas import Replicas
from batchctl.core.controllers import service_requests
from batchctl.core.controllers.service_requests import ServiceView, rules_of, view_of
from batchctl.core.model.declared import NewService, ReplicaFailure
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId
from batchctl.core.state.state import State
from batchctl.errors import NotFound
from batchctl.spec.spec import Inheritance, JobSpec, ServiceRules, Submission
from batchctl.store.job_cache import JobCache

_LINES_OF_A_FAILURE = 10

# Takes a service's present rules and spec, and returns the new ones.
Amend = Callable[[ServiceRules, JobSpec], tuple[ServiceRules, JobSpec]]


class ReplicaLogQuery(NamedTuple):
    replica: int | None = None
    revision: int | None = None
    follow: bool = False
    last_lines: int | None = None


class Services:
    def __init__(self, submissions: Submissions, commits: CommitLoop, job_cache: JobCache, replicas: Replicas) -> None:
        self._submissions = submissions
        self._commits = commits
        self._job_cache = job_cache
        self._replicas = replicas

    async def all(self) -> list[ServiceView]:
        return await self._commits.read(
            lambda state: [view_of(state, name, time.time()) for name in service_requests.listed(state)]
        )

    async def get(self, name: str) -> ServiceView:
        return await self._commits.read(lambda state: view_of(state, name, time.time()))

    def spec(self, view: ServiceView) -> JobSpec:
        return self._job_cache.submission(view.job.id).spec

    async def last_lines(self, failed: ReplicaFailure) -> list[str]:
        return await self._replicas.last_lines(failed.attempt_id, _LINES_OF_A_FAILURE) if failed.attempt_id else []

    async def create(self, new: NewService, by: Principal) -> None:
        def create(state: State, replicas: Submission, now: float) -> None:
            service_requests.on_create(state, NewService(new.rules, replicas), now)

        await self._submissions.submit_replicas(new.submission, by, create)

    async def update(
        self, name: str, amend: Amend, inheritance: Inheritance | None, request_id: str | None, by: Principal
    ) -> tuple[int, JobSpec]:
        """Returns the new revision's number and spec. Its replicas run as the owner, whoever asks."""
        view = await self._get_to_change(name, by)
        service = view.record
        old = self._job_cache.submission(view.job.id)
        rules, spec = amend(rules_of(service), old.spec)
        new = replace(old, spec=spec, request_id=request_id, requested_by=None if by.owns(service) else by.user)
        if inheritance and by.owns(service):
            new = replace(new, inheritance=inheritance)

        def create(state: State, replicas: Submission, now: float) -> None:
            service_requests.on_update(state, service.name, NewService(rules, replicas), view.job.id, by, now)

        await self._submissions.submit_replicas(new, by._replace(os_user=service.os_user), create)
        updated = await self.get(service.name)
        return updated.record.last_revision, spec

    async def set_rules(self, name: str, amend: Amend, by: Principal) -> None:
        """Applies a change that needs no new replicas, such as a new idle timeout."""
        view = await self._get_to_change(name, by)
        rules, _ = amend(rules_of(view.record), self.spec(view))
        rules = replace(rules, name=view.record.name)
        await self._commits.apply(lambda state, now: service_requests.on_set_rules(state, rules, by, now), by)

    async def scale(self, name: str, replicas: int, by: Principal) -> None:
        await self._commits.apply(lambda state, now: service_requests.on_scale(state, name, replicas, by, now), by)

    async def remove(self, name: str, by: Principal) -> None:
        await self._replicas.remove(lambda state, now: service_requests.on_remove(state, name, by, now), by)

    async def stop_all_replicas(self) -> None:
        await self._replicas.stop(service_requests.on_stop_replicas)

    async def read_log(self, name: str, query: ReplicaLogQuery, by: Principal) -> AsyncIterator[bytes]:
        view = await self.get(name)
        by.check_may_read(view.record, view.record.title)
        if (job := view.jobs.get(query.revision or view.record.revision.number)) is None:
            kept = ", ".join(map(str, sorted(view.jobs)))
            raise NotFound(f"{view.record.title} has no revision {query.revision}. It has {kept}.", field="revision")
        replica = self._replicas.find_log(job, query.replica, "replica")
        if query.follow and job.next_task:  # Follow the newest replica, even if it has printed nothing yet.
            replica = AttemptId(job.id, job.next_task - 1 if query.replica is None else query.replica, 0)
        if replica:
            async for data in self._replicas.read_log(replica, follow=query.follow, last_lines=query.last_lines):
                yield data

    async def _get_to_change(self, name: str, by: Principal) -> ServiceView:
        view = await self.get(name)
        by.check_may_change(view.record, view.record.title)
        return view
