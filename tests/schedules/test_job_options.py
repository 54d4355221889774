"""`expand_at_start`, `unless_running`, `on_failure` and `on_success`."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import batchctl
from harness.server import cause_of, state_of


def inputs_of(job):
    return [os.path.basename(task.input) for task in job.tasks()]


def test_inputs_are_listed_when_the_job_becomes_ready(client, tmp_path, name):
    (tmp_path / "work [1]").mkdir()
    options = {"each_file": "*.txt", "expand_at_start": True, "hold": True, "workdir": "work [1]", "labels": {"a": "b"}}
    job = client.submit("true", request_id=name, **options)
    assert job.get().awaits_inputs
    for stem in "ab":
        (tmp_path / f"{stem}.txt").touch()
    job.release()
    assert job.wait(check=True).tasks.succeeded == 2
    assert inputs_of(job) == ["a.txt", "b.txt"]
    assert client.submit("true", request_id=name, **options).id == job.id


def test_a_stage_fans_out_over_what_the_stage_before_it_made_also_in_a_retry(client, tmp_path):
    use = {"run": "test ! -e broken", "each_file": "part*", "expand_at_start": True, "after": ("make", "finished")}
    pipeline = client.submit_pipeline(
        {"make": {"run": "touch part1; test ! -e broken && touch part2", "hold": True}, "use": use}
    )
    (tmp_path / "broken").touch()
    client.job(pipeline.job_id("make")).release()
    pipeline.wait()
    assert inputs_of(client.job(pipeline.job_id("use"))) == ["part1"]
    (tmp_path / "broken").unlink()
    pipeline.retry()
    pipeline.wait(check=True)
    assert inputs_of(client.job(pipeline.job_id("use"))) == ["part1", "part2"]


def test_a_job_fails_if_its_inputs_cannot_be_listed_and_a_retry_lists_them_again(client, tmp_path):
    os.mkfifo(tmp_path / "list")
    job = client.submit('test "$BATCH_INPUT" != b', each_line="list", expand_at_start=True)
    assert (cause_of(job.wait()), "not a regular file" in job.get().failure.message) == ("INPUTS", True)
    (tmp_path / "list").unlink()
    (tmp_path / "list").write_text("a\nb\nc\n")
    second = job.retry()
    assert second.wait().tasks.succeeded == 2
    assert inputs_of(second.retry()) == ["b"]
    assert "no file matches" in client.submit("true", each_file="*.none", expand_at_start=True).wait().failure.message


def test_a_pattern_that_takes_for_ever_to_match_holds_up_only_its_own_job(client, tmp_path):
    (tmp_path / ("a" * 100)).touch()
    slow = client.submit("true", each_file="*(a|aa)b", expand_at_start=True)
    client.submit("true", each_file="a*", expand_at_start=True).wait(check=True)
    slow.cancel()
    assert state_of(slow.wait()) == "CANCELLED"


def test_run_follows_a_job_whose_inputs_are_listed_late(server, tmp_path):
    for stem in "ab":
        (tmp_path / f"{stem}.txt").touch()
    flags = ("--each-file", "*.txt", "--output-dir", "out", "--skip-existing", "--expand-at-start")
    assert "has 2 tasks" in server.cli("run", *flags, "-c", 'touch "$BATCH_OUTPUT"', cwd=tmp_path).stderr
    assert "nothing to do" in server.cli("run", *flags, "-c", 'touch "$BATCH_OUTPUT"', cwd=tmp_path).stderr


def test_of_many_submissions_unless_running_one_is_accepted(client, gate, name):
    def submit(_):
        with suppress(batchctl.NothingToDo):
            return client.submit(str(gate), name=f"{name}*", unless_running=True)

    other = client.submit(str(gate), name=f"{name}-other")
    with ThreadPoolExecutor(4) as threads:
        [job] = filter(None, threads.map(submit, range(8)))
    gate.open()
    job.wait()
    other.wait()
    assert submit(None)
    with pytest.raises(batchctl.InvalidRequest, match="Give `name` too"):
        client.submit("true", unless_running=True)


@pytest.mark.parametrize(("line", "expected"), [("true", "on-success"), ("exit $BATCH_TASK_INDEX", "on-failure")])
def test_one_follow_up_is_made_when_a_job_ends(client, tmp_path, name, line, expected):
    report = 'echo %s $BATCH_ENDED_JOB_ID $A "$PWD"'
    job = client.submit(
        line, name=name, array=3, env={"A": "a"}, on_success=report % "on-success", on_failure=report % "on-failure"
    )
    job.wait()
    [follow_up] = client.jobs(name=f"{name}-*")
    assert follow_up.name == f"{name}-{expected}"
    client.job(follow_up.job_id).wait(check=True)
    assert b"".join(client.job(follow_up.job_id).logs()).decode() == f"{expected} {job.id} a {tmp_path}\n"


def test_a_schedule_and_its_follow_up_run_in_the_directory_as_it_was_uploaded(client, create, tmp_path, name):
    (tmp_path / "note").write_text("old")
    schedule = create("grep -q old note", upload=".", on_success="grep -q old note")
    (tmp_path / "note").write_text("new")
    schedule.update(retries=1)
    client.job(schedule.trigger().job_ids[0]).wait(check=True)
    [follow_up] = client.jobs(name=f"{name}-*")
    client.job(follow_up.job_id).wait(check=True)


def test_a_cancelled_job_has_no_follow_up(client, name):
    job = client.submit("true", name=name, hold=True, on_success="true", on_failure="true")
    job.cancel()
    assert state_of(job.wait()) == "CANCELLED"
    assert not list(client.jobs(name=f"{name}-*"))
