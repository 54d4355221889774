"""Tasks that are tried again, by themselves and on request."""

import os
import shlex
import signal
import sqlite3
import time
from contextlib import closing, suppress
from itertools import pairwise

import grpc
import pytest

from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import is_alive, until
from harness.server import cause_of, counts_of, refused

AT_ONCE = {"retry_delay": {}}


def retry(server, job_id, **fields):
    return server.jobs.RetryJob(pb.RetryJobRequest(job_id=job_id, **fields)).job


def edit_database(server, *statements):
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database:
        database.executescript(";".join(statements))


def test_each_attempt_has_its_own_number_result_and_log(server):
    job = server.wait(
        server.submit(
            "echo try $BATCH_TASK_RETRY_ATTEMPT; exit $((2 - BATCH_TASK_RETRY_ATTEMPT))", retries=5, **AT_ONCE
        )
    )

    assert counts_of(job) == {"total": 1, "succeeded": 1, "retried": 2}
    assert [attempt.exit_code for attempt in server.attempts(job.job_id)] == [2, 1, 0]
    assert (server.log(job.job_id), server.log(job.job_id, attempt=1)) == (b"try 2\n", b"try 1\n")
    assert server.log(job.job_id, attempt=0, through_retries=True) == b"try 0\ntry 1\ntry 2\n"


def test_delays_double_up_to_their_cap_and_differ_between_tasks(server):
    delays = {"retry_delay": {"nanos": 100_000_000}, "max_retry_delay": {"nanos": 300_000_000}}
    job_id = server.wait(server.submit("false", task_count=2, retries=3, **delays)).job_id
    failed_at = {
        (int(event.task.task_id), event.attempt): event.time.ToMicroseconds()
        for event in server.events(job_id)
        if event.task.type == event_pb2.TASK_EVENT_TYPE_FAILED
    }

    waits = {}
    for before, attempt in pairwise(server.attempts(job_id)):
        if attempt.attempt:
            assert attempt.start_time.ToMicroseconds() >= attempt.retry_time.ToMicroseconds()
            waited = attempt.retry_time.ToMicroseconds() - failed_at[before.task_index, before.attempt]
            waits.setdefault(attempt.task_index, []).append(waited / 1e6)
    assert waits[0] != waits[1]
    for least, waited in zip([0.1, 0.2, 0.3] * 2, waits[0] + waits[1], strict=True):
        assert least - 1e-5 <= waited <= 1.25 * least + 1e-5  # The wire rounds times.


def test_a_task_that_backs_off_says_so_holds_no_slot_and_shows_its_last_log(serve):
    server = serve("--cpus", "1")
    job_id = server.submit("echo flaky; false", retries=1, retry_delay={"seconds": 600})
    until(lambda: server.job(job_id).tasks.retried)

    assert server.job(job_id).wait_reason.kind == job_pb2.WAIT_KIND_BACKOFF
    assert server.log(job_id) == b"flaky\n"
    assert "attempt 0 of task 0 failed: exited with code 1" in server.cli("status", job_id).stdout
    event = server.events(job_id)[-1]
    assert (event.task_state, event.task.failures) == (job_pb2.TASK_STATE_PENDING, 1)
    assert 600 <= event.task.delay <= 750
    server.output_of("true")
    assert counts_of(server.cancel(job_id)) == {"total": 1, "cancelled": 1, "retried": 1}


@pytest.mark.parametrize(("rule", "attempts"), [({"retry_on": [1, 143]}, [2, 1, 2]), ({"fail_on": [1]}, [1, 2, 2])])
def test_exit_codes_can_decide_what_is_retried(server, rule, attempts):
    line = "[ $BATCH_TASK_INDEX = 3 ] && kill $$; exit $BATCH_TASK_INDEX"
    job = server.wait(server.submit(line, first_task_index=1, task_count=3, retries=1, **AT_ONCE, **rule))
    assert [task.latest_attempt.attempt + 1 for task in server.tasks(job.job_id)] == attempts


