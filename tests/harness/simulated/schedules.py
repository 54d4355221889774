"""The simulation with schedules, follow-up jobs and inputs that are listed at the start."""

from collections import Counter, defaultdict
from itertools import pairwise

from msgspec.structs import replace

from batchctl import cron
from batchctl.core.controllers import schedules
from batchctl.core.controllers.schedules import Templates
from batchctl.core.inputs import submit
from batchctl.core.model.decision import Lookups
from batchctl.core.model.declared import FireOutcome, Schedule
from batchctl.core.model.records import JobKind
from batchctl.core.model.transitions import JobState
from batchctl.spec.schedules import CatchUp, Overlap, ScheduleRules, Timing
from batchctl.spec.spec import ENDED_JOB_VARIABLE, SCHEDULED_TIME_VARIABLE, JobSpec, Policy, Submission
from harness.simulated.cluster import ADMIN
from harness.simulated.jobs import Simulation
from harness.simulated.store import Store

NAMES = ("x", "y")


class ScheduleStore(Store):
    def __init__(self):
        super().__init__()
        self.templates = {}
        self.fires = defaultdict(dict)  # by schedule and number

    @property
    def schedules(self):
        return self.all_of(Schedule)

    def commit(self, decision):
        for job in [job for job in decision.jobs.values() if job.kind is JobKind.SCHEDULE]:
            del decision.jobs[job.id]
            self.templates[job.id] = decision.submissions.pop(job.id)
        super().commit(decision)
        self.submissions |= {n: replace(self.submissions[n], spec=spec) for n, spec in decision.specs.items()}
        for schedule_id, fire in decision.fires:
            self.fires[schedule_id][fire.number] = fire
        made = [n for n, one in decision.submissions.items() if one.spec.policy.schedule]
        assert made == [n for _, fire in decision.fires for n in fire.job_ids], "a fire is not in its job's commit"

    def live_records(self):
        return replace(super().live_records(), last_internal_id=min([0, *self.templates]))

    def submission(self, job_id):
        return self.templates.get(job_id) or self.submissions[job_id]


class ScheduleSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.store = ScheduleStore()
        self.state.lookups = Lookups(self.store.submission)
        self.ever_paused = set()

    def moves(self):
        own = {self.create: 1, self.change: 1, self.list_inputs: 4, self.submit_with_extras: 1, self.tick: 3}
        return super().moves() | {self.submit: 0.5, self.outlast_fires: 0.3} | own

    def any_submission(self):
        pick = self.random.choice
        policy = Policy(
            task_count=pick([1, 3]), awaits_inputs=pick([False, False, True]), has_follow_up=pick([False, True])
        )
        line = "true" if policy.has_follow_up else ""
        policy = replace(policy, task_count=1) if policy.awaits_inputs else policy
        return Submission(JobSpec(policy=policy, on_failure=line, on_success=line, grace=0), "a")

    def submit_with_extras(self):
        submit.on_submit(self.state, self.any_submission(), self.find, self.now)

    def create(self):
        pick = self.random.choice
        timing = pick([Timing(every=2), Timing(every=30), Timing(cron="* * * * *")])
        rules = ScheduleRules(pick(NAMES), timing, pick(list(Overlap)), pick(list(CatchUp)))
        schedules.on_create(self.state, rules, Templates([self.any_submission()]), self.now)

    def change(self):
        state, now, pick = self.state, self.now, self.random.choice
        schedule = state.schedules.named(name := pick(NAMES))
        rules = replace(schedule.rules, overlap=pick(list(Overlap)))
        match pick(["pause", "resume", "resume", "trigger", "update", "remove"]):
            case "pause" | "resume" as verb:
                self.ever_paused |= {schedule.id} if verb == "pause" else set()
                schedules.on_set_paused(state, name, verb == "pause", ADMIN, now)
            case "trigger":
                schedules.on_trigger(state, name, None, ADMIN, now)
            case "update":
                schedules.on_update(state, rules, Templates([self.any_submission()]), ADMIN, now)
            case "remove":
                schedules.on_remove(state, name, ADMIN)

    def tick(self):
        self.now += 1

    def outlast_fires(self):
        """No task ends for some seconds, so a schedule with `skip` finds its last job still there."""
        rules = ScheduleRules(self.random.choice(NAMES), Timing(every=2), Overlap.SKIP, CatchUp.NONE)
        if rules.name not in self.state.schedules.by_name:
            schedules.on_create(self.state, rules, Templates([self.any_submission()]), self.now)
        self.deliver_all()
        for _ in range(5):
            self.tick()
            self.commit()
        assert not self.state.schedules.postponed, "a schedule waits for an engine that has reported everything"

    def list_inputs(self):
        for job_id in list(self.state.index.expandable):
            spec, count = self.state.submission(job_id).spec, self.random.choice([None, 0, 1, 4])
            if count is None:
                submit.on_not_listed(self.state, job_id, "no file matches", self.now)
                continue
            listed = replace(spec, inputs="some", policy=replace(spec.policy, task_count=count, awaits_inputs=False))
            submit.on_listed(self.state, job_id, listed if count else spec, {}, "", self.now)

    def retry(self):
        """The plain one builds its own policy, which would lose what this simulation is about."""

    def crash(self):
        super().crash()
        self.state.lookups = Lookups(self.store.submission)

    def check_starts(self, decision):
        super().check_starts(decision)
        for job in map(self.store.jobs.get, decision.starts):
            assert not job.policy.awaits_inputs, "a job started before its inputs were listed"
            earlier = (one for one in self.store.jobs.values() if one.id < job.id and not one.state.is_final)
            is_beside = job.policy.takes_turns and any(one.policy.schedule == job.policy.schedule for one in earlier)
            assert not is_beside, "the jobs of two fires overlap"

    def finish(self):
        for name in list(self.state.schedules.by_name):
            schedules.on_remove(self.state, name, ADMIN)
        self.commit()
        self.work_while(self.has_work)
        self.check_fires()
        self.check_follow_ups()

    def has_work(self):
        while self.state.index.expandable:
            self.list_inputs()
            self.commit()
        return self.state.live

    def check_fires(self):
        for schedule_id, by_number in self.store.fires.items():
            self.seen.update(fire.outcome for fire in by_number.values())
            fires = [fire for fire in by_number.values() if not fire.is_triggered]
            for earlier, fire in pairwise(fires):
                assert earlier.last_time < fire.time, "a time fired twice"
            if fires and schedule_id not in self.ever_paused and (count := sum(fire.count for fire in fires)) > 1:
                assert (fires[-1].last_time - fires[0].time) / (count - 1) in (2, 30, 60), "a fire has no record"
            for fire in (fire for fire in fires if fire.outcome is FireOutcome.SUBMITTED):
                [job_id] = fire.job_ids
                assert self.store.submissions[job_id].spec.env[SCHEDULED_TIME_VARIABLE] == cron.rfc3339(fire.time)

    def check_follow_ups(self):
        made = Counter(one.spec.env.get(ENDED_JOB_VARIABLE) for one in self.store.submissions.values())
        for job in self.store.jobs.values():
            expected = job.policy.has_follow_up and job.state is not JobState.CANCELLED
            assert made[str(job.id)] == expected, "a job has the wrong number of follow-ups"
            self.seen["followed up"] += expected
