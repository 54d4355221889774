"""Programs that do a task's work inside its slot, and gangs whose command runs once."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchctl import Client, InvalidRequest
from batchctl.v1 import job_pb2
from harness.conditions import until


def execs_of(job):
    return sum("exec " in str(event) for event in job.events())


@pytest.mark.on_both_engines
def test_a_leader_runs_once_and_starts_programs_in_the_other_tasks(client, server, tmp_path):
    inside = "sh -c 'echo rank $NODE_RANK in $(basename $PWD)'"
    line = f"echo leader $1; {sys.executable} -m batchctl exec $BATCH_JOB_ID --task 1 --cpus 1 --workdir d -- {inside}"
    job = client.submit(
        run=line,
        arguments=["a b"],
        setup="mkdir -p d",
        gang=2,
        leader_only=True,
        workdir=tmp_path,
        stdout_file="out",
        env={"BATCHCTL_HOME": server.home},
    )

    assert job.wait(check=True).exit_code == 0
    assert (tmp_path / "out").read_text() == "leader a b\nrank 1 in d\n"


def test_the_leader_alone_reads_stdin_and_gives_the_exit_code(client):
    job = client.submit(run="read code; exit $code", gang=2, leader_only=True, stdin=True)

    assert job.attach(b"7\n").wait().exit_code == 7
    assert [task.latest_attempt.failure.kind for task in job.tasks()] == [
        job_pb2.FAILURE_KIND_EXIT_CODE,
        job_pb2.FAILURE_KIND_GANG,
    ]


def test_a_share_waits_until_the_group_that_holds_it_has_ended(client, new_gate, tmp_path):
    whole, held = new_gate(), new_gate()
    job = client.submit(run=str(whole), cpus=2, workdir=tmp_path)
    whole.wait_until_reached()
    group = [job.exec(["bash", "-c", f"{held}; echo held >> order"], cpus=2, group="g") for _ in range(2)]

    with ThreadPoolExecutor() as threads:
        last = threads.submit(lambda: job.exec(["echo", "last"], cpus=1, stdout_file="order", append_files=True).wait())
        until(lambda: execs_of(job) == 3)
        assert job.exec(["true"], cpus=0).wait().exit_code == 0
        held.open()

    assert [one.exit_code for one in (last.result(), *(process.wait() for process in group))] == [0, 0, 0]
    assert (tmp_path / "order").read_text() == "held\nheld\nlast\n"
    with pytest.raises(InvalidRequest, match="the 2 that the task has"):
        job.exec(["true"], cpus=3)
    whole.open()


def test_a_part_of_the_work_is_stopped_with_its_task_and_hung_up_on_when_its_caller_goes(client, gate, tmp_path):
    job = client.submit(run=str(gate), workdir=tmp_path)
    gate.wait_until_reached()
    line = f'for s in HUP TERM; do trap "echo $s >> $0; exit" $s; done; ({gate}) & wait'
    left, kept = (job.exec(["bash", "-c", line, name], cpus=0) for name in ("left", "kept"))
    gate.wait_until_reached(3)

    left.close()
    until((tmp_path / "left").exists)
    job.cancel()
    kept.wait()

    assert [(tmp_path / name).read_text() for name in ("left", "kept")] == ["HUP\n", "TERM\n"]


def test_shares_have_their_own_gpus_and_outlast_the_server(serve, new_gate):
    server, whole, part = serve("--gpus", "2"), new_gate(), new_gate()
    with Client(home=server.home, start_server=False) as client:
        job = client.submit(run=str(whole), gpus=2)
        whole.wait_until_reached()
        line = f"{part}; echo $CUDA_VISIBLE_DEVICES $BATCH_TASK_INDEX; exit 3"
        env = {"CUDA_VISIBLE_DEVICES": "9", "BATCH_TASK_INDEX": "9"}
        processes = [job.exec(["bash", "-c", line], gpus=1, env=env) for _ in range(2)]
        part.wait_until_reached(2)

        server.kill()
        part.open()
        server.start("--gpus", "2")

        assert [(one.read().stdout, one.wait().exit_code) for one in processes] == [(b"0 0\n", 3), (b"1 0\n", 3)]
        assert len(part.pids) == 2
        one_after_another = [job.exec(["printenv", "CUDA_VISIBLE_DEVICES"], gpus=1).read().stdout for _ in range(2)]
        assert sorted(one_after_another) == [b"0\n", b"1\n"]
        whole.open()
        job.wait(check=True)


def test_a_follower_may_leave_its_output_unwritten(client, tmp_path):
    client.submit(run='echo done > "$BATCH_OUTPUT"', gang=2, leader_only=True, output_dir=tmp_path).wait(check=True)

    assert [path.name for path in tmp_path.iterdir()] == ["0"]
