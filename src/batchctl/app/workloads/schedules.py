"""Makes, reads, changes and removes schedules."""

import asyncio
import heapq
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.access.tokens import Tokens
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.host import systemd
from batchctl.app.maintenance.sweeper import Sweeper
from batchctl.app.submitting import tracing
from batchctl.app.submitting.submissions import Submissions
from batchctl.core.controllers import pipelines, schedules
from batchctl.core.controllers.pipelines import Link, Outline, Pipeline
from batchctl.core.controllers.schedules import Templates
from batchctl.core.controllers.service_requests import about_service
from batchctl.core.model.declared import Fire, NewService, Schedule
from batchctl.core.model.principal import Principal
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.errors import Forbidden
from batchctl.home import Home
from batchctl.spec.schedules import ScheduleRules
from batchctl.spec.spec import Inheritance, JobSpec, Lists, ServiceRules, Submission
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import JobFilter, Reader


class Work(Struct, frozen=True):
    """What a schedule submits each time that it fires. Without `links` it is one job, and otherwise a pipeline."""

    specs: Sequence[JobSpec]
    links: Sequence[Sequence[Link]] | None
    lists: Lists
    inheritance: Inheritance | None
    services: Sequence[tuple[ServiceRules, JobSpec]] = ()


class FireView(Struct, frozen=True):
    fire: Fire
    job_state: JobState | None  # of its job or pipeline, unless that has been deleted


class ScheduleView(Struct, frozen=True):
    schedule: Schedule
    is_readable: bool  # If not, only its name, its owner and whether it is paused may be shown.
    fires: Sequence[FireView] = ()  # newest first
    templates: Templates = Templates(())


