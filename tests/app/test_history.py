"""Deleting and retrying a job changes no outcome, and runs nothing that should not run."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from uuid import uuid4

import pytest

import batchctl
from harness.cloud_batch import CloudBatch
from harness.conditions import until
from harness.server import state_of


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with batchctl.Client(home=server.home) as client:
        yield client


def ended(job):
    job.wait()
    return job


def refusal(words):
    return pytest.raises(batchctl.BatchctlError, match=words)


def test_a_second_retry_names_the_first_even_once_that_is_deleted(server, client, tmp_path):
    job = ended(client.submit("echo ran >> runs; exit 1"))
    first = ended(job.retry())

    assert job.get().retried_by == first.id
    assert f"retried by  job {first.id}" in server.cli("status", job.id).stdout
    assert f"retried by job {first.id}" in server.cli("why", job.id).stdout
    assert "RETRIED BY" in server.cli("ls", "--all").stdout
    events = CloudBatch(server).client.get_job(name=f"projects/batchctl/locations/local/jobs/job-{job.id}").status
    assert events.status_events[-1].description.endswith(f"/jobs/job-{first.id}.")
    first.delete()
    assert f"retried by job {first.id}" in server.cli("retry", job.id, code=125).stderr
    assert (tmp_path / "runs").read_text() == "ran\n" * 2

    second = ended(client.job(int(server.cli("retry", job.id, "--again").stdout)))
    assert (job.get().retried_by, (tmp_path / "runs").read_text()) == (second.id, "ran\n" * 3)


def test_of_retries_at_the_same_time_only_one_runs(client):
    pipeline = client.submit_pipeline({"only": {"run": "test -e ran && exec sleep 600; touch ran; false"}})
    job = client.job(pipeline.wait().pipeline_id)

    def attempt(retry):
        with suppress(batchctl.InvalidRequest):
            return retry()

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(attempt, [job.retry, pipeline.retry] * 4)))) == 1
    pipeline.cancel()


def test_a_repeated_retry_gives_the_same_job_also_after_the_old_one_is_deleted(client):
    job, request_id = ended(client.submit("false")), str(uuid4())
    first = job.retry(request_id=request_id, timeout=60)
    with refusal("different spec"):
        job.retry(request_id=request_id)
    job.delete()
    assert job.retry(request_id=request_id, timeout=60).id == first.id


@pytest.mark.parametrize("deleted", [False, True])
def test_a_retry_runs_only_once_its_dependency_holds(client, tmp_path, deleted):
    check = client.submit("test -e mended")
    publish = ended(client.submit("touch published", after=check))
    with refusal(f"job {check.id}, had to succeed, but failed"):
        publish.retry()

    (tmp_path / "mended").touch()
    check_again = ended(check.retry())
    for job in (check_again, check) if deleted else ():
        job.delete()
    again = publish.retry()
    again.wait(check=True)
    assert [other.job_id for other in again.get().spec.after] == ([] if deleted else [check_again.id])


def test_a_retry_waits_for_the_retry_of_its_dependency(client, gate, tmp_path):
    check = client.submit(f"test -e mended && {{ {gate}; false; }}")
    publish = ended(client.submit("touch published", after=check))
    (tmp_path / "mended").touch()
    check.retry()
    again = publish.retry()
    gate.open()
    assert (state_of(again.wait()), (tmp_path / "published").exists()) == ("FAILED", False)


def test_deleting_a_failed_dependency_does_not_lift_it_but_an_option_does(server, client):
    check = client.submit("false")
    publish = ended(client.submit("true", after=check))
    check.delete()
    with refusal(f"job {check.id}, had to succeed, but failed.*ignore_dependencies"):
        publish.retry()
    server.cli("wait", server.cli("retry", publish.id, "--ignore-dependencies").stdout.strip())


def test_a_job_that_another_waits_for_is_not_deleted(client):
    first = client.submit("true", hold=True)
    cleanup = client.submit("true", after=(first, "finished"))
    with refusal(f"job {cleanup.id} waits for job {first.id}"):
        first.delete()
    cleanup.delete()
    first.delete()


def test_a_pipeline_that_succeeded_stays_so_without_a_stage(server, client, tmp_path):
    pipeline = client.submit_pipeline(
        {
            "build": {"run": "true"},
            "rollback": {"run": "touch rolled-back", "after": ("build", "failed")},
            "tell": {"run": "touch told", "after": "rollback"},
        }
    )
    build, rollback, tell = (member.job for member in pipeline.wait(check=True).members)
    assert (build.unneeded, rollback.unneeded, tell.unneeded) == (False, True, True)
    client.job(build.job_id).delete()

    assert [member.job.name for member in pipeline.wait(check=True).deleted_members] == ["build"]
    shown = server.cli("status", rollback.job_id).stdout
    assert "succeeded (1 of 1 job succeeded, 2 not needed)" in shown
    assert "FAILED (not needed)" in shown
    with refusal("none is retried"):
        pipeline.retry()
    with refusal("had to fail, but succeeded"):
        client.job(rollback.job_id).retry()


def test_a_pipeline_that_failed_stays_so_without_the_stage_and_its_followers_never_run(client, tmp_path):
    stages = {
        "test": {"run": "false"},
        "ship": {"run": "touch shipped", "after": "test"},
        "docs": {"run": "test -e ok"},
    }
    pipeline = client.submit_pipeline(stages)
    test, ship, docs = (member.job.job_id for member in pipeline.wait().members)
    client.job(test).delete()
    (tmp_path / "ok").touch()

    assert [client.job(new).get().retry_of for new in pipeline.retry()] == [docs]
    pipeline.wait()
    with refusal(f"job {ship} cannot run again"):
        pipeline.retry()
    client.job(ship).delete()
    with pytest.raises(batchctl.JobFailed, match=f"job {test} "):
        pipeline.wait(check=True)
    assert not (tmp_path / "shipped").exists()


def test_deleting_a_retry_does_not_bring_back_the_failure_that_it_mended(client, tmp_path):
    pipeline = client.submit_pipeline({"flaky": {"run": "test -e ok"}, "other": {"run": "true"}})
    pipeline.wait()
    (tmp_path / "ok").touch()
    [again] = pipeline.retry()
    pipeline.wait(check=True)
    with refusal(f"already retried by job {again}"):
        pipeline.retry()

    client.job(again).delete()

    pipeline.wait(check=True)
    with refusal("none is retried"):
        pipeline.retry()


def test_retention_keeps_a_deleted_stage_until_the_last_job_that_needs_it_goes(serve, cli, gate):
    def deleted_jobs():
        with closing(sqlite3.connect(cli.home / "batchctl.db")) as database:
            return database.execute("SELECT count(*) FROM deleted_jobs").fetchone()[0]

    serve("--set", "keep_jobs_for=1s", "--cpus", "2")
    with batchctl.Client(home=cli.home) as client:
        pipeline = client.submit_pipeline({"test": {"run": "false"}, "slow": {"run": str(gate)}})
        until(lambda: pipeline.get().deleted_members)
        gate.open()
        assert state_of(pipeline.wait()) == "FAILED"
    until(lambda: not deleted_jobs())


def test_a_request_id_belongs_to_its_user(server):
    request_id = str(uuid4())
    ann, bob = (batchctl.Client(server.address, token=server.new_token(f"u{uuid4().hex}")) for _ in range(2))
    with ann, bob, batchctl.Client(home=server.home) as admin:
        hers, his = (ended(user.submit("false", request_id=request_id)) for user in (ann, bob))
        retry = admin.job(hers.id).retry(request_id=request_id)
        assert len({hers.id, his.id, retry.id}) == 3
        assert ann.submit("false", request_id=request_id).id == hers.id
        assert admin.job(hers.id).retry(request_id=request_id).id == retry.id


def test_a_request_id_outlives_its_job_for_a_day(server, client):
    request_id = str(uuid4())
    job = ended(client.submit("true", request_id=request_id))
    job.delete()
    with refusal(f"already made job {job.id}, which has been deleted"):
        client.submit("true", request_id=request_id)

    with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:
        database.execute(
            "UPDATE deleted_requests SET deleted_at = deleted_at - 24 * 3600 WHERE request_id = ?", [request_id]
        )
    assert client.submit("true", request_id=request_id).id > job.id


def test_a_repeated_pipeline_is_recognised_without_one_of_its_stages(client):
    stages, request_id = {"a": {"run": "true"}, "b": {"run": "true", "after": "a"}}, str(uuid4())
    first = client.submit_pipeline(stages, request_id=request_id).wait()
    client.job(first.members[1].job.job_id).delete()
    assert client.submit_pipeline(stages, request_id=request_id).get().pipeline_id == first.pipeline_id


def test_a_log_that_is_missing_says_so_and_one_that_was_never_written_is_empty(server, client):
    job = ended(client.submit("[ $BATCH_TASK_INDEX = 1 ] || seq 2000", array=2))
    (server.home / f"logs/{job.id}/run.log").unlink()
    assert "is missing" in server.cli("logs", job.id, "--task", 0, code=125).stderr
    assert list(job.logs(1)) == []


def test_names_are_selected_as_bash_would(client):
    prefix = uuid4().hex
    for name in ("run-1", "run-2", "run-3", "run-x/y", "run-*"):
        client.submit("true", name=f"{prefix}{name}")

    def selected(pattern):
        return sorted(job.name.removeprefix(prefix) for job in client.jobs(name=prefix + pattern))

    assert selected("run-{1..2}") == ["run-1", "run-2"]
    assert selected("run-[[:digit:]]") == ["run-1", "run-2", "run-3"]
    assert (selected("*y"), selected(r"run-\*")) == (["run-x/y"], ["run-*"])


@pytest.mark.on_both_engines
def test_the_deleted_log_of_a_running_task_is_missing_and_that_of_a_silent_one_is_empty(server, client, gate):
    loud, silent = (client.submit(line, cpus=0.1).id for line in (f"seq 2000; {gate}", str(gate)))
    until(lambda: server.log(loud).endswith(b"2000\n") and server.status(loud) == server.status(silent) == "RUNNING")

    (server.home / f"logs/{loud}/run.log").unlink()

    assert "missing" in server.cli("logs", loud).stderr
    assert "missing" not in server.cli("logs", silent).stderr
    gate.open()


def test_a_job_after_one_that_was_not_needed_does_not_say_that_it_failed(client):
    spare = client.submit("true", after=(client.submit("true"), "failed"))
    job = client.submit("true", after=spare).wait(60)
    assert job.failure.message == f"its dependency, job {spare.id}, had to succeed, but was not needed"


def test_a_job_that_was_not_needed_sets_off_no_job_that_waits_for_its_failure(client):
    rollback = client.submit("true", after=(client.submit("true"), "failed"))
    alert = client.submit("true", after=(rollback, "failed")).wait(60)
    assert (alert.unneeded, alert.HasField("start_time")) == (True, False)
