"""The times that a service's controller keeps, and what a crash loop does to the jobs of its pipeline."""

from msgspec.structs import replace

from batchctl.core import cycle
from batchctl.core.controllers import pipelines, service_requests
from batchctl.core.inputs import jobs, submit
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.decision import LiveRecords, Stop
from batchctl.core.model.declared import NewService
from batchctl.core.model.records import Failure, FailureKind
from batchctl.core.model.reports import Ended, Probed, Started
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.spec.spec import JobSpec, PipelineMembership, Policy, Probe, ServiceRules, Submission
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


def with_a_pipeline(needs, now):
    """Its only job needs services of these names."""
    state = State(Cluster({"node": Node(Capacity(4000))}), LiveRecords())
    policy = Policy(needs=needs, membership=PipelineMembership(pipeline_id=0, position=0, after=()))
    services = [WEB._replace(rules=replace(WEB.rules, name=name)) for name in needs]
    return state, pipelines.on_create(state, [Submission(JobSpec(policy=policy), "a")], state.live_job, now, services)


def crash_replicas(state, now):
    """Crashes every replica four times in a row, and returns the decision that follows."""
    for _ in range(4):
        now += 100
        cycle.decide(state, now)
        for replica in [attempt_id for attempt_id in state.attempts_on_nodes() if attempt_id.job_id < 0]:
            on_report(state, Ended(replica, now, 1, failure=Failure(FailureKind.EXIT_CODE, "crashed")), now)
        decision = cycle.decide(state, now)
    return decision


def test_job_fails_once_when_two_of_its_services_give_up_together():
    state, job_id = with_a_pipeline(("web", "db"), 1000.0)
    job = crash_replicas(state, 1000.0).jobs[job_id]
    assert (job.state, job.failure.kind) == (JobState.FAILED, FailureKind.CRASH_LOOP)


def test_job_that_is_being_cancelled_stays_cancelled_when_its_service_gives_up():
    state, job_id = with_a_pipeline(("web",), 1000.0)
    start_replica(state, 1000.0, is_ready=True)
    [[task]] = cycle.decide(state, 1000.0).starts.values()
    on_report(state, Started(task.id, 1000.0, pid=2), 1000.0)
    jobs.on_cancel(state, [job_id], ADMIN, 1000.0)

    crash_replicas(state, 900.0)
    on_report(state, Ended(task.id, 2000.0, stopped=True), 2000.0)
    job = cycle.decide(state, 2000.0).jobs[job_id]
    assert (job.state, job.failure) == (JobState.CANCELLED, None)
