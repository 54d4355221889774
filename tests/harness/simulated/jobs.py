"""Drives `core` through random submissions, results, cancels, clock jumps and restarts, and checks its promises.

It stands in for the store and for an engine. Both keep their own books, so the checks trust nothing in `State`.
"""

import random
from collections import Counter
from contextlib import suppress

from batchctl.core import cycle
from batchctl.core.inputs import jobs, limits, nodes, submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.records import Failure, FailureKind
from batchctl.core.model.reports import AtBarrier, Ended, SetUp, Started
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler import job_prefetch
from batchctl.core.state.state import State
from batchctl.errors import UserError
from batchctl.spec.spec import JobSpec, Policy, Retries, Shape, Submission
from harness.simulated import promises
from harness.simulated.cluster import ADMIN, CLUSTER, NODES, any_policy
from harness.simulated.engine import Engine
from harness.simulated.store import LICENCES, Store

RESERVATION_TIMEOUT, HALF_LIFE = 2, 30


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 1000.0
        self.store, self.engine = Store(), Engine()
        self.state = State(CLUSTER, self.store.live_records(), RESERVATION_TIMEOUT, HALF_LIFE)
        self.seen = Counter()  # what has happened, so that a test can tell that the run was not trivial

    def moves(self):
        return {
            self.submit: 4,
            self.submit_short_jobs: 0.15,
            self.add: 0.5,
            self.retry: 0.5,
            self.control: 4,
            self.set_total: 0.3,
            self.drain_node: 2,
            self.work: 40,
            self.deliver: 25,
            self.commit: 20,
            self.jump: 1,
            self.stall: 0.2,
            self.crash: 1,
            self.lose_node: 0.3,
        }

    def run(self, steps):
        moves = self.moves()
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            with suppress(UserError):
                move()
        self.let_all_end()
        promises.check_history(self.store, self.engine, self.seen)

    def submit(self, policy=None):
        spec = JobSpec(policy=policy or self.any_policy(), timeout=self.random.choice([None, None, 1, 30]), grace=0)
        submission = Submission(spec, self.random.choice("abc"))
        submit.on_submit(self.state, submission, self.find, self.now)

    def submit_short_jobs(self):
        """One user's, whose last jobs were short too."""
        pick = self.random.choice
        shape = Shape(pick([1000, 1500]), gpu_milli=pick([0, 0, 1000]))
        policy = Policy(shape, priority=pick([50, 60, 61]), retries=Retries(pick([0, 1]), delay=0))
        same_choices = self.random.getstate()
        for _ in range(12):
            self.random.setstate(same_choices)
            self.submit(policy)
            job_prefetch.note_duration(self.state, self.state.live[self.state.last_job_id].job, 0.001, self.now)

    def add(self):
        job_id = submit.on_add(self.state, Submission(JobSpec(), "a"), 5, self.now)
        self.commit()
        if self.random.random() < 0.7:
            submit.on_queue(self.state, job_id, JobSpec(policy=self.any_policy()), self.find, self.now)

    def retry(self):
        job = self.any_job()
        if (
            job
            and not job.policy.is_gang
            and job.id not in self.state.live
            and self.store.jobs[job.id] == job
            and job.succeeded < job.total
        ):
            old = self.store.submissions[job.id].subset or job.policy.indexes
            done = sorted(i for i, state in self.store.task_states[job.id].items() if state is TaskState.SUCCEEDED)
            policy = Policy(job.policy.shape, first_index=job.policy.first_index, task_count=job.policy.task_count)
            submission = Submission(JobSpec(policy=policy), job.user, retry_of=job.id, subset=old.without(done))
            submit.on_submit(self.state, submission, self.find, self.now)

    def control(self):
        if job := self.any_job():
            state, now, pick = self.state, self.now, self.random.choice
            index = pick(list((self.store.submissions[job.id].subset or job.policy.indexes).all_from(0)))
            pick(
                [
                    lambda: jobs.on_cancel(state, [job.id], ADMIN, now),
                    lambda: jobs.on_cancel_task(state, job, index, ADMIN, now),
                    lambda: jobs.on_cancel_task(state, job, index, ADMIN, now),
                    lambda: jobs.on_hold(state, job, ADMIN, now),
                    lambda: jobs.on_release(state, job, ADMIN, now),
                    lambda: jobs.on_release(state, job, ADMIN, now),
                    lambda: jobs.on_update(state, job, pick([None, 49, 51, 62]), pick([None, 0, 1]), ADMIN, now),
                    lambda: jobs.on_delete(state, job, ADMIN, now),
                ]
            )()

    def set_total(self):
        limits.on_set_total(self.state, "licence", self.random.randint(0, LICENCES))

    def drain_node(self):
        node = self.random.choice(list(NODES))
        if self.random.random() < 0.75:
            nodes.on_undrain(self.state, node)
        else:
            nodes.on_drain(self.state, node, self.random.choice([None, self.now, self.now + 1]))

    def work(self):
        if not self.engine.slots:
            return
        (_, slot), waiting = self.random.choice(list(self.engine.slots.items()))
        self.now += 0.0002
        self.work_in(slot, waiting)

    def work_in(self, slot, waiting):
        engine, attempt_id = self.engine, waiting[0]
        if attempt_id not in engine.begun:
            self.begin(attempt_id)
        elif self.store.jobs[attempt_id.job_id].policy.is_gang and self.waits_at_barrier(attempt_id):
            return
        elif len(waiting) > 1 and self.random.random() < 0.02:
            for prefetched in waiting[1:]:
                engine.give_back(prefetched)
        else:
            is_gang = self.store.jobs[attempt_id.job_id].policy.is_gang
            code = self.random.choices([0, 1, 2], [4 if is_gang else 20, 2, 1])[0]
            failure = Failure(FailureKind.EXIT_CODE, "failed") if code else None
            is_waiting = attempt_id in engine.arrived and attempt_id not in engine.passed
            is_stopped = attempt_id in engine.stopping and (is_waiting or self.random.random() < 0.8)
            engine.remove(attempt_id)
            engine.report(Ended(attempt_id, self.now, code, None, None if is_stopped else failure, is_stopped))

    def waits_at_barrier(self, attempt_id):
        engine, count = self.engine, self.store.jobs[attempt_id.job_id].total
        if attempt_id in engine.passed:
            assert engine.arrived >= {attempt_id._replace(task_index=n) for n in range(count)}, "a barrier was no bar"
        elif attempt_id not in engine.arrived:
            engine.arrived.add(attempt_id)
            engine.report(AtBarrier(attempt_id, 0))
        return attempt_id not in engine.passed | engine.stopping

    def begin(self, attempt_id):
        running = {other[:2] for other in self.engine.attempt_ids() if other in self.engine.begun}
        assert attempt_id[:2] not in running, "a task runs twice at once"
        self.engine.begun.add(attempt_id)
        self.engine.report(Started(attempt_id, self.now, pid=1))
        if not self.is_worker(attempt_id) and self.store.jobs[attempt_id.job_id].policy.has_setup:
            self.engine.report(SetUp(attempt_id, self.now))

    def is_worker(self, attempt_id):
        return self.store.jobs[attempt_id.job_id].is_internal

    def lose_node(self):
        node = self.random.choice(list(NODES))
        for attempt_id in [n for (_, slot), waiting in self.engine.slots.items() if slot.node == node for n in waiting]:
            if attempt_id in self.engine.begun:
                self.engine.remove(attempt_id)
                self.engine.report(Ended(attempt_id, self.now, failure=Failure(FailureKind.LOST, "lost")))
            else:
                self.engine.give_back(attempt_id)

    def deliver(self):
        for _ in range(min(len(self.engine.outbox), self.random.randint(1, 8))):
            on_report(self.state, self.engine.outbox.popleft(), self.now)

    def deliver_all(self):
        while True:
            while self.engine.outbox:
                on_report(self.state, self.engine.outbox.popleft(), self.now)
            self.commit()
            if not self.engine.outbox:
                return

    def commit(self, then_act=True):
        decision = cycle.decide(self.state, self.now)
        self.store.commit(decision)
        if then_act:
            self.check_starts(decision)
            self.engine.execute(decision)
            self.check_capacity()
            promises.check_waiting(self.store, self.state, self.now, self.seen)
            promises.check_prefetched_jobs(self.store, self.engine, self.state, self.now, self.seen)
            self.seen.update(type(order).__name__ for order in decision.orders)
            self.seen["prefetched"] += any(len(waiting) > 1 for waiting in self.engine.slots.values())

    def jump(self):
        self.now += self.random.choice([-20, 0.5, 3, 60])

    def stall(self):
        """No task ends for a long time. Then no capacity may be left idle that a waiting job could use."""
        self.now += 0.2
        prefetched = set(self.store.prefetched_jobs) - self.state.decision.prefetched_jobs.keys()
        self.commit()
        behind = {attempt_id.job_id for waiting in self.engine.slots.values() for attempt_id in waiting[1:]}
        assert not behind & prefetched, "a job is stuck behind a long one"
        for _ in range(200):
            if (timeout := self.state.reservations.next_timeout) is None:
                break
            self.now = timeout
            self.seen["timed out"] += 1
            self.commit()
        assert not promises.jobs_that_fit(self.store, self.state), "capacity stays idle behind tasks that never end"

    def crash(self):
        """Before a commit, or between one and its effects."""
        if self.random.random() < 0.5:
            self.commit(then_act=False)
        self.state = self.new_state()
        self.engine.reconcile(self.state.attempts_on_nodes())

    def new_state(self):
        return State(CLUSTER, self.store.live_records(), RESERVATION_TIMEOUT, HALF_LIFE)

    def let_all_end(self):
        """With nobody holding anything back, every job ends."""
        limits.on_set_total(self.state, "licence", LICENCES)
        for node in NODES:
            nodes.on_undrain(self.state, node)
        for live in self.jobs_left():
            with suppress(UserError):
                jobs.on_release(self.state, live.job, ADMIN, self.now)
        self.commit()
        self.finish()

    def finish(self):
        self.work_while(lambda: self.state.live)

    def jobs_left(self):
        return [live for live in self.state.live.values() if not live.job.is_internal]

    def work_while(self, condition):
        while condition():
            if self.engine.is_idle():
                deadline = cycle.next_deadline(self.state, self.now)
                assert deadline is not None, "a job never ends"
                self.now = max(self.now, deadline)
            for _ in range(self.random.choice([1, 1, 2, 16])):  # A commit and its checks cost far more than this.
                self.work()
                self.deliver()
            self.commit()

    def check_capacity(self):
        promises.check_capacity(self.store, self.engine)

    def check_starts(self, decision):
        promises.check_starts(self.store, self.engine, decision)

    def find(self, job_id):
        """As the commit loop does."""
        if job_id in self.store.deleted | self.state.decision.deleted:
            return None
        live = self.state.live.get(job_id)
        return live.job if live else self.state.decision.jobs.get(job_id) or self.store.jobs.get(job_id)

    def any_job(self):
        recent = [job_id for job_id, job in self.store.jobs.items() if not job.is_internal][-12:]
        return self.find(self.random.choice(recent)) if recent else None

    def any_policy(self):
        return any_policy(self.random, self.now, self.any_job)
