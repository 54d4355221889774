"""The exit codes that Google's client sees, and on which its lifecycle policies act."""

import pytest

from harness.cloud_batch import CloudBatch, job_of, number_of
from harness.conditions import until

TRAPS = "trap 'exit 1' TERM; sleep 60 & wait"
BRIEF = {"nanos": 3 * 10**8}


@pytest.fixture
def batch(server):
    return CloudBatch(server)


def codes_of(task):
    return [code for event in task.status.status_events if (code := event.task_execution.exit_code)]


@pytest.mark.parametrize(
    ("script", "limit", "action", "listed", "codes"),
    [
        (TRAPS, BRIEF, "RETRY_TASK", 50005, [50005, 50005]),
        (TRAPS, BRIEF, "RETRY_TASK", 1, [50005]),
        (TRAPS, BRIEF, "FAIL_TASK", 50005, [50005]),
        ("kill -KILL $$", None, "RETRY_TASK", 50005, [137]),
        ("kill -TERM $$", None, "FAIL_TASK", 50005, [143, 143]),
    ],
)
def test_a_policy_acts_on_the_code_that_the_events_show(batch, script, limit, action, listed, codes):
    policy = {"action": action, "action_condition": {"exit_codes": [listed]}}
    job = batch.run(job_of(script, {"max_run_duration": limit, "max_retry_count": 1, "lifecycle_policies": [policy]}))
    assert list(map(codes_of, batch.tasks(job))) == [codes]


def test_a_gang_that_fails_blames_the_task_which_broke_it(batch):
    runnables = [{"script": {"text": "[ $BATCH_TASK_INDEX = 0 ] || exit 7"}}, {"barrier": {}}]
    job = batch.run(job_of(task={"runnables": runnables}, group={"task_count": 2}))
    assert list(map(codes_of, batch.tasks(job))) == [[50000], [7]]
    assert "task with index 1 failed" in job.status.status_events[-1].description


def test_a_drained_task_was_preempted(serve, gate):
    batch = CloudBatch(server := serve())
    job, [node] = batch.create(gate), server.nodes()
    gate.wait_until_reached()
    server.drain(node.name, deadline={"nanos": 1})
    until(lambda: server.attempts(number_of(job))[0].HasField("end_time"))
    gate.open()
    server.undrain(node.name)
    job = batch.wait(job)
    assert (job.status.state.name, list(map(codes_of, batch.tasks(job)))) == ("SUCCEEDED", [[50001]])
