"""Small logs share segments, and keep every promise that a log with its own file keeps."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from batchctl.data.log_segments import SmallLog
from batchctl.data.log_store import LogStore
from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import until
from harness.server import cause_of, refused

# What it prints is not in its text, which the database has too.
SECRET, PRINTS_SECRET = b"secret-42", "echo secret-$((6 * 7))"
LARGE = "head -c 5000 /dev/zero"


def files_with(text, home):
    """Files come and go meanwhile."""
    found = []
    for path in home.rglob("*"):
        try:
            found += [path] * (text in path.read_bytes())
        except OSError:
            continue
    return found


def disk_of_logs(server):
    return sum(512 * path.stat().st_blocks for path in (server.home / "logs").rglob("*"))


def pieces_of(server, job_id, **fields):
    return server.jobs.ReadLog(pb.ReadLogRequest(job_id=job_id, **fields))


def delete(server, job_id):
    server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id))


def test_separate_jobs_share_a_segment_and_deleting_some_frees_and_erases_theirs(serve):
    server = serve()
    jobs = [server.submit(f"{PRINTS_SECRET}; head -c 3000 /dev/zero" if n % 10 == 0 else "echo hi") for n in range(70)]
    assert {server.outcome(job_id) for job_id in jobs} == {"SUCCEEDED"}
    assert files_with(SECRET, server.home / "logs") == [server.home / "logs/segments/1"]

    for job_id in jobs[::10]:
        delete(server, job_id)

    assert not files_with(SECRET, server.home)
    assert disk_of_logs(server) <= 200 * len(jobs)
    assert {server.log(job_id) for job_id in set(jobs) - set(jobs[::10])} == {b"hi\n"}


@pytest.mark.on_both_engines
def test_a_follower_sees_each_byte_at_once_and_once_while_the_log_moves_into_a_file(server, gate):
    job_id = server.submit(f"env printf 'a%%\\n\\377'; {gate}; {LARGE}")  # The shell's own would write twice.
    stream = (piece.data for piece in pieces_of(server, job_id, follow=True) if piece.data)

    assert next(stream) == server.log(job_id) == b"a%\n\xff"
    assert not (server.home / f"logs/{job_id}").exists()
    gate.open()
    assert b"".join(stream) == bytes(5000)
    assert (server.home / f"logs/{job_id}/run.log").read_bytes() == b"a%\n\xff" + bytes(5000)


def test_a_small_log_keeps_its_times_its_offsets_and_its_last_lines(server):
    job_id = server.wait(server.submit("echo one; sleep 0.3; echo two; echo three")).job_id

    timed = [piece for piece in pieces_of(server, job_id, timestamps=True) if piece.data]
    assert timed[0].data == b"one\n"
    assert timed[1].time.ToMilliseconds() - timed[0].time.ToMilliseconds() > 0
    assert (server.log(job_id, offset=5), server.tail(job_id, tail=2)) == (b"wo\nthree\n", ("two\nthree\n", 0))


def test_a_running_tasks_small_log_survives_its_server_and_its_runner(serve, gate):
    server = serve()
    job_id = server.submit(f"echo so far; {gate}")
    until(lambda: server.log(job_id))
    [runner] = server.cli.runner_pids

    server.kill()
    server.start()
    until(lambda: server.log(job_id) == b"so far\n")
    server.kill()
    os.kill(runner, signal.SIGKILL)
    server.start()

    assert (cause_of(server.wait(job_id)), server.log(job_id)) == ("LOST", b"so far\n")


def test_the_copy_from_a_commit_that_a_crash_cut_short_is_erased_too(serve, gate):
    server = serve()
    job_id = server.submit(f"{PRINTS_SECRET}; {gate}")
    gate.wait_until_reached()
    server.kill()
    filler = (99, 0, 0), SmallLog(bytes(200_000))  # The next log goes into another segment.
    LogStore(server.home / "logs").segments.append([((job_id, 0, 0), SmallLog(SECRET)), filler], disk_floor=0)
    gate.open()
    server.start()
    assert server.log(server.wait(job_id).job_id) == SECRET + b"\n"

    delete(server, job_id)

    assert not files_with(SECRET, server.home)


def test_what_a_power_cut_takes_from_a_log_is_reported_and_spares_its_neighbours(serve):
    server = serve()
    damaged, whole, large = (server.wait(server.submit(line)).job_id for line in ("echo one", "echo two", LARGE))
    segment = server.home / "logs/segments/1"
    segment.write_bytes(segment.read_bytes().replace(b"one", bytes(3)) + bytes(10))
    os.truncate(server.home / f"logs/{large}/run.log", 1000)

    with refused("OUT_OF_RANGE", "is missing"):
        server.log(damaged)
    assert (server.log(whole), server.output_of("echo three")) == (b"two\n", "three\n")
    assert "4,000 bytes were not kept" in server.tail(large)[0]

    shutil.rmtree(server.home / "logs")
    assert server.output_of("echo four") == "four\n"
    with refused("OUT_OF_RANGE", "is missing"):
        server.log(whole)


def test_below_the_floor_of_free_disk_a_small_log_becomes_a_gap(serve):
    server = serve()
    job_id = server.submit("echo hi", hold=True)
    server.stop()
    server.start("--set", "min_free_disk=1000T")
    server.cli("release", job_id)
    server.wait(job_id)  # Until then the log is in memory.

    assert server.tail(job_id) == ("\n[batchctl: 3 bytes were not kept]\n", 0)


def test_a_job_of_add_job_has_the_file_that_its_reply_promises(server):
    added = server.sky.AddJob(sky.AddJobRequest())
    server.sky.QueueJob(sky.QueueJobRequest(job_id=added.job_id, codegen="echo hi"))
    server.wait(added.job_id)

    assert Path(added.log_dir, "run.log").read_text() == "hi\n"


def test_asking_for_a_jobs_directory_gives_its_small_logs_files_that_go_with_the_job(server):
    job_id = server.wait(server.submit(f"{PRINTS_SECRET} $BATCH_TASK_INDEX", task_count=2)).job_id

    directory = Path(server.sky.GetLogDirsForJobs(sky.GetLogDirsForJobsRequest(job_ids=[job_id])).job_log_dirs[job_id])

    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert files == {"run.log": SECRET + b" 0\n", "1.0.log": SECRET + b" 1\n"}
    delete(server, job_id)
    assert not directory.exists()


def test_keep_logs_size_counts_what_small_logs_take_in_their_segment(serve):
    server = serve("--set", "keep_logs_size=20K")
    jobs = [server.wait(server.submit("yes '' | head -c 4000")).job_id for _ in range(3)]  # 12 KB each, with escapes

    until(lambda: (server.home / "logs/segments/1").stat().st_size < 20_000)
    assert server.log(jobs[-1]) == b"\n" * 4000


def test_a_runner_that_does_not_answer_holds_up_no_deletion_and_erases_when_it_can(serve):
    server = serve()
    job_id = server.wait(server.submit(PRINTS_SECRET)).job_id
    [runner] = server.cli.runner_pids
    os.kill(runner, signal.SIGSTOP)
    try:
        delete(server, job_id)
        until(lambda: [path.parts[-3] for path in files_with(SECRET, server.home)] in ([], ["runners"]))
    finally:
        os.kill(runner, signal.SIGCONT)

    until(lambda: not files_with(SECRET, server.home))
