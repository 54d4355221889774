"""The simulation on a server that runs jobs as their submitters, and still has jobs and pools without an OS user."""

import pytest
from msgspec.structs import replace

from batchctl.core.controllers import pools
from batchctl.core.inputs import jobs, os_user_assignment, submit
from batchctl.core.model.principal import Account, Principal, Role
from batchctl.core.state.state import State
from batchctl.errors import Forbidden
from batchctl.spec.spec import JobSpec, PoolRules, Submission
from harness.simulated.cluster import CLUSTER
from harness.simulated.jobs import HALF_LIFE, RESERVATION_TIMEOUT
from harness.simulated.pools import NAMES, PoolSimulation, pool_submission

# A user's name and OS user. The third is a token that has the name of the first.
OWNERS = [("a", "ann"), ("b", "bob"), ("a", "bob"), ("a", None), ("c", None)]


class UserSimulation(PoolSimulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.state = self.new_state()

    def new_state(self):
        return State(CLUSTER, self.store.live_records(), RESERVATION_TIMEOUT, HALF_LIFE, needs_os_users=True)

    def moves(self):
        return super().moves() | {self.assign: 1, self.meddle: 4}

    def submit(self, policy=None):
        user, os_user = self.random.choice(OWNERS)
        spec = JobSpec(policy=policy or self.any_policy(), grace=0)
        submit.on_submit(self.state, Submission(spec, user, os_user=os_user), self.find, self.now)

    def create(self):
        user, os_user = self.random.choice(OWNERS)
        submission = pool_submission(PoolRules(self.random.choice(NAMES), model_id="sound"), 2, user=user)
        pools.on_create(self.state, replace(submission, os_user=os_user), self.now)

    def assign(self, user=None):
        done = os_user_assignment.on_assign(self.state, user or self.random.choice("abc"), "ann", self.now)
        self.seen["assigned"] += done.jobs

    def meddle(self):
        """Everything that a user could do to a job or a pool of somebody else's is refused."""
        user, os_user = self.random.choice(OWNERS[:3])
        by, state, now = Principal(user, Role.READ_WRITE, Account(os_user, "/"), os_user=os_user), self.state, self.now
        others = [live.job for live in state.live.values() if (live.job.user, live.job.os_user) != (user, os_user)]
        for job in self.random.sample(others, min(len(others), 1)):
            of_jobs = [
                lambda job: jobs.on_cancel(state, [job.id], by, now),
                lambda job: jobs.on_cancel_task(state, job, 0, by, now),
                lambda job: jobs.on_hold(state, job, by, now),
                lambda job: jobs.on_release(state, job, by, now),
                lambda job: jobs.on_update(state, job, 0, None, by, now),
                lambda job: jobs.on_signal(state, job, None, 9, by),
                lambda job: jobs.on_delete(state, job, by, now),
            ]
            of_pools = [
                lambda job: pools.on_resize(state, job.owner, 1, by, now),
                lambda job: pools.on_remove(state, job.owner, by, now),
            ]
            if not job.is_stopping:
                with pytest.raises(Forbidden):
                    self.random.choice(of_pools if job.is_internal else of_jobs)(job)
                self.seen["refused"] += 1

    def check_starts(self, decision):
        super().check_starts(decision)
        for job_id, attempts in decision.starts.items():
            os_user = self.store.jobs[job_id].os_user
            assert os_user, "a job without an OS user starts"
            for worker in {attempt.slot.worker for attempt in attempts} - {None}:
                assert self.store.jobs[int(worker.split(".")[0])].os_user == os_user, "a worker gets another's task"

    def let_all_end(self):
        for user in "abc":
            self.assign(user)
        super().let_all_end()
