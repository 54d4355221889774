"""Output files, variables that are filled in at each start, and indexes with gaps."""

import pytest

from batchctl import InvalidRequest
from harness.conditions import until


@pytest.mark.on_both_engines
def test_each_task_of_an_index_set_writes_its_own_files_as_it_runs(client, gate, tmp_path):
    job = client.submit(
        run=f'echo "out $RUN"; echo "err $BATCH_TASK_COUNT" >&2; {gate}',
        array="7,0-4:4",
        workdir=tmp_path,
        stdout_file="logs/{a}/$RUN.out",
        stderr_file=tmp_path / "${BATCH_TASK_INDEX}$$.err",
        env_patterns={"RUN": "${BATCH_CPUS}x${BATCH_TASK_INDEX:03d}"},
    )
    gate.wait_until_reached(3)

    for index in (0, 4, 7):
        out, err = tmp_path / f"logs/{{a}}/1x00{index}.out", tmp_path / f"{index}$.err"
        until(lambda: (out.read_text(), err.read_text()) == (f"out 1x00{index}\n", "err 3\n"))  # noqa: B023
    gate.open()
    job.wait(check=True)
    assert sorted(b"".join(job.logs(7)).splitlines()) == [b"err 3", b"out 1x007"]
    assert job.get().spec.task_indexes == "0-4:4,7"


@pytest.mark.parametrize(("append", "expected"), [(False, "1\ne\n"), (True, "old\n0\ne\n1\ne\n")])
def test_an_attempt_empties_its_file_unless_told_to_append(client, tmp_path, append, expected):
    (tmp_path / "out").write_text("old\n")
    line = "echo $BATCH_TASK_RETRY_ATTEMPT; echo e >&2; exit 1"

    client.submit(run=line, workdir=tmp_path, stdout_file="out", append_files=append, retries=1, retry_delay=0).wait()

    assert (tmp_path / "out").read_text() == expected


@pytest.mark.parametrize(("pattern", "cause"), [(".", "Is a directory"), ("$NOT_SET", "$NOT_SET, which is not set")])
def test_a_task_whose_file_cannot_be_opened_does_not_start(client, tmp_path, pattern, cause):
    job = client.submit(["touch", "ran"], workdir=tmp_path, stdout_file=pattern).wait()

    assert cause in job.failure.message
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_is_noted_in_the_log_which_stays_whole(client):
    job = client.submit(run="echo kept", stdout_file="/dev/full")

    job.wait(check=True)

    assert b"".join(job.logs()).startswith(b"kept\nbatchctl: stdout_file lacks the rest of the output")


def test_a_variable_whose_pattern_names_an_unset_one_is_not_set(client, monkeypatch):
    monkeypatch.setenv("AGAIN", "the submitter's")
    job = client.submit(run="echo ${AGAIN-unset}", env_patterns={"AGAIN": "$BATCH_RESTART_COUNT"})

    assert b"".join(job.logs(follow=True)) == b"unset\n"


def test_a_retry_of_an_index_set_runs_only_what_failed(client):
    job = client.submit(run="test $BATCH_TASK_INDEX = 10", array=range(0, 31, 10))
    job.wait()

    retry = job.retry()
    retry.wait()

    assert [task.task_index for task in retry.tasks()] == [0, 20, 30]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stdout_file": "${A.__class__}"}, "names no variable"),
        ({"env_patterns": {"A": "$B"}, "env": {"A": "1"}}, "given a value too"),
        ({"array": "5-1"}, "makes no task"),
        ({"array": "0-9:0"}, "makes no task"),
        ({"array": "1,,2"}, "is not an index"),
        ({"array": "0-999999:2,1-999999:2"}, "overlap"),
        ({"array": "1,3", "inputs": ["a", "b"]}, "has gaps"),
    ],
)
def test_bad_patterns_and_indexes_are_refused(client, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        client.submit(["true"], **options)


def test_files_are_written_with_the_rights_and_the_umask_of_the_submitter(team, tmp_path):
    (secret := tmp_path / "of-root").write_text("kept")
    secret.chmod(0o644)

    made = team.shell("ann", "umask 027; batchctl run --stdout-file d/out -- true; stat -c '%U %a' d d/out").stdout
    refused = team.shell("ann", f"batchctl run --stdout-file {secret} -- true", code=126).stderr

    assert made.split() == ["ann", "750", "ann", "640"]
    assert "Permission denied" in refused
    assert secret.read_text() == "kept"


def test_a_stop_message_ends_the_file_of_a_task_that_is_stopped_for_its_cause(client, tmp_path):
    messages = {"timeout": "late ${BATCH_TASK_INDEX:02d} at $BATCH_STOP_TIME", "stop": "cancelled"}
    options = {"workdir": tmp_path, "stdout_file": "$BATCH_TASK_INDEX", "stop_messages": messages}
    jobs = [
        client.submit(run="sleep 100", timeout=0.05, **options),
        client.submit(run="exit 1", array="1-1", **options),
    ]
    for job in jobs:
        job.wait()

    assert (tmp_path / "0").read_text().startswith("late 00 at 20")
    assert (tmp_path / "1").read_text() == ""
    with pytest.raises(InvalidRequest, match="memory_limit"):
        client.submit(run="true", stop_messages={"oom": "x"})
