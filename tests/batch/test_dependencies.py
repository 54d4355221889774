"""Dependencies on a start, on tasks, on any of several and on a name. Each must also hold across a restart."""

import pytest

from batchctl import Client, InvalidRequest, NotFound
from batchctl.v1 import job_pb2
from batchctl.v1.spec_pb2 import CONDITION_FAILED, Dependency
from harness.conditions import until

SUCCEEDED, FAILED, CANCELLED = job_pb2.TASK_STATE_SUCCEEDED, job_pb2.TASK_STATE_FAILED, job_pb2.TASK_STATE_CANCELLED


def states_of(job):
    return [task.state for task in job.tasks()]


def why(job):
    return job.get().wait_reason.message


def test_each_task_follows_the_one_with_its_index_and_a_retry_does_too(client, gate, tmp_path):
    line = f"case $BATCH_TASK_INDEX in 0) {gate};; 1) test -e mended;; esac"
    first = client.submit(run=line, array=3, hold=True, workdir=tmp_path)
    early = client.submit(["true"], array=3, after=(first, "same_index"))
    first.release()
    until(lambda: states_of(early)[1:] == [CANCELLED, SUCCEEDED])
    late = client.submit(["true"], array=3, after=(first, "same_index"))
    until(lambda: states_of(late)[1:] == [CANCELLED, SUCCEEDED])
    assert why(late) == f"waits for the tasks of the same index in job {first.id}"

    gate.open()

    for job in (early, late):
        assert job.wait().failure.message == f"its dependency, task 1 of job {first.id}, had to succeed, but failed"
        assert states_of(job) == [SUCCEEDED, CANCELLED, SUCCEEDED]
    (tmp_path / "mended").touch()
    first.retry()
    assert early.retry().wait(check=True).tasks.total == 1


def test_a_cancel_of_a_million_tasks_lets_the_released_ones_finish(client, new_gate):
    stuck, working = new_gate(), new_gate()
    first = client.submit(run=f"test $BATCH_TASK_INDEX = 0 || {{ {stuck}; }}", array="0-1999998:2", max_parallel=1)
    second = client.submit(run=str(working), array="0-1999998:2", after=(first, "same_index"))
    working.wait_until_reached()

    first.cancel()
    first.wait()
    working.open()

    ended = second.wait()
    assert (ended.state, ended.tasks.succeeded, ended.tasks.cancelled) == (job_pb2.JOB_STATE_FAILED, 1, 999_999)


def test_a_job_waits_for_one_task_also_if_that_has_ended(client, gate):
    first = client.submit(run=f"test $BATCH_TASK_INDEX = 1 && exit 1; {gate}", array=2)

    client.submit(["true"], after=Dependency(job_id=first.id, task_index=1, condition=CONDITION_FAILED)).wait(
        check=True
    )
    unmet = client.submit(["true"], after=Dependency(job_id=first.id, task_index=1)).wait()

    assert unmet.failure.kind == job_pb2.FAILURE_KIND_DEPENDENCY
    with pytest.raises(NotFound):
        client.submit(["true"], after=Dependency(job_id=first.id, task_index=2))
    gate.open()


def test_a_delay_counts_from_the_start(client, gate):
    first = client.submit(run=str(gate))

    second = client.submit(["true"], after=(first, "started+0.3s")).wait(check=True)

    assert second.start_time.ToMilliseconds() - first.get().start_time.ToMilliseconds() >= 300
    gate.open()


def test_any_of_several_fails_only_with_the_last(client):
    one, two = (client.submit(["true"], hold=True) for _ in range(2))
    job = client.submit(["true"], after=[one, two], after_any=True)
    handler = client.submit(["true"], after=(one, "unsuccessful"))

    one.cancel()
    handler.wait(check=True)
    assert why(job) == f"waits for job {two.id} to succeed"
    two.cancel()

    assert job.wait().failure.kind == job_pb2.FAILURE_KIND_DEPENDENCY


def test_what_is_settled_stays_so_after_a_restart(serve, new_gate):
    server, gate = serve("--cpus", "8"), new_gate()
    with Client(home=server.home, start_server=False) as client:
        first = client.submit(run=f"test $BATCH_TASK_INDEX = 1 || {{ {gate}; }}", array=2, name="n")
        until(lambda: states_of(first)[1] == SUCCEEDED)
        done = client.submit(["true"])
        done.wait()
        met = [
            client.submit(["true"], hold=True, after=(first, "started")),
            client.submit(["true"], hold=True, after=Dependency(job_id=first.id, task_index=1)),
            client.submit(["true"], hold=True, after=[first, done], after_any=True),
        ]
        by_index = client.submit(["true"], hold=True, array=2, after=(first, "same_index"))
        same_named = [client.submit(["true"], name="n", after_same_name=True) for _ in range(2)]
        unmet = client.submit(["true"], after=(done, "failed"), wait_if_unmet=True)

        server.kill()
        server.start()

        for job in (*met, by_index):
            job.release()
        for job in met:
            job.wait(check=True)
        until(lambda: states_of(by_index) == [job_pb2.TASK_STATE_PENDING, SUCCEEDED])
        assert {why(job) for job in same_named} == {f"waits for job {first.id}, which has the same name"}
        assert unmet.get().wait_reason.kind == job_pb2.WAIT_KIND_DEPENDENCY_UNMET
        gate.open()
        assert by_index.wait(check=True).tasks.succeeded == len(list(by_index.attempts())) == 2
        one, two = (job.wait(check=True) for job in same_named)
        assert one.end_time.ToNanoseconds() <= two.start_time.ToNanoseconds()

        whole = client.submit(run="echo $OMP_NUM_THREADS", whole_node=True)
        assert b"".join(whole.logs(follow=True)) == b"8\n"


def test_the_command_and_a_file_take_a_task_and_a_delay(server, client, tmp_path):
    first = client.submit(["true"], array="3,5")
    (tmp_path / "job.yaml").write_text(f"run: 'true'\narray: 1-5:2\nafter: ['{first.id}.5:started+1s']\n")

    for arguments in (("-f", tmp_path / "job.yaml"), ("--after", f"{first.id}.5:started+1s", "--", "true")):
        job = client.job(int(server.cli("submit", *arguments).stdout))
        [dependency] = job.get().spec.after
        assert (dependency.task_index, dependency.delay.seconds) == (5, 1)


@pytest.mark.parametrize("options", [{"gang": 2}, {"in_order": True}, {"after_any": True}])
def test_same_index_is_refused_where_tasks_cannot_start_singly(client, options):
    with pytest.raises(InvalidRequest, match="starts each task by itself"):
        client.submit(["true"], after=(client.submit(["true"]), "same_index"), **options)
