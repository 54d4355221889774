"""What a task finds when it starts."""

import pytest

from batchctl.runner.linux import give_up_oom_protection
from batchctl.v1.job_service_pb2 import CreateJobRequest
from harness.conditions import stays_asleep, until
from harness.server import cause_of

pytestmark = pytest.mark.on_both_engines


def test_a_task_has_no_stdin_no_descriptor_of_ours_and_default_signals(server):
    assert server.output_of(command=["readlink", "/proc/self/fd/0"]) == "/dev/null\n"
    assert server.output_of(command=["ls", "/proc/self/fd"]).split() == ["0", "1", "2", "3"]
    masks = server.output_of(command=["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2]
    assert [int(mask, 16) & (2**31 - 1) for mask in masks] == [0, 0]


def test_a_task_inherits_no_signal_that_the_servers_starter_ignored_or_blocked(serve):
    server = serve(under=["env", "--ignore-signal=HUP,QUIT,USR1,TTOU", "--block-signal=USR2,ALRM"])
    masks = server.output_of(command=["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2]
    assert [int(mask, 16) & (2**31 - 1) for mask in masks] == [0, 0]


def test_a_task_starts_under_a_limit_on_descriptors_that_its_runner_has_passed(server, gate):
    server.submit(gate, task_count=8, resources={"cpus": 0.01})
    gate.wait_until_reached(8)
    request = CreateJobRequest(spec={"run": "ulimit -Sn"}, inheritance={"limits": {"nofile": 16}})
    assert server.log(server.jobs.CreateJob(request).job.job_id, follow=True) == b"16\n"


def test_stdout_and_stderr_keep_their_order_and_cannot_be_truncated(server):
    assert server.output_of("echo 1; echo 2 >&2; echo 3 > /dev/stdout; echo 4 > /dev/stderr") == "1\n2\n3\n4\n"


def test_a_task_knows_who_it_is(server):
    job_id = server.submit("echo $BATCH_JOB_ID $BATCH_TASK_INDEX $BATCH_TASK_COUNT $BATCH_TASK_RETRY_ATTEMPT")
    assert server.log(job_id, follow=True) == b"%d 0 1 0\n" % job_id


def test_a_task_gets_nothing_of_the_servers_environment(serve):
    server = serve(env={"OF_THE_SERVER": "1", "BATCHCTL_TOKEN": "secret"})
    environment = server.output_of(command=["env"])
    assert "OF_THE_SERVER" not in environment
    assert "secret" not in environment


def test_thread_pools_are_sized_to_the_shape_unless_the_user_says_otherwise(server):
    spec = {"command": ["printenv", "OMP_NUM_THREADS"], "resources": {"cpus": 2}}
    assert server.output_of(**spec) == "2\n"
    assert server.output_of(**spec, env={"OMP_NUM_THREADS": "7"}) == "7\n"


def test_a_script_of_500_kb_runs(server):
    assert server.output_of("# padding\n" * 50_000 + "echo end") == "end\n"


def test_steps_run_in_order_until_one_fails(server):
    job = server.wait(server.submit(steps=[{"run": "echo 1"}, {"command": ["sh", "-c", "exit 3"]}, {"run": "echo 3"}]))
    assert (job.exit_code, server.log(job.job_id)) == (3, b"1\n")


def test_a_step_finds_the_program_that_an_earlier_one_has_put_first_in_its_path(server, tmp_path):
    install = f"printf '#!/bin/sh\\necho new' > {tmp_path}/sh; chmod +x {tmp_path}/sh"
    steps = [{"command": ["sh", "-c", install]}, {"command": ["sh", "-c", "echo old"]}]
    assert server.output_of(steps=steps, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}) == "new\n"


@pytest.mark.parametrize(
    ("content", "mode", "words"),
    [
        ("#!/bin/sh\n", 0o644, "Permission denied"),
        ("echo no shebang\n", 0o755, "no #! line"),
        ("#!/bin/sh\r\n", 0o755, "CRLF"),
    ],
)
def test_a_program_that_cannot_run_says_why(server, tmp_path, content, mode, words):
    program = tmp_path / "program"
    program.write_text(content)
    program.chmod(mode)

    job = server.wait(server.submit(command=[str(program)]))

    assert cause_of(job) == "COULD_NOT_START"
    assert words in job.failure.message


def test_a_missing_working_directory_is_named(server):
    assert "/no/such/place" in server.wait(server.submit("true", workdir="/no/such/place")).failure.message


def test_our_own_shortage_of_descriptors_only_delays_a_start(serve, gate):
    server = serve("--cpus", "200", under=["prlimit", "--nofile=128"])
    job_ids = [server.submit(f"echo hi; {gate}") for _ in range(200)]
    gate.wait_until_reached(20)

    gate.open()

    assert {server.outcome(job_id) for job_id in job_ids} == {"SUCCEEDED"}
    assert {server.log(job_id) for job_id in job_ids} == {b"hi\n"}


def test_the_runner_gives_up_protection_from_the_oom_killer_and_keeps_a_penalty(tmp_path):
    score = tmp_path / "oom_score_adj"  # Only a privileged process may lower its real one.
    for before, after in (("-900", "0"), ("300", "300")):
        score.write_text(before)
        give_up_oom_protection(str(score))
        assert score.read_text() == after


def test_an_idle_server_and_its_runner_do_no_work(serve):
    server = serve()
    server.output_of("true")
    until(lambda: stays_asleep(server.process.pid, *server.cli.runner_pids))


def test_a_later_caller_does_not_get_the_hard_limit_of_the_shell_that_started_the_server(cli, gate):
    first = cli.shell(f"ulimit -n 256; batchctl submit --cpus 0.1 -c '{gate}'").stdout.strip()
    gate.wait_until_reached()

    result = cli.shell("ulimit -Sn 777; batchctl run --cpus 0.1 -c 'ulimit -Sn'")

    assert result.stdout == "777\n"
    assert "RLIMIT" not in result.stderr
    gate.open()
    cli("wait", first)


def test_a_server_that_an_operator_started_is_not_replaced_and_its_hard_limit_is_named(serve, cli):
    server = serve(under=["prlimit", "--nofile=256"])
    result = cli.shell("ulimit -Sn 777; batchctl run -c 'ulimit -Sn'")
    assert (result.stdout, cli.server_pid) == ("256\n", server.process.pid)
    assert "256 for RLIMIT_NOFILE" in result.stderr


def test_a_task_that_changes_or_deletes_its_script_leaves_the_next_its_own(server):
    for damage in ('echo "exit 3" > "$0"', 'rm "$0"', 'chmod 0 "$0"'):
        job_id = server.submit(f"echo $BATCH_TASK_INDEX; {damage}; exit", task_count=3, max_parallel=1)
        assert server.outcome(job_id) == "SUCCEEDED"
        assert server.log(job_id, task_index=2) == b"2\n"


def test_the_path_of_a_script_never_leads_to_that_of_a_later_job(server):
    assert len({server.output_of(f'echo "$0" # {number}') for number in range(3)}) == 3


def test_a_program_that_goes_between_two_tasks_is_named_as_missing(server, tmp_path):
    (program := tmp_path / "once").write_text('#!/bin/sh\nrm "$0"')
    program.chmod(0o755)

    job_id = server.submit(command=["once"], env={"PATH": f"{tmp_path}:/bin"}, task_count=2, max_parallel=1)

    assert "no program 'once'" in server.wait(job_id).failure.message
    assert [attempt.exit_code for attempt in server.attempts(job_id)] == [0, 127]