def test_an_attempt_that_timed_out_is_retried(server):
    job_id = server.submit("sleep 600", timeout={"nanos": 100_000_000}, retries=1, **AT_ONCE)
    assert list(map(cause_of, server.attempts(server.wait(job_id).job_id))) == ["TIMEOUT", "TIMEOUT"]


def test_lost_attempts_have_a_budget_of_their_own(serve, gate, tmp_path):
    server = serve("--cpus", "3")
    line = f'case $BATCH_TASK_RETRY_ATTEMPT in 0) touch "$BATCH_OUTPUT"; {gate};; 1) exit 1;; esac'
    budgets = ({"retries": 1}, {"lost_retries": 1}, {"retries": 5, "lost_retries": 0})
    job_ids = [server.submit(line, output_dir=f"{tmp_path}/out", **AT_ONCE, **budget) for budget in budgets]
    gate.wait_until_reached(3)

    os.kill(*server.cli.runner_pids, signal.SIGKILL)

    causes = [[cause_of(attempt) for attempt in server.attempts(server.wait(n).job_id)] for n in job_ids]
    assert causes == [["LOST", "EXIT_CODE", "UNSPECIFIED"], ["LOST", "EXIT_CODE"], ["LOST"]]
    assert os.listdir(tmp_path / "out") == []


def test_a_job_timeout_ends_running_and_waiting_tasks(server):
    options = {"task_count": 5, "max_parallel": 2, "retries": 3}
    # On a busy machine, a short timeout can pass before any task has a process.
    for timeout in ({"nanos": 200_000_000}, {"seconds": 3}, {"seconds": 30}):
        job = server.wait(server.submit("sleep 600", job_timeout=timeout, **options))
        if pids := [attempt.pid for attempt in server.attempts(job.job_id) if attempt.pid]:
            break

    assert (cause_of(job), counts_of(job)) == ("JOB_TIMEOUT", {"total": 5, "cancelled": 5})
    assert event_pb2.JOB_EVENT_TYPE_CHECK_TIMEOUT in [event.job.type for event in server.events(job.job_id)]
    assert pids
    assert not any(map(is_alive, pids))


def test_timers_survive_a_restart(serve, gate):
    server, hour = serve("--cpus", "4"), {"seconds": 3600}
    timing_out = server.submit(gate, job_timeout=hour)
    backing_off = server.submit("[ $BATCH_TASK_RETRY_ATTEMPT = 1 ]", retries=1, retry_delay=hour, max_retry_delay=hour)
    late, much_later = (server.submit("true", start_after={"seconds": int(time.time()) + n}) for n in (3600, 86_400))
    server.wait_until_running(timing_out)
    until(lambda: server.job(backing_off).tasks.retried)

    server.kill()
    edit_database(  # As if two hours had passed.
        server,
        "UPDATE jobs SET started_at = started_at - 7200",
        "UPDATE attempts SET not_before = not_before - 7200",
        "UPDATE jobs SET policy = json_replace(policy, '$.start_after', json_extract(policy, '$.start_after') - 7200)",
    )
    server.start()

    assert cause_of(server.wait(timing_out)) == "JOB_TIMEOUT"
    assert (server.outcome(backing_off), server.outcome(late)) == ("SUCCEEDED", "SUCCEEDED")
    assert server.job(much_later).wait_reason.kind == job_pb2.WAIT_KIND_START_AFTER


def test_an_attempt_times_out_while_there_is_no_server(serve):
    server = serve()
    # The task kills the server itself, so that the test need not win a race with the timeout.
    job_id = server.submit(f"kill -9 {server.process.pid}; exec sleep 600", timeout={"seconds": 2}, hold=True)
    with suppress(grpc.RpcError):
        server.jobs.ReleaseJob(pb.ReleaseJobRequest(job_id=job_id))
    until(lambda: any("timed out" in journal.read_text() for journal in server.home.glob("runners/*/journal")))

    server.kill()
    server.start()
    assert cause_of(server.wait(job_id)) == "TIMEOUT"


