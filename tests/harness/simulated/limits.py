"""The simulation with users' limits and preemptible jobs beside its jobs and pools."""

from collections import Counter

from msgspec.structs import replace

from batchctl.core.inputs import limits
from batchctl.core.model.declared import Limit
from batchctl.core.model.records import StopReason
from batchctl.core.model.reports import Ended
from batchctl.core.state.limits import DEFAULT
from harness.simulated import promises
from harness.simulated.pools import PoolSimulation


class LimitSimulation(PoolSimulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.preempted = set()
        self.preemptors = set()  # the titles of the jobs for which the latest commit evicted

    def moves(self):
        own = {self.set_limit: 0.6, self.remove_limit: 0.6, self.submit_urgent: 3}
        return super().moves() | {self.submit: 4, self.create: 0.2, self.submit_to_pool: 0.3} | own

    def any_policy(self):
        policy, pick = super().any_policy(), self.random.choice
        return replace(policy, priority=pick([40, 50, 50, 60]), preemptible=pick([False, True, True]))

    def submit(self, policy=None):
        super().submit(replace(policy, preemptible=False) if policy and policy.pool else policy)

    def set_limit(self):
        pick = self.random.choice
        limit = Limit(
            cpu_milli=pick([None, 1000, 2500, 4000]),
            gpu_milli=pick([None, None, 0, 1000]),
            memory=pick([None, None, 8]),
            queued=pick([None, None, None, 10]),
            priority=pick([None, None, None, 55]),
        )
        limits.on_set(self.state, pick([DEFAULT, *"abc"]), limit, self.now)

    def remove_limit(self):
        limits.on_remove(self.state, self.random.choice([DEFAULT, *"abc"]), self.now)

    def submit_urgent(self):
        """If tasks are evicted for it, and nothing happens but that they end, the job starts."""
        self.deliver_all()
        if self.stopping_tasks():
            return  # The end of those could release other jobs.
        self.submit(replace(self.any_policy(), priority=self.random.choice([51, 55, 70])))
        self.commit()
        waiting = [live for live in self.state.live.values() if live.job.title in self.preemptors]
        had = {slot for live in waiting for slot in live.slots}
        self.end_grace_periods()
        for live in waiting:
            self.seen["evicted for"] += 1
            assert live.slots.keys() - had, "tasks were evicted in vain"

    def stall(self):
        """Capacity is kept without a timeout while stopped tasks end, since their grace periods do."""
        self.deliver_all()
        for _ in range(200):
            if not self.stopping_tasks():
                if (timeout := self.state.reservations.next_timeout) is None:
                    break
                self.now = timeout
            self.end_grace_periods()
        super().stall()

    def stopping_tasks(self):
        return [attempt_id for attempt_id in self.engine.attempt_ids() if attempt_id in self.engine.stopping]

    def end_grace_periods(self):
        for attempt_id in self.stopping_tasks():
            if self.is_worker(attempt_id):
                self.end_worker(attempt_id, None)
            elif self.engine.remove(attempt_id):
                self.engine.report(Ended(attempt_id, self.now, stopped=True))
        self.deliver_all()

    def check_starts(self, decision):
        super().check_starts(decision)
        store, slots = self.store, promises.slots_in(self.store)
        for job in map(store.jobs.get, decision.starts):
            assert job.policy.pool or promises.is_within_limit(store, job, slots, more=0), "a user passes their limit"
        self.seen["over the limit"] += any(
            not promises.is_within_limit(store, live.job, slots, more=1) for live in self.jobs_left()
        )

    def commit(self, then_act=True):
        super().commit(then_act)
        store, evicted = self.store, Counter()
        by_title = {job.title: job for job in store.jobs.values() if not job.state.is_final}
        self.preemptors = set()
        for attempt in store.on_nodes.values():
            if attempt.stop_reason is StopReason.PREEMPTED and attempt.id not in self.preempted:
                self.preempted.add(attempt.id)
                self.preemptors.add(attempt.stopped_by)
                evicted[attempt.id.job_id] += 1
                policy = store.jobs[attempt.id.job_id].policy
                assert policy.preemptible, "a job that is not preemptible was evicted"
                assert policy.priority < by_title[attempt.stopped_by].policy.priority, "no higher priority evicts"
        for job_id, count in evicted.items():
            assert not store.jobs[job_id].policy.is_gang or count == store.jobs[job_id].total, "a gang goes in part"

    def let_all_end(self):
        for user in list(self.state.limits.declared):
            limits.on_remove(self.state, user, self.now)
        super().let_all_end()
