"""The simulation with requeues, indexes that have gaps, and every kind of dependency."""

from msgspec.structs import replace

from batchctl.core.inputs import jobs, submit
from batchctl.core.model.decision import Lookups
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Condition, Dependency, JobSpec, Policy, Submission
from harness.simulated import promises
from harness.simulated.cluster import ADMIN
from harness.simulated.jobs import Simulation

OUTCOMES = {
    Condition.SUCCEEDED: {"succeeded"},
    Condition.FAILED: {"failed"},
    Condition.UNSUCCESSFUL: {"failed", "cancelled"},
    Condition.FINISHED: {"succeeded", "failed", "cancelled"},
    Condition.STARTED: {"succeeded", "failed", "cancelled"},
}


class DependencySimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.state = self.new_state()

    def moves(self):
        return super().moves() | {self.submit: 0.5, self.retry: 0, self.submit_dependent: 4, self.requeue: 1.5}

    def new_state(self):
        state = super().new_state()
        state.lookups = Lookups(self.store.submissions.__getitem__, self.attempts_of)
        return state

    def attempts_of(self, job_id, only):
        return [one for (job, index, _), one in self.store.attempts.items() if job == job_id and only in (None, index)]

    def submit_dependent(self):
        pick = self.random.choice
        indexes = IndexSet.parse(pick(["0", "0-4", "0-8:2", "1,3-4"]))
        after = tuple({self.any_dependency(job): None for _ in range(pick([0, 1, 1, 2])) if (job := self.any_job())})
        is_by_index = any(one.condition is Condition.SAME_INDEX for one in after)
        policy = Policy(first_index=indexes.start, task_count=len(indexes), task_indexes=str(indexes), after=after)
        policy = replace(policy, after_any=not is_by_index and pick([False, True]))
        if self.random.random() < 0.2:
            policy = replace(policy, after_same_name=True, singleton_name="n")
        submit.on_submit(self.state, Submission(JobSpec(policy=policy, grace=0), "a"), self.find, self.now)

    def any_dependency(self, job):
        condition = self.random.choice([*Condition, Condition.SAME_INDEX, Condition.SAME_INDEX, Condition.STARTED])
        if condition is Condition.SAME_INDEX or job.state is JobState.CREATED:
            return Dependency(job.id, condition)
        index = self.random.choice([None, self.random.choice(list(job.policy.indexes.all_from(0)))])
        return Dependency(job.id, condition, index, self.random.choice([0, 0, 2]))

    def requeue(self):
        if job := self.any_job():
            jobs.on_requeue(self.state, job, self.random.choice([None, job.policy.first_index]), ADMIN)

    def check_starts(self, decision):
        promises.check_starts(self.store, self.engine, decision, checks_dependencies=False)
        for job_id, attempts in decision.starts.items():
            policy = self.store.jobs[job_id].policy
            for attempt in attempts if policy.after else ():
                met = [self.is_met(one, attempt.id.task_index) for one in policy.after]
                assert (any if policy.after_any else all)(met), "a dependency broke"
                self.seen.update(f"after {one.condition}" for one in policy.after)
            earlier = (job for job in self.store.jobs.values() if job.policy.singleton_name and job.id < job_id)
            assert not policy.after_same_name or all(job.state.is_final for job in earlier), "two of one name run"

    def is_met(self, dependency, own_index):
        other, condition, index = self.store.jobs[dependency.job_id], dependency.condition, dependency.task_index
        states = self.store.task_states[other.id]
        if condition is Condition.SAME_INDEX:
            return own_index not in other.policy.indexes or states.get(own_index) is TaskState.SUCCEEDED
        if index is None:
            return other.state in OUTCOMES[condition] or (condition is Condition.STARTED and other.started_at)
        attempts = self.attempts_of(other.id, index)
        if condition is Condition.STARTED and any(one.started_at or one.ended_at for one in attempts):
            return True
        return states.get(index, "cancelled" if other.is_stopping else "pending") in OUTCOMES[condition]
