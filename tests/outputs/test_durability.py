"""Outputs are synced before success, away from the runner, and survive its death."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from batchctl.runner.outputs.publisher import recover
from harness.conditions import comes_true, is_alive, until
from harness.outputs import kept_by, kept_in
from harness.server import cause_of, state_of

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
THREE_PARTS = 'for part in a b c; do echo new > "$BATCH_OUTPUT.$part"; done'


@pytest.fixture
def traced(serve, tmp_path):
    """A server whose system calls of these names go to the file `trace`. `inject` is as strace has it."""

    def start(calls, inject=None):
        options = ["-f", "-y", "-qq", "-o", tmp_path / "trace", "-e", f"trace={calls}"]
        if "signal" not in (inject or ""):  # With this only the traced calls stop, but strace can inject no signal.
            options.append("--seccomp-bpf")
        return serve("--cpus", "2", under=["strace", *options, *(["-e", f"inject={inject}"] if inject else [])])

    return start


@needs_strace
def test_a_file_is_synced_before_its_move_and_its_directory_before_the_success(traced, tmp_path):
    server = traced("fsync,fdatasync,renameat2")
    server.output_of('echo 1 > "$BATCH_OUTPUT"', output_dir=f"{tmp_path}/a/b/out")
    in_order = "".join(rf"fsync\(\d+<{re.escape(str(new))}>.*?" for new in (tmp_path / "a/b", tmp_path / "a", tmp_path))
    in_order += r"fsync\(\d+<\S+/0>.*renameat2\(.*fsync\(\d+<\S+/out>.*sync\(\d+<\S+batchctl\.db"
    assert comes_true(lambda: re.search(in_order, (tmp_path / "trace").read_text(), re.DOTALL))


@needs_strace
def test_a_move_that_fails_undoes_those_before_it(traced, make, tmp_path):
    make("out/0.a")
    server = traced("renameat2", inject="renameat2:error=EIO:when=2")
    job = server.wait(server.submit(THREE_PARTS, output_dir=f"{tmp_path}/out"))

    assert kept_by(job) == {"0.a": "new\n", "0.b": "new\n", "0.c": "new\n"}
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("0*")} == {"0.a": "out/0.a"}


@needs_strace
def test_an_output_is_moved_in_full_after_a_kill_between_its_parts(traced, published, tmp_path):
    server = traced("renameat2", inject="renameat2:signal=STOP:when=2")
    job_id = server.submit(THREE_PARTS, output_dir=f"{tmp_path}/out")
    until(lambda: len(list(tmp_path.glob("out/0.*"))) == 2)
    [runner] = (pid for pid in server.cli.runner_pids if children_of(pid))

    for pid in (runner, *children_of(runner)):
        os.kill(pid, signal.SIGKILL)

    assert cause_of(server.wait(job_id)) == "LOST"
    assert published() == {"0.a": "new", "0.b": "new", "0.c": "new"}


@needs_strace
def test_outputs_are_kept_apart_on_a_file_system_with_no_attributes_and_only_a_plain_rename(traced, tmp_path):
    calls = "lsetxattr,lgetxattr,renameat2"
    server, out = traced(calls, inject=f"{calls}:error=ENOSYS"), tmp_path / "out"
    line = 'echo $BATCH_JOB_ID.$BATCH_TASK_INDEX > "${BATCH_OUTPUT%/*}/one"'
    server.output_of(line, output_dir=str(out))
    server.output_of("true")

    job = server.wait(server.submit(line, task_count=2, output_dir=str(out)))

    assert {(out / "one").read_text(), kept_by(job)["one"]} == {"3.0\n", "3.1\n"}


def test_what_a_lost_attempt_wrote_is_kept_until_its_output_is_published(serve, gate, published, tmp_path):
    server, line = serve(), f'echo result > "$BATCH_OUTPUT"; {gate}'
    job_id = server.submit(line, output_dir=f"{tmp_path}/out")
    gate.wait_until_reached()

    os.kill(*server.cli.runner_pids, signal.SIGKILL)

    assert kept_by(server.wait(job_id)) == {"0": "result\n"}
    gate.open()
    server.output_of(line, output_dir=f"{tmp_path}/out")
    assert published() == {"0": "result"}


def children_of(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def test_a_slow_publication_delays_no_other_job_and_outlives_its_process(serve, make, published, tmp_path):
    make("out/0")
    server = serve("--cpus", "2")
    lock = os.open(tmp_path / "out", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)  # An output is replaced under this lock.
    slow = server.submit('echo new > "$BATCH_OUTPUT"', output_dir=f"{tmp_path}/out")
    until(lambda: any(map(os.listxattr, tmp_path.glob("out/.*/new/*/0"))))
    [publisher] = (child for pid in server.cli.runner_pids for child in children_of(pid))

    server.output_of('echo 1 > "$BATCH_OUTPUT"', output_dir=f"{tmp_path}/other")
    os.kill(publisher, signal.SIGKILL)
    until(lambda: not is_alive(publisher))
    assert server.state(slow) == "RUNNING"
    os.close(lock)

    assert (server.outcome(slow), published()) == ("SUCCEEDED", {"0": "new"})


@pytest.mark.parametrize(("exit_code", "left"), [(0, ["0"]), (1, [])])
def test_a_tree_that_is_deeper_than_a_path_can_name_is_published_or_deleted(run, tmp_path, exit_code, left):
    deep = "import os\nos.chdir(os.path.dirname(os.environ['BATCH_OUTPUT']))\n"
    deep += f"for _ in range(2500): os.mkdir('0'); os.chdir('0')\nraise SystemExit({exit_code})"
    try:
        assert run([sys.executable, "-c", deep]).exit_code == exit_code
        assert os.listdir(tmp_path / "out") == left
    finally:
        subprocess.run(["rm", "-rf", tmp_path / "out"], check=True)


@pytest.mark.on_both_engines
def test_a_workers_output_waits_until_it_is_closed(client, published, tmp_path):
    worker = """while echo next >&3 && read -r task <&3; do
        exec 4> "$(sed 's/.*"output":"\\([^"]*\\)".*/\\1/' <<< "$task")"
        (sleep 0.3; echo late >&4) & exec 4>&-; echo done >&3
    done"""
    pool = client.create_pool("late", ["bash", "-c", worker], size=1)
    try:
        job = client.submit(pool="late", array=3, output_dir=tmp_path / "out").wait(60)
        assert (state_of(job), published()) == ("SUCCEEDED", {"0": "late", "1": "late", "2": "late"})
    finally:
        pool.delete()


def test_short_tasks_share_scratch_directories_and_see_nothing_of_each_other(serve, published, tmp_path):
    server = serve("--cpus", "2")
    line = 'cd "${BATCH_OUTPUT%/*}"; shopt -s nullglob; echo "${PWD%/new/*}" * > "$BATCH_OUTPUT"; : > same'
    server.output_of(line, task_count=300, output_dir=f"{tmp_path}/out")

    found = published()
    assert (len(os.listdir(tmp_path / "out")), found.pop("same")) == (301, "")
    assert all(" " not in text for text in found.values())
    assert len(set(found.values())) < 300


def test_what_a_task_of_an_older_runner_wrote_right_into_its_scratch_directory_is_kept(make, tmp_path):
    make("out/.batchctl-old-1.0.0/0")
    assert list(kept_in(recover(f"{tmp_path}/out/.batchctl-old-1.0.0", partial=""))) == ["0"]


def test_a_very_deep_input_has_its_output_published(run, tmp_path):
    deep = "d/" * 1200
    try:
        subprocess.run(f"mkdir -p in/{deep} && echo hi > in/{deep}f", shell=True, cwd=tmp_path, check=True)
        assert state_of(run('cp "$BATCH_INPUT" "$BATCH_OUTPUT"', "in/**")) == "SUCCEEDED"
        assert (tmp_path / f"out/{deep}f").read_text() == "hi\n"
    finally:
        subprocess.run(["rm", "-rf", "in", "out"], cwd=tmp_path, check=True)


def test_a_very_deep_output_is_copied_to_another_file_system(run, tmp_path):
    deep, far = "d/" * 1200, tempfile.mkdtemp(dir="/dev/shm")
    try:
        (tmp_path / "out").mkdir()
        (tmp_path / "out/far").symlink_to(far)
        job = run(f'cd "${{BATCH_OUTPUT%/*}}"; mkdir -p far/{deep}; echo hi > far/{deep}f')
        assert state_of(job) == "SUCCEEDED", job.failure.message
        assert os.path.getsize(f"{far}/{deep}f") == 3
    finally:
        subprocess.run(["rm", "-rf", far, tmp_path / "out"], check=True)
