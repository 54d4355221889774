"""Schedules: what users do to them, and the controller that fires them.

A schedule's record holds the time of its next fire. That moves on in the commit that makes the fire's job, and never
moves back. So no kill, restart or step of the clock can fire a time twice, or lose one without a record.

What a schedule runs is stored as templates: internal jobs that are never live. So their specs, secrets, lists and
snapshots are stored, backed up and removed like those of any job, and take no memory between fires.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from batchctl import cron, units
from batchctl.core.controllers import pipelines
from batchctl.core.controllers.controller import Action, Cancel, Controller, Submit, Update
from batchctl.core.controllers.service_requests import check_for_pipeline
from batchctl.core.inputs import submit
from batchctl.core.model.decision import Alert
from batchctl.core.model.declared import Fire, FireOutcome, NewService, Schedule
from batchctl.core.model.principal import Owner, Principal
from batchctl.core.model.records import Job, JobKind
from batchctl.core.model.transitions import JobState
from batchctl.core.state.schedules import Runs
from batchctl.core.state.state import State
from batchctl.errors import AlreadyExists, Exhausted, Invalid, UserError
from batchctl.spec import limits
from batchctl.spec.schedules import CatchUp, Overlap, ScheduleRules
from batchctl.spec.spec import SCHEDULED_TIME_VARIABLE, JobSpec, Policy, ServiceRules, Submission, command_summary

# How late a fire may be before it counts as missed. The server notices a suspend only after up to a minute.
_GRACE = 90.0
_GRACE_IF_NEXT_IS_DUE = 5.0
_JOBS_A_COMMIT = 200  # so that callers are answered while thousands of schedules fire


class Templates(Struct, frozen=True):
    """What each fire submits."""

    jobs: Sequence[Submission]
    services: Sequence[NewService] = ()  # Only a pipeline has any.

    @classmethod
    def from_submissions(cls, submissions: Sequence[Submission], services: Sequence[ServiceRules]) -> "Templates":
        """`submissions` are the jobs, followed by a replica of each service."""
        count = len(submissions) - len(services)
        return cls(submissions[:count], list(map(NewService, services, submissions[count:])))

    @property
    def submissions(self) -> list[Submission]:
        return [*self.jobs, *(service.submission for service in self.services)]

    @property
    def service_rules(self) -> tuple[ServiceRules, ...]:
        return tuple(service.rules for service in self.services)


class Observed(Struct, frozen=True):
    templates: Templates
    runs: Runs
    to_replace: Sequence[int]  # the jobs of those runs, if a fire cancels them
    next_job_id: int
    refusal: str  # why the server would not accept the jobs now, if so
    firing_since: float


def observe(state: State, now: float, may_start: bool) -> Iterator[tuple[Schedule, Observed]]:
    schedules = state.schedules
    if not may_start:
        schedules.firing_since = None
    elif not schedules.firing_since:
        schedules.firing_since = now
    for postponed in list(schedules.postponed.values()):
        if not _awaits_engine(state, postponed):
            schedules.put(postponed)
    budget = _JOBS_A_COMMIT
    while budget > 0 and (schedule := schedules.first()) and (schedule.next_time or 0) <= now:
        if _awaits_engine(state, schedule):
            schedules.postpone(schedule)
        else:
            budget -= len(schedule.template_ids)
            yield schedule, _observed(state, schedule, now)


def _awaits_engine(state: State, schedule: Schedule) -> bool:
    """After a restart, `skip` cannot decide until an engine has said whether the last job ended during the outage."""
    if schedule.rules.overlap is not Overlap.SKIP:
        return False
    oldest_run = next(iter(state.schedules.runs_of(schedule).values()), ())
    jobs = (state.live[job_id] for job_id in oldest_run)
    return any(index in live.on_nodes for live in jobs for index in live.unconfirmed)


def reconcile(desired: Schedule, observed: Observed, now: float) -> list[Action]:
    """Takes one step: it fires once, or decides on the missed fires. It runs again while the schedule is due."""
    time = desired.next_time
    assert time is not None
    try:
        return _step(desired, time, observed, now)
    except Invalid as error:  # Its zone may be unknown here, if the home has come from another machine.
        return _paused(desired, time, str(error), observed)


def _step(schedule: Schedule, time: int, observed: Observed, now: float) -> list[Action]:
    timing = schedule.rules.timing
    if time > schedule.caught_up_to:
        due = timing.times_between(time, int(now), limits.RUNS_PER_SCHEDULE + 1)
        # A fire is on time if this server ran then, and it is only a little late or still the latest that is due.
        on_time_from = max(observed.firing_since, now - _GRACE, min(due[-1], now - _GRACE_IF_NEXT_IS_DUE))
        if time < on_time_from:
            return [_catch_up(schedule, due, bisect_left(due, on_time_from), observed)]
    overlap = schedule.rules.overlap
    if time <= schedule.caught_up_to and schedule.rules.catch_up is CatchUp.ALL and overlap is not Overlap.ALLOW:
        overlap = Overlap.QUEUE  # They all come at once, so they would skip or replace each other.
    schedule = replace(schedule, next_time=timing.next_after(time), fired_to=time)
    return _fire(schedule, Fire(FireOutcome.SUBMITTED, time, time), overlap, observed)


def next_deadline(state: State) -> float | None:
    return schedule.next_time if (schedule := state.schedules.first()) else None


CONTROLLER = Controller(observe, reconcile, next_deadline)


class RecordFire(Struct, frozen=True):
    """Stores the schedule, and adds the fire to its history.

    Consecutive fires that made no job for the same reason share one entry, or they would push all others out.
    """

    schedule: Schedule
    fire: Fire

    def apply(self, state: State, now: float) -> None:
        fire, last = self.fire, self.schedule.last_fire
        if last and fire.reason and fire.reason == last.reason and fire.is_triggered == last.is_triggered:
            count = last.count + fire.count if last.count and fire.count else None
            fire = replace(last, last_time=fire.last_time, count=count)
        else:
            fire = replace(fire, number=last.number + 1 if last else 1)
        state.put_declared(replace(self.schedule, last_fire=fire))
        state.decision.fires.append((self.schedule.id, fire))


class SubmitPipeline(Struct, frozen=True):
    """Makes a pipeline's services and jobs. It is never refused, so check it first."""

    jobs: Sequence[Submission]
    services: Sequence[NewService]

    def apply(self, state: State, now: float) -> None:
        pipelines.create_checked(state, self.jobs, self.services, state.live_job, now)


