"""Requeueing in place, and the signals that ask a task to save its work first."""

import sys

import pytest

from batchctl import InvalidRequest
from batchctl.v1 import job_pb2
from harness.conditions import until
from harness.dashboard import Dashboard


def text_of(job, **which):
    return b"".join(job.logs(**which)).decode()


@pytest.mark.on_both_engines
def test_a_requeued_task_runs_again_whatever_it_exits_with(client, gate):
    job = client.submit(run=f"trap 'exit 0' TERM; echo ${{BATCH_RESTART_COUNT-none}}; {gate}", array=2)
    gate.wait_until_reached(2)

    assert job.requeue(1) == 1
    gate.wait_until_reached(3)
    gate.open()

    job.wait(check=True)
    first, second = job.attempts(1)
    assert (first.failure.kind, second.restart_count) == (job_pb2.FAILURE_KIND_REQUEUED, 1)
    assert (text_of(job, task=0), text_of(job, task=1)) == ("none\n", "1\n")
    with pytest.raises(InvalidRequest, match=f"has ended.*batchctl retry {job.id}"):
        job.requeue()


def test_a_gang_is_requeued_as_a_whole_and_keeps_its_retry(client, gate):
    job = client.submit(run=f"{gate}; test $BATCH_TASK_RETRY_ATTEMPT = 2", gang=2, retries=1, retry_delay=0)
    gate.wait_until_reached(2)

    assert job.requeue(0) == 2
    gate.wait_until_reached(4)
    gate.open()

    job.wait(check=True)


def test_a_task_that_is_warned_before_its_timeout_can_requeue_itself(client, server):
    save = f"BATCHCTL_HOME={server.home} {sys.executable} -m batchctl requeue $BATCH_JOB_ID; exit 255"
    line = f"test $BATCH_RESTART_COUNT && exit; trap '{save}' USR1; sleep 600 & wait"

    job = client.submit(run=line, timeout=600, warning_signal="USR1", warning_time=597, warning_target="command")

    job.wait(check=True)
    assert [attempt.failure.kind for attempt in job.attempts()] == [job_pb2.FAILURE_KIND_REQUEUED, 0]


def test_a_signal_reaches_only_its_target(client, gate):
    def waiter(name):
        return f"trap 'echo {name}' WINCH; ({gate}) & until wait; do :; done"

    job = client.submit(run=waiter("command"))
    gate.wait_until_reached()
    beside = job.exec(["bash", "-c", waiter("exec")])
    gate.wait_until_reached(2)

    job.signal("WINCH", target="execs")
    assert next(beside.output()).stdout == b"exec\n"
    job.signal("WINCH", target="command")
    until(lambda: text_of(job))
    gate.open()

    job.wait(check=True)
    assert (text_of(job), beside.read().stdout) == ("command\n", b"")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"warning_signal": "NOPE"}, "is not a signal"),
        ({"warning_time": 5}, "needs `warning_signal`"),
        ({"warning_signal": "USR1", "warning_time": 60, "timeout": 60}, "is not shorter"),
        ({"warning_signal": "USR1", "warning_target": "some"}, "all, command, execs"),
    ],
)
def test_a_warning_that_cannot_work_is_refused(client, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        client.submit(["true"], **options)


def test_the_dashboard_requeues_a_running_job(server, gate):
    job_id, web = server.submit(f"test $BATCH_RESTART_COUNT || {{ {gate}; }}"), Dashboard(server)
    gate.wait_until_reached()

    assert web.post(f"/jobs/{job_id}/requeue").status == 204

    assert server.outcome(job_id) == "SUCCEEDED"
    assert len(server.attempts(job_id)) == 2
