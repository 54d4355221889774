"""A slot belongs to a shape and a user, and an attempt ends for the reason that was recorded when it was stopped."""

import pytest

from batchctl.core import commit, jobs, nodes, prefetch
from batchctl.core.attempts import on_report
from batchctl.core.cluster import Capacity, Cluster, Node
from batchctl.core.decision import Stop
from batchctl.core.principal import Role
from batchctl.core.records import FailureKind
from batchctl.core.reports import Ended, Started, Unstarted
from batchctl.core.state import LiveRecords, State
from batchctl.errors import Forbidden
from batchctl.spec.spec import JobSpec, Submission
from harness.simulated.cluster import ADMIN


@pytest.fixture
def state():
    return State(Cluster({"node": Node(Capacity(1000))}), LiveRecords())


def submit(state, user="ann"):
    return jobs.on_submit(state, Submission(JobSpec(), user), lambda _: None, 0)


def start_one(state):
    submit(state)
    [[attempt]] = commit.finish_commit(state, 0).starts.values()
    on_report(state, Started(attempt.id, 0, pid=1), 0)
    return attempt


def test_a_slot_passes_from_one_job_to_the_next_without_being_free_in_between(state):
    first, second, third = start_one(state), submit(state), submit(state)
    prefetch.assign(state, state.live[second], first.slot, 0)

    on_report(state, Ended(first.id, 1, 0), 1)
    assert third not in commit.finish_commit(state, 1).starts
    assert [slot.live.job.id for slot in state.slots.by_node["node"]] == [second]

    on_report(state, Ended(state.live[second].on_nodes[0].id, 2, 0), 2)
    assert list(commit.finish_commit(state, 2).starts) == [third]


def test_cancelling_one_job_leaves_the_other_in_their_slot(state):
    first, second = start_one(state), submit(state)
    prefetch.assign(state, state.live[second], first.slot, 0)
    waiting = state.live[second].on_nodes[0]

    jobs.on_cancel(state, [second], ADMIN, 1)
    assert state.decision.orders == [Stop(waiting.id)]
    on_report(state, Unstarted(waiting.id), 1)
    assert [slot.first.id for slot in state.slots.by_node["node"]] == [first.id]


def test_an_attempt_was_drained_even_if_the_drain_has_ended_since(state):
    attempt = start_one(state)
    nodes.on_drain(state, "node", deadline=1)
    commit.finish_commit(state, 1)
    nodes.on_undrain(state, "node")

    on_report(state, Ended(attempt.id, 2, stopped=True), 2)
    assert state.decision.attempts[attempt.id].failure.kind is FailureKind.DRAINED


def test_a_stop_that_the_server_never_decided_is_not_taken_for_a_drain(state):
    attempt = start_one(state)
    on_report(state, Ended(attempt.id, 2, stopped=True), 2)
    assert state.decision.attempts[attempt.id].failure.kind is FailureKind.LOST


def test_a_cancel_that_names_another_users_job_cancels_none(state):
    own, other = submit(state, "ann"), submit(state, "bob")
    with pytest.raises(Forbidden, match=f"job {other} belongs to 'bob'"):
        jobs.on_cancel(state, [own, other], ADMIN._replace(user="ann", role=Role.READ_WRITE), 0)
    assert state.live.keys() == {own, other}