def _observed(state: State, schedule: Schedule, now: float) -> Observed:
    submissions = [state.submission(job_id) for job_id in schedule.template_ids]
    templates = Templates.from_submissions(submissions, schedule.services)
    refusal = ""
    try:
        state.lookups.check_submission_limits(len(state.live), len(schedule.template_ids))
        _check_accepted(state, templates)
    except UserError as error:
        refusal = str(error)
    runs = state.schedules.runs_of(schedule)
    to_replace = []
    if schedule.rules.overlap is Overlap.REPLACE:
        # A token and an OS user can have the same name, and neither may cancel the other's jobs.
        earlier = chain.from_iterable(runs.values())
        to_replace = [job_id for job_id in earlier if state.live[job_id].job.os_user == schedule.os_user]
    return Observed(templates, runs, to_replace, state.last_job_id + 1, refusal, state.schedules.firing_since or now)


def _check_accepted(state: State, templates: Templates) -> None:
    check_for_pipeline(state, templates.services, [job.spec.policy for job in templates.jobs])
    footprints = [service.footprint for service in templates.services]
    for ahead, job in enumerate(templates.jobs):
        submit.check(state, job, state.live_job, ahead, footprints)


def _catch_up(schedule: Schedule, due: Sequence[int], missed: int, observed: Observed) -> Action:
    """Moves past the missed fires that get no job, and records them. The first `missed` of those due were missed."""
    catch_up = schedule.rules.catch_up
    dropped = {
        CatchUp.NONE: missed,
        CatchUp.LAST: min(missed, len(due) - 1),
        CatchUp.ALL: max(len(due) - limits.RUNS_PER_SCHEDULE, 0),
    }[catch_up]
    schedule = replace(schedule, caught_up_to=due[-1])
    if not dropped:
        return Update(schedule)

    first, last = schedule.next_time or 0, due[dropped - 1]
    count = dropped if due[0] == first else None  # `due` holds only the latest, if there were very many.
    cause = "the server was not running"
    if first >= observed.firing_since:
        cause = "the server was suspended or too busy, or its clock jumped"
    rule = f"stops at {limits.RUNS_PER_SCHEDULE:,} fires" if catch_up is CatchUp.ALL else f"is {catch_up}"
    schedule = replace(schedule, next_time=schedule.rules.timing.next_after(last), fired_to=last)
    return RecordFire(schedule, Fire(FireOutcome.MISSED, first, last, count, f"{cause}, and catch-up {rule}"))


