"""The times that a service's controller keeps."""

from batchctl.core import commit, jobs
from batchctl.core.attempts import on_report
from batchctl.core.cluster import Capacity, Cluster, Node
from batchctl.core.controllers import service_inputs
from batchctl.core.decision import Stop
from batchctl.core.records import Failure, FailureKind
from batchctl.core.reports import Ended, Probed, Started
from batchctl.core.service_lifecycle import NewService
from batchctl.core.state import LiveRecords, State
from batchctl.spec.spec import JobSpec, Policy, Probe, ServiceRules, Submission
from harness.simulated.cluster import ADMIN

WEB = NewService(ServiceRules("web", 1, None), Submission(JobSpec(probe=Probe(), policy=Policy(has_setup=True)), "a"))


def with_a_service(now):
    state = State(Cluster({"node": Node(Capacity(2000))}), LiveRecords())
    service_inputs.on_create(state, WEB, now)
    return state


def start_replica(state, now, *, is_ready):
    [[replica]] = commit.finish_commit(state, now).starts.values()
    on_report(state, Started(replica.id, now, pid=1), now)
    if is_ready:
        on_report(state, Probed(replica.id, now, "host:1", ""), now)
    return replica.id


def test_back_off_doubles_to_a_limit_and_starts_over_after_a_stable_run():
    now, waits = 1000.0, []
    state = with_a_service(now)
    for ready_for in [0] * 10 + [60]:
        replica = start_replica(state, now, is_ready=bool(ready_for))
        now += ready_for
        on_report(state, Ended(replica, now, 1, failure=Failure(FailureKind.EXIT_CODE, "crashed")), now)
        assert not commit.finish_commit(state, now).starts
        waits.append(commit.next_deadline(state, now) - now)
        now += waits[-1]
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 64, 0.25]


def test_update_waits_only_briefly_for_the_capacity_that_another_job_holds():
    state = with_a_service(1000.0)
    old = start_replica(state, 1000.0, is_ready=True)
    jobs.on_submit(state, Submission(JobSpec(), "a"), state.live_job, 1000.0)
    commit.finish_commit(state, 1000.0)
    assert commit.next_deadline(state, 1000.0) is None

    service_inputs.on_update(state, "web", WEB, old.job_id, ADMIN, 1000.0)
    assert not commit.finish_commit(state, 1000.0).orders
    assert commit.next_deadline(state, 1000.0) == 1010
    assert commit.finish_commit(state, 1010.0).orders == [Stop(old)]