def test_retry_makes_a_new_job_of_the_tasks_that_did_not_succeed(server, tmp_path):
    line = f"echo $BATCH_TASK_INDEX/$BATCH_TASK_COUNT $BATCH_INPUT $KEY; [ -e {tmp_path}/$BATCH_INPUT ]"
    for name in "ad":
        (tmp_path / name).touch()
    first = server.wait(server.submit(line, inputs=list("abcde"), secrets={"KEY": "k"})).job_id
    (tmp_path / "c").touch()

    second = server.wait(retry(server, first, request_id=str(tmp_path)).job_id)
    assert (second.retry_of, counts_of(second)) == (first, {"total": 3, "succeeded": 1, "failed": 2})
    assert retry(server, first, request_id=str(tmp_path)).job_id == second.job_id

    third = server.wait(retry(server, second.job_id).job_id).job_id
    for job_id in (first, second.job_id):
        server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id))
    assert [(task.task_index, task.input) for task in server.tasks(third)] == [(1, "b"), (4, "e")]
    assert server.log(third, task_index=4) == b"4/5 e k\n"


def test_retry_can_give_more_memory_after_a_memory_kill(server, gate):
    hog = "python3 -c " + shlex.quote(f"import os; x = b'x' * (120 << 20); os.system({str(gate)!r})")
    killed = server.wait(server.submit(hog, resources={"memory": 2**26, "cpus": 2}, timeout={"seconds": 90}))
    gate.open()
    assert cause_of(killed) == "MEMORY_LIMIT"

    job_id = retry(server, killed.job_id, resources={"memory": 2**28}, timeout={}).job_id

    assert server.outcome(job_id) == "SUCCEEDED"
    spec = server.job(job_id).spec
    assert (spec.resources.cpus, spec.resources.memory, spec.HasField("timeout")) == (2, 2**28, False)


def test_retry_is_refused_for_a_job_that_runs_or_succeeded(server, gate):
    with refused("FAILED_PRECONDITION", "has not ended"):
        retry(server, server.submit(gate))
    with refused("FAILED_PRECONDITION", "nothing to retry"):
        retry(server, server.wait(server.submit("true")).job_id)


def test_a_retry_with_gaps_in_its_indexes_survives_a_restart(serve, tmp_path):
    server = serve()
    line = f"[ -e {tmp_path}/fixed ] && echo $BATCH_TASK_INDEX >> {tmp_path}/runs || [ $((BATCH_TASK_INDEX % 3)) = 0 ]"
    first = server.wait(server.submit(line, task_count=9, resources={"cpus": 1})).job_id
    (tmp_path / "fixed").touch()
    blocker = server.submit("sleep 600", resources=server.nodes()[0].total)
    second = retry(server, first).job_id
    server.cancel(second, task_index=5)

    server.kill()
    server.start()
    server.cancel(blocker)

    assert counts_of(server.wait(second)) == {"total": 6, "succeeded": 5, "cancelled": 1}
    assert sorted((tmp_path / "runs").read_text().split()) == ["1", "2", "4", "7", "8"]


def test_a_job_that_ended_in_time_while_the_server_was_away_has_not_timed_out(serve, gate):
    server = serve()
    job_id = server.submit(gate, job_timeout={"seconds": 3600})
    server.wait_until_running(job_id)

    server.kill()
    gate.open()
    until(lambda: any('"exit_code":0' in journal.read_text() for journal in server.home.glob("runners/*/journal")))
    # Its deadline is now: after its end, and before the server's start.
    edit_database(server, f"UPDATE jobs SET policy = json_set(policy, '$.job_timeout', {time.time()} - started_at)")
    server.start()

    assert server.outcome(job_id) == "SUCCEEDED"


def test_a_retry_waits_for_a_dependency_that_has_not_ended_and_is_refused_if_that_ends_badly(server):
    first = server.submit("true", hold=True)
    second = server.cancel(server.submit("true", after=[{"job_id": first}])).job_id

    assert retry(server, second).wait_reason.kind == job_pb2.WAIT_KIND_DEPENDENCY
    server.cancel(first)
    with refused("FAILED_PRECONDITION", f"job {first}, had to succeed, but was cancelled"):
        retry(server, second, again=True)