def _fire(schedule: Schedule, fire: Fire, overlap: Overlap, observed: Observed) -> list[Action]:
    """Submits the schedule's jobs, or records why it does not."""
    if reason := _reason_to_skip(observed.runs, overlap):
        return [RecordFire(schedule, replace(fire, outcome=FireOutcome.SKIPPED, reason=reason))]
    if observed.refusal:
        return _refused(schedule, fire, observed.refusal, observed)

    jobs = [_for_fire(template, schedule, fire.time, overlap) for template in observed.templates.jobs]
    actions: list[Action] = []
    if overlap is Overlap.REPLACE:
        actions += [Cancel(job_id) for job_id in observed.to_replace]
    if jobs[0].spec.policy.membership:
        actions.append(SubmitPipeline(jobs, observed.templates.services))
    else:
        actions += [Submit(job) for job in jobs]
    actions.append(RecordFire(schedule, replace(fire, first_job_id=observed.next_job_id, job_count=len(jobs))))
    return actions


def _reason_to_skip(runs: Runs, overlap: Overlap) -> str:
    if runs and overlap is Overlap.SKIP:
        oldest = next(iter(runs.values()))
        return f"job {oldest[0]} had not ended, and overlap is skip"
    if len(runs) >= limits.RUNS_PER_SCHEDULE and overlap is not Overlap.REPLACE:
        return f"the jobs of {len(runs):,} earlier fires had not ended, which is the limit"
    return ""


def _refused(schedule: Schedule, fire: Fire, reason: str, observed: Observed) -> list[Action]:
    """Records a fire whose jobs were refused, and alerts the notifiers unless the fire before it was refused too."""
    record = RecordFire(schedule, replace(fire, outcome=FireOutcome.REFUSED, reason=reason))
    if schedule.last_fire and schedule.last_fire.outcome is FireOutcome.REFUSED:
        return [record]
    notify = tuple({name for job in observed.templates.jobs for name in job.spec.policy.notify})
    message = f"its job was refused: {reason}"
    alert = Alert("schedule", schedule.name, schedule.user, notify, message, os_user=schedule.os_user)
    return [Update(schedule, alerts=[alert]), record]


def _paused(schedule: Schedule, time: int, reason: str, observed: Observed) -> list[Action]:
    """Pauses the schedule, and records the reason as a refused fire."""
    paused = replace(schedule, is_paused=True, next_time=None)
    return _refused(paused, Fire(FireOutcome.REFUSED, time, time), reason, observed)


def _for_fire(template: Submission, schedule: Schedule, time: int, overlap: Overlap) -> Submission:
    spec = template.spec
    policy = replace(spec.policy, schedule=schedule.name, takes_turns=overlap is not Overlap.ALLOW)
    env = {**spec.env, SCHEDULED_TIME_VARIABLE: cron.rfc3339(time)}
    spec = replace(spec, name=spec.name or schedule.name, env=env, policy=policy)
    return replace(template, spec=spec, request_id=None, os_user=schedule.os_user)


# What users do


def template_of(spec: JobSpec) -> JobSpec:
    """The spec to store for a schedule. Raises Invalid for what can apply to one submission only."""
    policy = spec.policy
    for field, is_set, remedy in (
        ("after", policy.after, "A pipeline can order jobs within one fire."),
        ("start_after", policy.start_after, "The schedule says when its jobs start."),
        ("after_same_name", policy.after_same_name, "Its overlap says whether its jobs wait for each other."),
        ("unless_running", spec.unless_running, "The overlap `skip` does that."),
        ("tty" if spec.tty else "stdin", policy.is_interactive, "Nobody would attach to its jobs."),
    ):
        if is_set:
            raise Invalid(field, f"means nothing in a schedule. Leave it out. {remedy}")
    return replace(spec, expand_at_start=spec.is_listed_at_start)


def on_create(state: State, rules: ScheduleRules, templates: Templates, now: float) -> None:
    if rules.name in state.schedules.by_name:
        problem = f"there is a schedule {rules.name} already. Update or remove it, or choose another name."
        raise AlreadyExists(problem, field="name")
    if len(state.schedules.by_name) >= limits.SCHEDULES:
        problem = f"there are {limits.SCHEDULES:,} schedules, which is the limit."
        raise Exhausted(f"{problem} Remove some with `batchctl schedule rm`.")
    ids = _store_templates(state, rules.name, templates, now)
    schedule = Schedule(
        id=ids[0],
        rules=_starting(rules, now),
        user=templates.jobs[0].user,
        os_user=templates.jobs[0].os_user,
        created_at=now,
        template_ids=ids,
        summary=_summary_of(templates),
        services=templates.service_rules,
    )
    state.put_declared(_with_next_time(schedule, now))


