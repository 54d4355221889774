"""Short jobs are prefetched into each other's slots, and their users cannot tell."""

import pytest

from batchctl.core import cycle
from batchctl.core.inputs.attempts import on_report
from batchctl.core.inputs.submit import on_add, on_queue, on_submit
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords, Recall
from batchctl.core.model.records import AttemptId, Slot
from batchctl.core.model.reports import Ended, Started
from batchctl.core.scheduler.wait_reasons import wait_reason
from batchctl.core.state.state import State
from batchctl.spec.spec import Dependency, JobSpec, Policy, Submission


def after_short_jobs(cpus=1, is_fixed=True):
    state = State(Cluster({"node": Node(Capacity(cpus * 1000))}, is_fixed), LiveRecords())
    for _ in range(20):
        job_id = submit(state)
        cycle.decide(state, 0)
        on_report(state, Started(AttemptId(job_id, 0, 0), 0, pid=1), 0)
        on_report(state, Ended(AttemptId(job_id, 0, 0), 0.001, 0), 0)
    return state


def submit(state, user="ann", **policy):
    return on_submit(state, Submission(JobSpec(policy=Policy(**policy)), user), state.live_job, 0)


def recalled(state, now=0):
    return [order.attempt_id.job_id for order in cycle.decide(state, now).orders if isinstance(order, Recall)]


def test_jobs_are_dealt_to_the_slots_in_order_and_still_wait():
    state = after_short_jobs(cpus=2)
    ids = [submit(state) for _ in range(6)]
    decision = cycle.decide(state, 0)

    assert [[one.job_id for one in slot.queue] for slot in state.slots] == [ids[::2], ids[1::2]]
    assert [one.job_id for one in decision.attempts if one.job_id in ids] == ids[:2]
    assert wait_reason(state, ids[5], 0).message == f"needs 1 CPU; 0 of 2 are free; job {ids[2]} is ahead"
    assert state.index.queued["ann"] == 4


@pytest.mark.parametrize(("is_fixed", "now"), [(False, 0), (True, 5)])
def test_no_job_is_prefetched_on_a_cluster_or_long_after_the_short_ones(is_fixed, now):
    state = after_short_jobs(is_fixed=is_fixed)
    first, _ = submit(state), submit(state)
    assert list(cycle.decide(state, now).starts) == [first]


def test_prefetch_stops_at_a_job_that_another_must_precede():
    state = after_short_jobs()
    first, second = submit(state), submit(state)
    submit(state, after=(Dependency(first),))
    submit(state)
    assert list(cycle.decide(state, 0).starts) == [first, second]


@pytest.mark.parametrize("age", [0, 5])
def test_a_job_that_is_queued_late_keeps_its_place(age):
    state = after_short_jobs()
    submit(state)
    added = on_add(state, Submission(JobSpec(), "ann"), 60, -age)
    younger = submit(state)
    assert (younger in cycle.decide(state, 0).starts) == bool(age)

    on_queue(state, added, JobSpec(), state.live_job, 0)
    if age:
        assert recalled(state) == [younger]
    else:
        assert list(cycle.decide(state, 0).starts) == [added, younger]


def test_after_a_restart_a_prefetched_job_counts_as_recent_use_only_from_its_start():
    before = after_short_jobs()
    job = before.live[submit(before)].job
    state = State(before.cluster, LiveRecords(jobs=[job], prefetched_jobs={job.id: Slot(0, "node")}), half_life=100)
    on_report(state, Started(AttemptId(job.id, 0, 0), 5000, pid=1), 5100)
    on_report(state, Ended(AttemptId(job.id, 0, 0), 5100, 0), 5100)
    assert state.fair_share.recent_use_of("ann", 5100) == pytest.approx(0.5)


def test_a_slot_gets_no_more_jobs_while_a_user_with_less_waits():
    state = after_short_jobs()
    submit(state)
    cycle.decide(state, 0)
    submit(state), submit(state, "bob")
    assert not cycle.decide(state, 0).starts


def test_jobs_are_recalled_for_a_higher_priority():
    state = after_short_jobs()
    _, second, third = (submit(state) for _ in range(3))
    assert not recalled(state)
    submit(state, "bob", priority=51)
    assert recalled(state) == [third, second]


def test_jobs_are_recalled_when_the_one_ahead_is_long():
    state = after_short_jobs()
    _, second = submit(state), submit(state)
    assert not recalled(state)
    assert recalled(state, cycle.next_deadline(state, 0)) == [second]
    assert cycle.next_deadline(state, 1) is None
