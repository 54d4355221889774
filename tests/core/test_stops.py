"""An attempt ends for the reason that was recorded when it was stopped, and only its owner may stop it."""

import pytest

from batchctl.core import cycle
from batchctl.core.inputs import jobs, nodes
from batchctl.core.inputs.attempts import on_report
from batchctl.core.inputs.submit import on_submit
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords
from batchctl.core.model.principal import Role
from batchctl.core.model.records import FailureKind
from batchctl.core.model.reports import Ended, Started
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.errors import Forbidden
from batchctl.spec.spec import JobSpec, Submission
from harness.simulated.cluster import ADMIN


@pytest.fixture
def state():
    return State(Cluster({"node": Node(Capacity(1000))}), LiveRecords())


def submit(state, user="ann"):
    return on_submit(state, Submission(JobSpec(), user), lambda _: None, 0)


def start_one(state):
    submit(state)
    [[attempt]] = cycle.decide(state, 0).starts.values()
    on_report(state, Started(attempt.id, 0, pid=1), 0)
    return attempt


def test_an_attempt_was_drained_even_if_the_drain_has_ended_since(state):
    attempt = start_one(state)
    nodes.on_drain(state, "node", deadline=1)
    cycle.decide(state, 1)
    nodes.on_undrain(state, "node")

    on_report(state, Ended(attempt.id, 2, stopped=True), 2)
    assert state.decision.attempts[attempt.id].failure.kind is FailureKind.DRAINED


def test_a_stop_that_the_server_never_decided_is_not_taken_for_a_drain(state):
    attempt = start_one(state)
    on_report(state, Ended(attempt.id, 2, stopped=True), 2)
    assert state.decision.attempts[attempt.id].failure.kind is FailureKind.LOST


def test_a_cancel_that_crosses_a_result_cancels_the_job_and_the_task_keeps_its_outcome(state):
    attempt = start_one(state)
    assert jobs.on_cancel(state, [attempt.id.job_id], ADMIN, now=2) == [attempt.id.job_id]
    on_report(state, Ended(attempt.id, 1.95, exit_code=0), 2.01)
    job = state.decision.jobs[attempt.id.job_id]
    assert (job.state, job.succeeded, job.cancelled, job.exit_code) == (JobState.CANCELLED, 1, 0, 0)


def test_a_cancel_that_names_another_users_job_cancels_none(state):
    own, other = submit(state, "ann"), submit(state, "bob")
    with pytest.raises(Forbidden, match=f"job {other} belongs to 'bob'"):
        jobs.on_cancel(state, [own, other], ADMIN._replace(user="ann", role=Role.READ_WRITE), 0)
    assert state.live.keys() == {own, other}