def on_update(state: State, rules: ScheduleRules, templates: Templates | None, by: Principal, now: float) -> None:
    """Changes the rules, and the templates if any are given. The jobs of earlier fires stay as they are."""
    schedule = _to_change(state, rules.name, by)
    if templates:
        ids = _store_templates(state, rules.name, templates, now)
        state.decision.deleted.update(schedule.template_ids)
        schedule = replace(schedule, template_ids=ids, services=templates.service_rules, summary=_summary_of(templates))
    if rules.timing == schedule.rules.timing:
        state.put_declared(replace(schedule, rules=rules))
    else:
        state.put_declared(_with_next_time(replace(schedule, rules=_starting(rules, now)), now))


def on_set_paused(state: State, name: str, is_paused: bool, by: Principal, now: float) -> None:
    """Pauses or resumes the schedule. The times that pass during a pause do not count as missed fires."""
    schedule = _to_change(state, name, by)
    if schedule.is_paused != is_paused:
        state.put_declared(_with_next_time(replace(schedule, is_paused=is_paused), now))


def on_token_revoked(state: State, owner: Owner, now: float) -> None:
    """Pauses the schedules that were created with the token."""
    reason = f"the token {owner.user} was revoked, which paused the schedule"
    for schedule in list(state.schedules.by_name.values()):
        if Owner(schedule.user, schedule.os_user) == owner and not schedule.is_paused:
            for action in _paused(schedule, int(now), reason, _observed(state, schedule, now)):
                action.apply(state, now)


def on_trigger(
    state: State, name: str, request_id: str | None, by: Principal, now: float, trace: dict[str, str] | None = None
) -> Fire:
    """Fires now, even if the schedule is paused, and leaves its next time as it is. The jobs get `trace`."""
    schedule = _to_change(state, name, by)
    if request_id and schedule.last_trigger and schedule.last_trigger[0] == request_id:
        return schedule.last_trigger[1]
    fire = Fire(FireOutcome.SUBMITTED, int(now), int(now), is_triggered=True)
    observed = _observed(state, schedule, now)
    if trace:
        traced = [replace(job, spec=replace(job.spec, trace=trace)) for job in observed.templates.jobs]
        observed = replace(observed, templates=replace(observed.templates, jobs=traced))
    for action in _fire(schedule, fire, schedule.rules.overlap, observed):
        action.apply(state, now)
    schedule = state.schedules.named(name)
    assert schedule.last_fire
    state.put_declared(replace(schedule, last_trigger=(request_id or "", schedule.last_fire)))
    return schedule.last_fire


def on_remove(state: State, name: str, by: Principal) -> None:
    """Removes the schedule. The jobs that it has made go on."""
    schedule = _to_change(state, name, by)
    state.remove_declared(schedule)
    state.decision.deleted.update(schedule.template_ids)


def _to_change(state: State, name: str, by: Principal) -> Schedule:
    schedule = state.schedules.named(name)
    by.check_may_change(schedule, schedule.title)
    return schedule


def _summary_of(templates: Templates) -> str:
    first = templates.jobs[0].spec
    if first.policy.membership:
        return f"a pipeline of {units.count(len(templates.jobs), 'job')}"
    return command_summary(first)


def _starting(rules: ScheduleRules, now: float) -> ScheduleRules:
    """Makes an `every` schedule count its intervals from now."""
    return replace(rules, timing=replace(rules.timing, origin=int(now))) if rules.timing.every else rules


def _with_next_time(schedule: Schedule, now: float) -> Schedule:
    after = max(now, schedule.fired_to)  # The clock may have been set back.
    next_time = None if schedule.is_paused else schedule.rules.timing.next_after(after)
    return replace(schedule, next_time=next_time, caught_up_to=0)


def _store_templates(state: State, name: str, templates: Templates, now: float) -> tuple[int, ...]:
    """Checks the templates, stores each as an internal job that is never live, and returns their ids."""
    _check_accepted(state, templates)
    ids = tuple(state.new_job_id(JobKind.SCHEDULE) for _ in templates.submissions)
    for job_id, template in zip(ids, templates.submissions, strict=True):
        spec = template.spec
        if place := spec.policy.membership:
            spec = replace(spec, policy=replace(spec.policy, membership=replace(place, pipeline_id=ids[0])))
        job = Job(job_id, template.user, JobState.CREATED, Policy(), now, total=0, next_task=0)
        state.decision.jobs[job_id] = replace(job, os_user=template.os_user, kind=JobKind.SCHEDULE, owner=name)
        state.decision.submissions[job_id] = replace(template, spec=spec)
    return ids
