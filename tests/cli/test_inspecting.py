"""`status`, `why`, `ls`, `tasks` and `nodes`."""

import json
import re

import pytest

from batchctl import Client, Executor

FLAKY = r"""
case $BATCH_INPUT in
  bad*) seq 20; printf '10%%\r\033[31m100%%\033[0m \033]0;title\007 %s\n' "$BATCH_INPUT"; exit 3;;
  killed) kill -KILL $$;;
esac
"""


@pytest.fixture(scope="module")
def flaky(local_server):
    job_id = local_server.submit(
        FLAKY, inputs=["good", "bad one", "killed", "bad two"], retries=1, retry_delay={"nanos": 1}
    )
    return local_server.wait(job_id).job_id


def test_status_groups_failures_by_cause_with_the_end_of_one_log_each(b, flaky):
    shown = b("status", flaky).stdout

    assert re.search(r"^tasks +1 of 4 tasks succeeded, 3 failed; 3 attempts retried$", shown, re.MULTILINE)
    assert "2 tasks (1, 3) failed: exited with code 3\n  the input of task 1: bad one\n" in shown
    assert re.findall(r"^  \| (.*)", shown, re.MULTILINE) == ["17", "18", "19", "20", "100%  bad one"]
    assert re.search(r"^task 2 failed: killed by signal 9", shown, re.MULTILINE)


def test_status_of_a_task_shows_each_of_its_attempts(b, flaky):
    shown = b("status", flaky, "--task", 2).stdout

    assert re.search(r"^input +killed$", shown, re.MULTILINE)
    assert re.findall(r"^attempt +(\d)$", shown, re.MULTILINE) == ["0", "1"]
    for fact in ("exit +signal 9", "node ", r"phases .*run \d", r"peak memory +[\d.]+[KM]iB", r"CPU time +\d"):
        assert len(re.findall(f"^{fact}", shown, re.MULTILINE)) == 2, fact


def test_tasks_are_listed_with_their_inputs(b, flaky):
    _, *rows = b("tasks", flaky, "--state", "failed").stdout.splitlines()
    listing = json.loads(b("tasks", flaky, "--json").stdout)

    assert [row.split()[0] for row in rows] == ["1", "2", "3"]
    assert re.fullmatch(r"3 +FAILED +1 +3 .* bad two", rows[2])
    assert [task["input"] for task in listing["tasks"]] == ["good", "bad one", "killed", "bad two"]
    assert [task["taskIndex"] for task in listing["tasks"]] == [0, 1, 2, 3]
    assert [task["latestAttempt"]["attempt"] for task in listing["tasks"]] == [0, 1, 1, 1]


def test_the_tasks_that_status_counts_as_waiting_can_be_listed(server, b, gate):
    job_id = server.submit(gate, task_count=3, in_order=True)
    gate.wait_until_reached()
    _, *rows = b("tasks", job_id, "--state", "waiting").stdout.splitlines()
    server.cancel(job_id)

    assert [row.split()[0] for row in rows] == ["1", "2"]


def test_ls_picks_a_users_jobs_and_keeps_to_a_limit_that_is_given(server, b):
    server.submit("true")
    with Client(server.address, token=server.new_token("lister")) as client:
        ids = [client.submit(["true"]).id for _ in range(3)]

    def listed(*options):
        result = b("ls", "--user", "lister", *options)
        return [int(row.split()[0]) for row in result.stdout.splitlines()[1:]], result.stderr

    assert listed() == (ids[::-1], "")
    assert listed("--all", "--limit", 2) == (ids[:0:-1], "these are the newest 2. Raise --limit for more.\n")


def test_events_have_plain_names(server, b):
    job_id = b.submit("true")
    server.wait(job_id)

    lines = b("events", job_id).stdout.splitlines()

    names = [line.split(f"job {job_id} ")[1].split()[0] for line in lines if " task 0 " not in line]
    assert names[:5] == ["submitted", "admitted", "queued", "started", "ended"]


def test_events_in_json_name_task_0_and_attempt_0_and_only_where_they_are_meant(b, flaky):
    events = [json.loads(line)["event"] for line in b("events", flaky, "--json").stdout.splitlines()]

    assert next((event["taskIndex"], event["attempt"]) for event in events if "task" in event) == (0, 0)
    assert {"taskIndex", "attempt"}.isdisjoint(key for event in events if "job" in event for key in event)


def test_why_and_ls_follow_a_job_from_held_to_its_end(server, b, gate, tmp_path):
    line = f"[ $BATCH_TASK_INDEX != 0 ] && {{ {gate}; }}"
    job_id = server.submit(line, task_count=3, in_order=True, hold=True, name=tmp_path.name)

    def row():
        return b("ls", "--name", tmp_path.name).stdout.splitlines()[1]

    assert b("why", job_id).stdout.startswith(f"job {job_id} is held")
    assert json.loads(b("why", job_id, "--json").stdout)["job"]["waitReason"]["kind"] == "WAIT_KIND_HELD"
    assert re.search(r"QUEUED +0/3 +held", row())
    b("release", job_id)
    gate.wait_until_reached()
    assert re.search(r"RUNNING +1/3, 1 failed", row())
    gate.open()
    server.wait(job_id)
    assert re.fullmatch(
        rf"job {job_id} failed after \S+ \(2 of 3 tasks succeeded, 1 failed\)\n", b("why", job_id).stdout
    )


def test_ls_names_a_wait_that_has_no_shorter_word(server, b, tmp_path):
    failed = server.wait(server.submit("false")).job_id
    job_id = server.submit("true", after=[{"job_id": failed}], wait_if_unmet=True, name=tmp_path.name)
    assert "dependency unmet" in b("ls", "--name", tmp_path.name).stdout
    server.cancel(job_id)


def test_no_retry_is_suggested_for_the_job_of_an_executor(server, b):
    with Client(home=server.home) as client, Executor(1, client=client) as executor:
        assert all(call.exception() for call in [executor.submit(int, "x"), executor.submit(int, "y")])

    assert "retry" not in b("status", executor.job.id).stdout + b("wait", executor.job.id, code=100).stderr


def test_nodes_show_what_is_in_use(serve, gate):
    server = serve("--cpus", "4", "--gpu-ids", "2,3")
    server.cli.submit("--cpus", 1.5, "--gpus", 0.5, "-c", gate)
    gate.wait_until_reached()

    assert re.search(r"RUNNING +1\.5 of 4 .* 0\.5 of 2 +2,3 +-$", server.cli("nodes").stdout)
