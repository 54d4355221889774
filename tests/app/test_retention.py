"""Retention removes old jobs, logs and events, and nothing else."""

import os
import sqlite3
from contextlib import closing

import pytest

import batchctl
from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import stays_asleep, until
from harness.server import refused


def ids_of(server):
    return sorted(job.job_id for job in server.jobs.ListJobs(pb.ListJobsRequest(page_size=1000)).jobs)


def rows_in(server, *tables, counted="count(*)"):
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database:
        return sum(database.execute(f"SELECT {counted} FROM {table}").fetchone()[0] for table in tables)


def disk_of_database(server):
    return sum(path.stat().st_size for path in server.home.glob("batchctl.db*"))


def test_jobs_go_by_age_with_their_logs_and_events_and_a_live_one_stays_whole(serve, gate, tmp_path):
    server = serve("--set", "keep_jobs_for=1s", "--cpus", "2")
    live = server.submit(f"echo early; {gate}")
    until(lambda: server.log(live))
    old, theirs = server.add(), tmp_path / "theirs"
    script = f"echo old; touch {theirs}/file; ln -s {theirs} {server.home}/logs/{old}/link"
    server.sky.QueueJob(sky.QueueJobRequest(job_id=old, codegen=script, remote_log_dir=str(theirs)))

    until(lambda: ids_of(server) == [live] and not (server.home / f"logs/{old}").exists())

    assert {event.job_id for event in server.events()} == {live}
    assert (len(server.events(live)), server.log(live)) == (6, b"early\n")
    assert sorted(os.listdir(tmp_path / "theirs")) == ["file", "run.log"]
    until(lambda: stays_asleep(server.process.pid))


def test_jobs_go_by_count_in_the_order_in_which_they_ended(serve):
    server = serve("--set", "keep_jobs_count=2")
    slow = server.submit("true", hold=True)
    for _ in range(4):
        server.output_of("true")
    server.cancel(slow)

    until(lambda: ids_of(server) == [slow, 5])


def test_a_job_that_a_user_deleted_does_not_count_as_kept(serve):
    server = serve("--set", "keep_jobs_count=2")
    for _ in range(3):
        server.output_of("true")
        server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=server.submit("true", hold=True)))

    until(lambda: 1 not in ids_of(server) and stays_asleep(server.process.pid))
    assert ids_of(server) == [3, 5]


def test_no_more_events_go_than_must(serve):
    server = serve("--set", "keep_events_count=40")
    for _ in range(5):
        server.output_of("true")

    until(lambda: rows_in(server, "event_runs", counted="total(length)") < 45 and stays_asleep(server.process.pid))
    assert rows_in(server, "event_runs", counted="total(length)") == 36


def test_a_reader_whose_log_is_removed_meanwhile_gets_an_error(serve):
    server = serve("--set", "keep_logs_size=101M")
    pieces = server.jobs.ReadLog(pb.ReadLogRequest(job_id=server.wait(server.submit("head -c 100M /dev/zero")).job_id))
    next(pieces)
    server.submit("head -c 2M /dev/zero")
    until(lambda: not (server.home / "logs/1").exists())

    with refused("OUT_OF_RANGE", "retention"):
        list(pieces)


def test_a_retry_keeps_its_inputs_when_the_job_that_it_retries_goes(serve, gate):
    server = serve("--set", "keep_jobs_count=1", "--cpus", "1")
    first = server.submit(f"{gate}; echo $BATCH_INPUT", inputs=["a", "b"], hold=True)
    server.cancel(first)
    second = server.jobs.RetryJob(pb.RetryJobRequest(job_id=first)).job.job_id
    server.cancel(server.submit("true", hold=True))
    until(lambda: first not in ids_of(server) and not rows_in(server, "swept_lists"))
    server.kill()
    server.start()

    assert [task.input for task in server.tasks(second)] == ["a", "b"]


def test_the_database_shrinks_to_its_size_and_the_space_really_comes_back(serve):
    server = serve()
    for _ in range(30):
        server.cancel(server.submit(f"# {os.urandom(500_000).hex()}\ntrue", hold=True))
    server.stop()
    assert disk_of_database(server) > 30_000_000

    server.start("--set", "keep_database_size=15M")

    until(lambda: disk_of_database(server) < 15 * 2**20)
    assert ids_of(server) == list(range(16, 31))


