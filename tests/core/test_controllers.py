"""What the controllers of pools and pipelines ask for."""

from typing import NamedTuple

import pytest

from batchctl.core import cycle
from batchctl.core.controllers import dependencies, pools
from batchctl.core.controllers.controller import Scale, Update
from batchctl.core.inputs import submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.declared import Pool
from batchctl.core.model.records import Failure, FailureKind, Job, JobKind
from batchctl.core.model.reports import Ended
from batchctl.core.model.transitions import JobState
from batchctl.core.state.live import LiveJob
from batchctl.core.state.state import Changes, State
from batchctl.spec.spec import Dependency, JobSpec, Policy, PoolRules, Submission
from harness.simulated.cluster import CLUSTER
from harness.simulated.pools import CRASH, pool_submission


@pytest.mark.parametrize("failure", [CRASH, Failure(FailureKind.LOST, "its runner died")], ids=["crashed", "lost"])
def test_workers_that_never_get_ready_or_are_lost_are_replaced_ever_more_slowly(failure):
    state, now, pauses = State(CLUSTER, LiveRecords()), 1000.0, []
    pools.on_create(state, pool_submission(PoolRules("p"), size=1), now)
    for _ in range(4):
        [[worker]] = cycle.decide(state, now).starts.values()
        on_report(state, Ended(worker.id, now, failure=failure), now)
        assert not cycle.decide(state, now).starts
        deadline = cycle.next_deadline(state, now)
        pauses.append(deadline - now)
        now = deadline
    assert pauses == pytest.approx([0.04, 0.08, 0.16, 0.32])


def test_a_sleeping_pool_is_woken_and_scaled_up_only_for_a_waiting_task():
    pool = Pool(PoolRules("p"), size=3, job_id=-1, is_asleep=True)
    job = Job(-1, "ann", JobState.QUEUED, Policy(), 0, 1, 0, kind=JobKind.POOL, owner="p", replicas=0)

    def actions(has_waiting_tasks):
        return pools.reconcile(pool, pools.Observed(job, [], Changes(), {}, (), (), has_waiting_tasks, True), now=5)

    assert actions(has_waiting_tasks=False) == []
    update, scale, _ = actions(has_waiting_tasks=True)
    assert isinstance(update, Update)
    assert (update.record.is_up, [event.type for event in update.events], scale) == (True, ["woken"], Scale(-1, 3))


def test_a_pool_leaves_no_gap_in_the_ids_of_jobs():
    state = State(CLUSTER, LiveRecords())
    first = submit.on_submit(state, Submission(JobSpec(), "ann"), lambda _: None, 0)
    pools.on_create(state, pool_submission(PoolRules("p"), size=1), 0)
    assert (first, submit.on_submit(state, Submission(JobSpec(), "ann"), lambda _: None, 0)) == (1, 2)


def test_a_new_kind_of_declared_object_is_stored_and_loaded_with_no_code_of_its_own():
    class Sensor(NamedTuple):
        name: str
        key: int

    state, sensor = State(CLUSTER, LiveRecords()), Sensor("inbox", 1)
    Update(sensor).apply(state, 0)
    decision = cycle.decide(state, 0)
    assert decision.has_writes
    state = State(CLUSTER, LiveRecords(declared=list(decision.declared.values())))
    assert state.declared(Sensor) == {"inbox": sensor}
    state.remove_declared(sensor)
    assert cycle.decide(state, 0).declared == {(Sensor, 1): None}


def test_a_job_after_an_unneeded_one_does_not_say_that_it_failed():
    unneeded = Job(9, "ann", JobState.FAILED, Policy(), 0, 1, 0, is_unneeded=True)
    waiting = LiveJob(Job(10, "ann", JobState.QUEUED, Policy(), 0, 1, 0), Policy().indexes)
    waiting.awaited[9] = [Dependency(9)]
    [fail] = dependencies.reconcile(waiting, dependencies.Observed(unneeded, None), now=0)
    assert (fail.is_unneeded, fail.failure.message) == (
        True,
        "its dependency, job 9, had to succeed, but was not needed",
    )
