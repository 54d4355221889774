"""The times that a service's controller keeps."""

from batchctl.core import cycle
from batchctl.core.controllers import service_requests
from batchctl.core.inputs import submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords, Stop
from batchctl.core.model.declared import NewService
from batchctl.core.model.records import Failure, FailureKind
from batchctl.core.model.reports import Ended, Probed, Started
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, Policy, Probe, ServiceRules, Submission
from harness.simulated.cluster import ADMIN

WEB = NewService(ServiceRules("web", 1, None), Submission(JobSpec(probe=Probe(), policy=Policy(has_setup=True)), "a"))


def with_a_service(now):
    state = State(Cluster({"node": Node(Capacity(2000))}), LiveRecords())
    service_requests.on_create(state, WEB, now)
    return state


def start_replica(state, now, *, is_ready):
    [[replica]] = cycle.decide(state, now).starts.values()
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
        assert not cycle.decide(state, now).starts
        waits.append(cycle.next_deadline(state, now) - now)
        now += waits[-1]
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 64, 0.25]


def test_update_waits_only_briefly_for_the_capacity_that_another_job_holds():
    state = with_a_service(1000.0)
    old = start_replica(state, 1000.0, is_ready=True)
    submit.on_submit(state, Submission(JobSpec(), "a"), state.live_job, 1000.0)
    cycle.decide(state, 1000.0)
    assert cycle.next_deadline(state, 1000.0) is None

    service_requests.on_update(state, "web", WEB, old.job_id, ADMIN, 1000.0)
    assert not cycle.decide(state, 1000.0).orders
    assert cycle.next_deadline(state, 1000.0) == 1010
    assert cycle.decide(state, 1010.0).orders == [Stop(old)]
