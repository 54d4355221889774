"""The commands, as a person or a script uses them."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness.conditions import is_alive


@pytest.mark.parametrize(
    ("arguments", "code", "stdout"),
    [
        (["--", "echo", "$HOME; *", "--name"], 0, "$HOME; * --name\n"),
        (["-c", "echo $((1 + 1)) >&2; exit 7"], 7, "2\n"),
        (["-c", "kill -TERM $$"], 128 + signal.SIGTERM, ""),
        (["--", "no-such-program"], 127, ""),
    ],
)
def test_run_shows_the_output_and_exits_with_the_tasks_code(b, arguments, code, stdout):
    assert b("run", *arguments, code=code).stdout == stdout


def test_a_job_runs_as_it_would_have_in_the_callers_shell(b, tmp_path):
    result = b("run", "--env", "B=flag", "-c", "pwd; echo $A $B", cwd=tmp_path, env={"A": "shell", "B": "shell"})
    assert result.stdout == f"{tmp_path}\nshell flag\n"


def test_another_server_gets_only_what_the_flags_name(server, cli):
    env = {"BATCHCTL_SERVER": server.address, "A": "private"}
    result = cli("run", "--env", "B=flag", "-c", "pwd; echo ${A-unset} $B", env=env)

    directory, variables = result.stdout.splitlines()
    assert (os.path.dirname(directory), variables) == (f"{server.home}/scratch", "unset flag")
    assert not cli.home.exists()


def test_bytes_that_are_not_utf8_arrive_unchanged(b, tmp_path):
    odd = os.fsdecode(b"caf\xe9\xf4\x8f\xba\x80")
    (tmp_path / odd).mkdir()
    script = 'printf "%s|" "$1" "$A" "$B" "${PWD##*/}"'

    result = b("run", f"--env=B={odd}", "sh", "-c", script, "-", odd, env={"A": odd}, cwd=tmp_path / odd, text=False)

    assert result.stdout == os.fsencode(f"{odd}|" * 4)


def test_wait_exits_with_the_first_code_that_applies(server, b, gate):
    good, bad, running, cancelled = (server.submit(line) for line in ("true", "false", gate, gate))
    server.cancel(cancelled)

    b("wait", good)
    b("wait", good, cancelled, code=103)
    assert "exited with code 1" in b("wait", good, bad, cancelled, code=100).stderr
    b("wait", bad, running, "--timeout", "0.1", code=101)
    b("wait", running, 10**9, code=102)


def test_following_a_job_that_has_not_started_waits_and_exits_as_wait_does(serve, gate):
    server = serve("--cpus", "1")
    server.submit(gate)
    silent, failing = server.submit("true"), server.submit("echo oops; exit 3")
    followers = [server.cli.start("logs", "-f", job_id) for job_id in (silent, failing)]

    gate.open()

    assert (*followers[0].communicate(), followers[0].returncode) == ("", "", 0)
    assert (followers[1].communicate()[0], followers[1].returncode) == ("oops\n", 100)


def test_timestamps_start_each_line(server, b):
    job_id = server.wait(server.submit("echo one; sleep 0.3; echo two")).job_id
    first, second = b("logs", job_id, "--timestamps").stdout.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} one", first)
    assert first[:23] < second[:23]


def test_selectors_pick_the_jobs_to_cancel(serve, gate):
    server = serve("--cpus", "1")
    for name, team in (("a", "x"), ("train-1", "x"), ("train-2", "y"), ("b", "y"), ("c", "z"), ("d", "z"), ("e", "z")):
        server.submit(gate, name=name, labels={"team": team})

    def cancelled_after(*selectors):
        server.cli("cancel", *selectors)
        listing = json.loads(server.cli("ls", "--state", "cancelled", "--json").stdout)
        return sorted(int(job["jobId"]) for job in listing["jobs"])

    assert cancelled_after("--name", "train-*", "--label", "team=y") == [3]
    assert cancelled_after("last") == [3, 7]
    assert cancelled_after("4-5") == [3, 4, 5, 7]
    assert cancelled_after("--state", "queued") == [2, 3, 4, 5, 6, 7]


def test_users_text_cannot_move_the_cursor_or_forge_a_row(server, b):
    job_id = server.submit("true", name="a\x1b[2J\n99 [red]b", labels={"k": "\x07"})
    for output in (b("ls", "--limit", 1).stdout, b("status", job_id).stdout):
        assert "a\\x1b[2J\\n99 [red]b" in output
        assert output.replace("\n", "").isprintable()


def test_output_ends_quietly_under_head(server, b):
    job_id = server.wait(server.submit("seq 1000000")).job_id
    result = b.shell(f"batchctl logs {job_id} | head -1")
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_ctrl_c_on_run_says_what_became_of_the_job(b, gate):
    run = b.start("run", "-c", f"echo started; {gate}")
    assert run.stdout.readline() == "started\n"
    [pid] = gate.wait_until_reached()

    run.send_signal(signal.SIGINT)

    assert run.wait() == -signal.SIGINT
    assert "goes on" in run.stderr.read()
    assert is_alive(pid)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["submit"], "Error: say what to run"),
        (["submit", "-c", "true", "--", "true"], "say what to run"),
        (["submit", "--grace", "5 parsecs", "true"], "not a duration"),
        (["submit", "--cpus", "lots", "true"], "not a number of CPUs"),
        (["submit", "--env", "A", "true"], "KEY=VALUE"),
        (["submit", "--memory", "512", "true"], "as in 512M"),
        (["submit", "--gpus", "1.5", "true"], "not a number of GPUs"),
        (["submit", "--array", "9-1", "true"], "rising range"),
        (["submit", "--array", "2", "--each-line", "-", "true"], "Give only one"),
        (["submit", "--skip-existing", "true"], "needs --each-file"),
        (["submit", "--after", "1:exploded", "true"], ":finished"),
        (["submit", "--retry-on", "1,x", "true"], "not an exit code"),
        (["submit", "--resource", "downloads", "true"], "NAME=N"),
        (["submit", "--start-after", "25:00", "true"], "not a time"),
        (["submit", "--placement", "wide", "true"], "pack, spread"),
        (["ls", "--limit", "0"], "1 or more"),
        (["stat"], "Did you mean 'status'?"),
        (["update", "1"], "say what to change"),
        (["wait"], "name the jobs"),
        (["cancel", "7-3"], "rising range"),
        (["status", "seven"], "not a job's id"),
        (["ls", "--state", "asleep"], "not one of"),
    ],
)
def test_wrong_usage_exits_2_and_starts_no_server(cli, arguments, words):
    assert words in cli(*arguments, code=2).stderr
    assert not cli.home.exists()


@pytest.mark.parametrize("command", ["status", "logs", "cancel", "events", "tasks", "retry", "rm"])
def test_an_unknown_job_is_one_line_and_exit_125(b, command):
    result = b(command, 10**9, code=125)
    assert re.fullmatch(r"error: there is no job 1000000000.*\n", result.stderr)
    assert not result.stdout


def test_a_proxy_is_bypassed_and_still_reaches_the_task(server, b):
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:1")
    assert b("run", "printenv", "http_proxy", env=proxies).stdout == "http://127.0.0.1:1\n"
    b("ls", env=proxies | {"BATCHCTL_SERVER": server.address})


def test_a_server_older_than_the_command_gets_one_line(cli):
    old = grpc.server(ThreadPoolExecutor(1))
    port = old.add_insecure_port("127.0.0.1:0")
    old.start()
    try:
        result = cli("ls", "--json", env={"BATCHCTL_SERVER": f"127.0.0.1:{port}"}, code=125)
    finally:
        old.stop(None)
    assert re.fullmatch(r"error: .*older.*\n", result.stderr)
    assert not result.stdout


def test_waiting_for_what_matches_no_job_is_an_error(b):
    b("wait", "--name", "a typo", code=102)
    b("wait", "900000-900099", code=102)


def test_help_lists_every_command_and_explains_arguments(cli):
    assert re.search(r"(?s)\n  submit +Queue a job.*\btoken\b", cli("--help").stdout)
    assert "Arguments:\n  ID  A job's id, or `last`.\n" in cli("status", "-h").stdout


def test_ctrl_c_ends_any_command_by_that_signal(server, b, gate):
    follower = b.start("events", "-f", server.submit(gate))
    assert follower.stdout.readline()

    follower.send_signal(signal.SIGINT)

    assert (follower.wait(), follower.stderr.read()) == (-signal.SIGINT, "")


def test_without_a_home_named_the_state_directory_has_it(cli):
    def home(state):
        env = {"BATCHCTL_HOME": "", "XDG_STATE_HOME": state}
        return cli.shell("python -c 'from batchctl.home import Home; print(Home.locate().path)'", env=env).stdout

    assert home("/state") == "/state/batchctl\n"
    assert home("") == home("relative") == f"{cli.directory}/.local/state/batchctl\n"


def test_a_closed_stdout_is_no_error(b):
    assert not b.shell("batchctl run -- echo hi >&-").stderr


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_stderr_that_takes_nothing_changes_neither_stdout_nor_the_exit_code(b, redirection):
    assert not b.shell(f"batchctl status {10**9} {redirection}", code=125).stdout
    assert b.shell(f"batchctl run -c 'echo hi; exit 7' {redirection}", code=7).stdout == "hi\n"


@pytest.mark.parametrize("command", ["--help", "submit true", "run echo hi"])
def test_a_full_disk_under_stdout_is_one_line_and_exit_125(b, command):
    result = b.shell(f"PYTHONUNBUFFERED= batchctl {command} >/dev/full", code=125)
    assert result.stderr == "error: cannot use the output: No space left on device.\n"


def test_an_error_names_only_options_that_the_command_has(b):
    assert b("pool", "resize", "any", 0, code=125).stderr.count("--size") == 0
    assert "--memory" in b("submit", "--pool", "any", "--memory", "1G", code=125).stderr


def test_all_logs_of_a_huge_job_skip_the_tasks_that_never_started(server, b, gate):
    job_id = server.submit(f"echo hi; {gate}", task_count=10_000_000, max_parallel=1)
    gate.wait_until_reached()
    server.cancel(job_id)
    assert b("logs", job_id, "--all").stdout.startswith("hi\n")


SHOW_ENVIRONMENT = "env | grep -v -e ^BATCH -e ^_= -e ^SHLVL= -e ^OMP_NUM_THREADS= -e ^PYTHONUNBUFFERED= | sort"


@pytest.mark.parametrize(
    "locale", [{"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LANG": "C", "LC_CTYPE": "C.UTF-8"}], ids=str
)
def test_a_task_has_the_locale_of_its_submitter(server, locale):
    in_the_shell = server.cli.shell(SHOW_ENVIRONMENT, env=locale).stdout
    assert server.cli("run", "-c", SHOW_ENVIRONMENT, env=locale).stdout == in_the_shell