class Schedules:
    def __init__(
        self,
        home: Home,
        submissions: Submissions,
        commits: CommitLoop,
        job_cache: JobCache,
        reader: Reader,
        sweeper: Sweeper,
        tokens: Tokens,
    ) -> None:
        self._home = home
        self._submissions = submissions
        self._request_ids = submissions.request_ids
        self._commits = commits
        self._job_cache = job_cache
        self._reader = reader
        self._sweeper = sweeper
        self._tokens = tokens
        # An update or a removal deletes a schedule's templates. This lock keeps them while they are being read.
        self._templates_lock = asyncio.Lock()

    async def get(self, name: str, fire_count: int, by: Principal) -> ScheduleView:
        async with self._templates_lock:
            schedule = await self._record(name)
            if not by.may_read(schedule):
                return ScheduleView(schedule, is_readable=False)
            templates = self._stored_templates(schedule)
        fires = await asyncio.to_thread(self._last_fires, schedule, fire_count)
        return ScheduleView(schedule, is_readable=True, fires=fires, templates=templates)

    async def page(self, after: str, limit: int, by: Principal) -> list[ScheduleView]:
        """The schedules whose names come after `after`, in order, each with its last fire."""

        def read(state: State) -> list[Schedule]:
            names = heapq.nsmallest(limit, (name for name in state.schedules.by_name if name > after))
            return list(map(state.schedules.named, names))

        def view_of(schedule: Schedule) -> ScheduleView:
            if not by.may_read(schedule):
                return ScheduleView(schedule, is_readable=False)
            fires = [self._fire_view(schedule.last_fire)] if schedule.last_fire else []
            return ScheduleView(schedule, is_readable=True, fires=fires)

        found = await self._commits.read(read)
        return await asyncio.to_thread(lambda: list(map(view_of, found)))

    async def create(self, rules: ScheduleRules, work: Work, request_id: str | None, by: Principal) -> None:
        templates = self._templates_of(work, by)
        first, *others = templates.submissions
        first = replace(first, request_id=request_id)
        token_hash = self._tokens.hash_behind(by)

        def create(state: State, prepared: Sequence[Submission], now: float) -> None:
            self._tokens.check_not_revoked(token_hash)  # A revocation pauses only the schedules that exist by then.
            schedules.on_create(state, rules, Templates.from_submissions(prepared, templates.service_rules), now)

        async with self._request_ids.lock(request_id, by.user) as earlier_id:
            if earlier_id is None:
                await self._submissions.create_jobs([first, *others], work.lists, by, create)
            elif not await self._is_repeat(rules, first, earlier_id):
                raise self._request_ids.conflict(request_id, earlier_id)

    async def update(
        self,
        name: str,
        change_rules: Callable[[ScheduleRules], ScheduleRules],
        change_work: Work | Callable[[JobSpec], JobSpec] | None,
        by: Principal,
    ) -> None:
        """`change_work` replaces what the schedule runs, or changes each of its jobs."""
        sweep_old_templates = self._sweeper.sweep_afterwards() if change_work else nullcontext()
        async with sweep_old_templates, self._templates_lock:
            schedule = await self._record(name)
            by.check_may_change(schedule, schedule.title)
            rules = change_rules(schedule.rules)
            if change_work:
                await self._update_with_work(schedule, rules, change_work, by)
            else:
                await self._commits.apply(lambda state, now: schedules.on_update(state, rules, None, by, now), by)

    async def set_paused(self, name: str, by: Principal, *, is_paused: bool) -> None:
        self._tokens.hash_behind(by)  # Raises if the token has just been revoked, which paused its schedules.
        await self._commits.apply(lambda state, now: schedules.on_set_paused(state, name, is_paused, by, now), by)

    async def trigger(self, name: str, request_id: str | None, by: Principal) -> FireView:
        """Fires the schedule now."""
        trace = tracing.current()
        fire = await self._commits.apply(
            lambda state, now: schedules.on_trigger(state, name, request_id, by, now, trace), by
        )
        return await asyncio.to_thread(self._fire_view, fire)

    async def remove(self, name: str, by: Principal) -> None:
        async with self._sweeper.sweep_afterwards(), self._templates_lock:
            await self._commits.apply(lambda state, _: schedules.on_remove(state, name, by), by)

    def reboot_warnings(self) -> list[str]:
        if remedy := systemd.how_to_start_at_boot(self._home):
            return [f"nothing starts this server after a reboot, and schedules fire only while it runs. {remedy}"]
        return []

    async def _record(self, name: str) -> Schedule:
        return await self._commits.read(lambda state: state.schedules.named(name))

    def _last_fires(self, schedule: Schedule, count: int) -> list[FireView]:
        return [self._fire_view(fire) for fire in self._reader.fires(schedule.id, count)]

    def _fire_view(self, fire: Fire) -> FireView:
        """Adds the state of the fire's job or pipeline. Call it off the event loop."""
        if fire.job_count > 1:  # Retries add jobs to a pipeline, and take the place of those that failed.
            jobs = [view.job for view in self._reader.views(JobFilter(pipeline_id=fire.first_job_id), sys.maxsize)]
            return FireView(fire, Pipeline.from_jobs(fire.first_job_id, jobs).state if jobs else None)
        found = self._reader.jobs(fire.job_ids) if fire.job_ids else ()
        return FireView(fire, next((job.state for job in found), None))

    def _stored_templates(self, schedule: Schedule) -> Templates:
        return Templates.from_submissions(
            list(map(self._job_cache.submission, schedule.template_ids)), schedule.services
        )

    async def _update_with_work(
        self, schedule: Schedule, rules: ScheduleRules, change: Work | Callable[[JobSpec], JobSpec], by: Principal
    ) -> None:
        if not by.owns(schedule):  # Its jobs would get another user's environment and directory.
            raise Forbidden(f"only its owner may change what {schedule.title} runs. Pause or remove it instead.")
        if isinstance(change, Work):
            templates = self._templates_of(change, by)
            lists = change.lists
        else:
            old = self._stored_templates(schedule)
            templates = replace(old, jobs=[self._template(change(job.spec), job.inheritance, by) for job in old.jobs])
            lists = {}

        def update(state: State, prepared: Sequence[Submission], now: float) -> None:
            schedules.on_update(state, rules, Templates.from_submissions(prepared, templates.service_rules), by, now)

        await self._submissions.create_jobs(templates.submissions, lists, by, update)

    async def _is_repeat(self, rules: ScheduleRules, first: Submission, template_id: int) -> bool:
        """Whether the request that made this template had the same rules and job. Pipelines are not compared."""
        made = await self._commits.read(lambda state: state.schedules.by_name.get(rules.name))
        if made is None or made.id != template_id:
            return False
        if not first.spec.policy.membership and not self._request_ids.is_repeat(first, template_id):
            return False
        # The server sets the origin, so no request has it.
        return replace(made.rules, timing=replace(made.rules.timing, origin=0)) == rules

    def _templates_of(self, work: Work, by: Principal) -> Templates:
        if work.links is None:
            return Templates([self._template(work.specs[0], work.inheritance, by)])
        outlines = [Outline(spec.name, links) for spec, links in zip(work.specs, work.links, strict=True)]
        jobs = {}
        for index, (spec, membership) in enumerate(zip(work.specs, pipelines.memberships(outlines), strict=True)):
            with pipelines.about_job(index):
                member = replace(spec, policy=replace(spec.policy, membership=membership))
                jobs[membership.position] = self._template(member, work.inheritance, by)
        services = []
        for index, (rules, spec) in enumerate(work.services):
            with about_service(index):
                services.append(NewService(rules, self._template(spec, work.inheritance, by)))
        return Templates([jobs[position] for position in sorted(jobs)], services)

    def _template(self, spec: JobSpec, inheritance: Inheritance | None, by: Principal) -> Submission:
        template = Submission(schedules.template_of(spec), by.user, inheritance, os_user=by.os_user)
        self._submissions.admission.check(template, by)
        return template
