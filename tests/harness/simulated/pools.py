"""The simulation with pools beside its jobs."""

from collections import Counter

from msgspec.structs import replace

from batchctl.core.controllers import pools
from batchctl.core.model.events import PoolEvent
from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Ended, SetUp
from batchctl.spec.spec import JobSpec, Policy, PoolRules, Shape, Submission
from harness.simulated.cluster import ADMIN
from harness.simulated.jobs import Simulation

NAMES = ("x", "y")
CRASH = Failure(FailureKind.EXIT_CODE, "crashed")


def pool_submission(rules, size, shape=Shape(), user="a"):  # noqa: B008
    return Submission(pools.spec_of_workers(JobSpec(policy=Policy(shape)), size), user, pool=rules)


class PoolSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.answered = Counter()  # by worker

    def moves(self):
        own = {self.create: 1, self.resize: 0.5, self.remove: 0.2, self.kill_worker: 0.5, self.submit_to_pool: 2}
        return super().moves() | {self.submit: 1} | own

    def create(self):
        pick = self.random.choice
        model = pick(["sound"] * 4 + ["broken"])
        rules = PoolRules(pick(NAMES), idle_timeout=pick([None, 2]), recycle_after=pick([0, 0, 5]), model_id=model)
        shape = Shape(pick([250, 1000]), gpu_milli=pick([0, 0, 300]), named=pick([(), (), (("licence", 1),)]))
        pools.on_create(self.state, pool_submission(rules, pick([1, 2, 3]), shape, pick("abc")), self.now)

    def resize(self):
        pools.on_resize(self.state, self.random.choice(NAMES), self.random.randint(1, 3), ADMIN, self.now)

    def remove(self):
        pools.on_remove(self.state, self.random.choice(NAMES), ADMIN, self.now)
        if self.random.random() < 0.5:
            self.create()

    def submit_to_pool(self):
        for_nodes = {"shape": Shape(), "is_gang": False, "placement": None, "max_per_node": None, "has_setup": False}
        self.submit(replace(self.any_policy(), pool=self.random.choice(NAMES), **for_nodes))

    def kill_worker(self):
        if workers := [n for n in self.engine.attempt_ids() if self.is_worker(n) and n in self.engine.begun]:
            self.end_worker(self.random.choice(workers), CRASH)

    def work_in(self, slot, waiting):
        if slot.worker:
            self.work_on_task(AttemptId.parse(slot.worker), waiting[0])
        elif self.is_worker(waiting[0]):
            self.work_as_worker(waiting[0])
        else:
            super().work_in(slot, waiting)

    def work_as_worker(self, worker):
        engine = self.engine
        if worker not in engine.begun:
            self.begin(worker)
        elif worker in engine.stopping:
            self.end_worker(worker, None)
        elif self.store.submissions[worker.job_id].pool.model_id == "broken":
            self.end_worker(worker, CRASH)
        elif worker not in engine.ready:
            engine.ready.add(worker)
            engine.report(SetUp(worker, self.now))

    def work_on_task(self, worker, task):
        engine, chance = self.engine, self.random.random()
        rules = self.store.submissions[worker.job_id].pool
        assert worker in engine.ready, "a worker gets a task before it is ready"
        assert rules.name == self.store.jobs[task.job_id].policy.pool, "a task is in another pool"
        if task not in engine.begun:
            self.begin(task)
        elif task in engine.stopping and chance < 0.5:
            self.end_worker(worker, None)
        elif chance > 0.97:
            self.end_worker(worker, CRASH)
        else:
            is_stopped = task in engine.stopping
            failure = Failure(FailureKind.WORKER_REPORTED, "failed") if chance < 0.1 and not is_stopped else None
            engine.remove(task)
            engine.report(Ended(task, self.now, int(bool(failure)), None, failure, is_stopped))
            self.answered[worker] += 1
            if self.answered[worker] == rules.recycle_after:
                self.seen["recycled"] += 1
                self.end_worker(worker, None)

    def end_worker(self, worker, failure):
        """Without a failure, it was stopped. On a cluster, its end and its task's come in either order."""
        engine = self.engine
        tasks = [n for (_, slot), waiting in engine.slots.items() if slot.worker == str(worker) for n in waiting]
        for attempt_id in self.random.sample([*tasks, worker], len(tasks) + 1):
            if attempt_id in engine.begun:
                engine.remove(attempt_id)
                engine.report(Ended(attempt_id, self.now, failure=failure, stopped=failure is None))
            else:
                engine.give_back(attempt_id)

    def check_starts(self, decision):
        super().check_starts(decision)
        self.seen.update(event.message.split()[0] for event in decision.events if isinstance(event, PoolEvent))

    def check_capacity(self):
        super().check_capacity()
        busy = Counter(slot.worker for _, slot in self.engine.slots if slot.worker)
        assert max(busy.values(), default=1) == 1, "a worker has two tasks at once"

    def finish(self):
        """Workers keep their capacity, so when all is quiet, one pool goes. No job of it may be ready to run."""
        while self.state.pools:
            self.work_while(lambda: not self.is_quiet())
            for live in self.jobs_left():
                pool = self.state.pools.get(live.job.policy.pool)
                if pool and live.wants_a_slot:
                    assert pool.is_up, "a task waits though its pool has no work"
                    assert not self.state.live[pool.job_id].on_nodes
            pools.on_remove(self.state, next(iter(self.state.pools)), ADMIN, self.now)
            self.commit()
        super().finish()
        assert not self.state.slots.by_worker

    def is_quiet(self):
        return (
            self.engine.is_idle()
            and self.state.index.timers.first() is None
            and not any(pool.backoff_until for pool in self.state.pools.values())
        )