@pytest.mark.parametrize(("setting", "kept"), [("keep_logs_size=2.5M", [3, 4]), ("keep_logs_for=1s", [])])
def test_logs_go_while_their_jobs_stay_and_readers_get_an_error(serve, cli, setting, kept):
    server = serve("--set", setting)
    for _ in range(4):
        server.wait(server.submit("head -c 1M /dev/urandom; exit 3"))

    until(lambda: sorted(map(int, os.listdir(server.home / "logs"))) == kept)

    assert ids_of(server) == [1, 2, 3, 4]
    until(lambda: server.tail(1) == ("[batchctl: retention has removed the logs of job 1.]\n", 100))
    assert "retention" in cli("logs", 1, code=125).stderr
    assert "exited with code 3" in cli("status", 1).stdout


@pytest.mark.parametrize("setting", ["keep_events_count=100", "keep_events_for=1s"])
def test_a_watcher_who_asks_for_events_that_were_removed_gets_an_error(serve, setting):
    server = serve("--set", setting)
    live = server.submit("true", hold=True)
    old = server.wait(server.submit(command=["true"], task_count=1000)).job_id

    until(lambda: rows_in(server, "event_runs", counted="total(length)") == 3)

    assert [event.job_id for event in server.events()] == [live] * 3
    assert len(server.events(live)) == 3
    with refused("OUT_OF_RANGE", f"job {old}"):
        server.events(old)
    with refused("OUT_OF_RANGE", "after_sequence") as caught:
        server.events(after_sequence=10)
    server.cancel(live)
    assert len(server.events(after_sequence=int(caught.value.details().split()[-1][:-1]))) == 3


def test_a_large_job_is_swept_away_in_steps_that_go_on_after_a_kill(serve):
    server = serve()
    job_id = server.submit("true", hold=True, inputs=[str(number) for number in range(100_000)])
    server.stop()
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:
        database.executemany(
            "INSERT INTO attempts (job_id, task_index, number, state, losses, requeues, is_retried)"
            " VALUES (?, ?, 0, 'cancelled', 0, 0, 0)",
            ((job_id, -index) for index in range(1, 300_000)),
        )
    server.start()

    deleting = server.jobs.DeleteJob.future(pb.DeleteJobRequest(job_id=job_id))
    until(lambda: server.status(job_id) == "UNSPECIFIED")
    server.add()
    assert rows_in(server, "attempts")  # That commit went between two steps.
    deleting.cancel()
    server.kill()
    server.start()

    until(lambda: not rows_in(server, "attempts", "list_chunks", "swept_jobs", "swept_lists"))
    until(lambda: disk_of_database(server) < 1_000_000)


def test_of_many_jobs_with_lists_of_their_own_no_row_is_left(serve):
    server = serve("--set", "keep_jobs_for=1s")
    requests = [pb.CreateJobRequest(spec={"run": "true", "hold": True, "inputs": [str(n)]}) for n in range(500)]
    job_ids = [call.result().job.job_id for call in list(map(server.jobs.CreateJob.future, requests))]

    server.jobs.BatchCancelJobs(pb.BatchCancelJobsRequest(job_ids=job_ids))

    until(lambda: not rows_in(server, "jobs", "event_runs", "endings", "list_chunks", "list_uses", "swept_lists"))


@pytest.mark.parametrize("setting", ["keep_logs_for=1s", "keep_logs_size=1B", "keep_jobs_for=1s"])
def test_the_logs_of_a_pools_ended_workers_go_and_that_of_the_live_one_stays(serve, setting):
    server = serve("--set", setting)
    worker = "echo warm; while echo next >&3 && read -r task <&3; do echo done >&3; done"
    with batchctl.Client(home=server.home) as client:
        pool = client.create_pool("warm", ["sh", "-c", worker], size=1, recycle_after=1)
        client.submit(pool="warm", array=2).wait(check=True)
        until(lambda: (server.home / "logs/segments").exists() and not os.listdir(server.home / "logs/segments"))
        assert until(lambda: b"".join(pool.logs(2))) == b"warm\n"
        with pytest.raises(batchctl.NotFound, match="Retention has removed it"):
            list(pool.logs(0))
        assert [event for event in server.events() if event.HasField("pool")]
