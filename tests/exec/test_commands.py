"""`exec`, `run --stdin` and `run -t`, from pipes and from a real terminal."""

import fcntl
import os
import signal
import subprocess
import termios

import pytest

from harness.conditions import until
from harness.server import cause_of


class Terminal:
    """A command in a terminal of its own."""

    def __init__(self, cli, *arguments):
        self.fd, self.theirs = os.openpty()
        termios.tcsetwinsize(self.fd, (33, 111))
        self.process = cli.start(
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def type(self, keys, until_shown):
        os.write(self.fd, keys)
        shown = b""
        while until_shown not in shown:
            shown += os.read(self.fd, 4096)
        return shown


def test_exec_relays_the_three_streams_and_the_exit_code(server, job):
    result = server.cli("exec", job.id, "--", "sh", "-c", "rev; echo $COLOUR >&2; exit 3", input="abc\n", code=3)
    assert (result.stdout, result.stderr) == ("cba\n", "teal\n")


def test_exec_relays_a_signal_and_makes_a_terminal_where_the_caller_has_none(server, job):
    line = "trap 'exit 42' TERM; tty; while :; do sleep 0.05; done"
    process = server.cli.start("exec", job.id, "-t", "--", "sh", "-c", line, stdin=subprocess.PIPE)
    assert process.stdout.readline().startswith("/dev/pts/")
    process.terminate()
    assert process.wait() == 42


def test_exec_follows_the_callers_terminal_and_restores_it(server, job):
    terminal = Terminal(server.cli, "exec", "-t", job.id, "--", "env", "PS1=ready>", "bash", "--norc")
    before = termios.tcgetattr(terminal.theirs)
    terminal.type(b"", b"ready>")
    terminal.type(b"stty size\r", b"33 111")
    termios.tcsetwinsize(terminal.fd, (20, 90))
    terminal.type(b"until [ \"$(stty size)\" = '20 90' ]; do sleep 0.01; done; echo $((6 * 7)); sleep 600\r", b"42")
    terminal.type(b"\x03", b"ready>")
    os.write(terminal.fd, b"exit 6\r")
    assert terminal.process.wait() == 6
    assert termios.tcgetattr(terminal.theirs) == before


def test_a_shell_in_a_slot_ends_when_its_terminal_goes(server):
    terminal = Terminal(server.cli, "run", "-t", "--grace", "10m", "--", "bash", "--norc")
    job_id = int(terminal.type(b"echo \"<$((BATCH_JOB_ID))\"$'\\x3e'\r", b">\r").rpartition(b"<")[2].partition(b">")[0])
    os.close(terminal.fd)
    assert cause_of(server.wait(job_id)) == "DISCONNECTED"


def test_run_passes_stdin_on(server):
    result = server.cli.shell("printf 'b\\na\\nb\\n' | sort | batchctl run --stdin -- uniq -c")
    assert (result.stdout.split(), result.stderr) == (["1", "a", "2", "b"], "")


def test_without_the_option_a_read_fails_and_stdin_stays_unread(server):
    result = server.cli.shell("printf 'a\\nb\\n' | { batchctl run -- uniq -c >&2; echo $?; cat; }")
    assert result.stdout == "1\na\nb\n"
    assert "exited with code 1. If it reads stdin, pass that on with `batchctl run --stdin`" in result.stderr


def test_a_failure_for_another_reason_does_not_blame_stdin(server):
    assert "stdin" not in server.cli("run", "-c", "echo no such model; exit 3", input="", code=3).stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_pipeline_that_is_ended_as_a_whole_fails_its_job(server, number):
    under = ["bash", "-c", '(echo half; exec sleep 600) | "$@"', "-"]
    line = "read half; echo $BATCH_JOB_ID; cat"
    process = server.cli.start("run", "--stdin", "-c", line, under=under, start_new_session=True)
    job_id = int(process.stdout.readline())
    os.killpg(process.pid, number)
    assert cause_of(server.wait(job_id)) == "DISCONNECTED"


def test_ctrl_c_stops_a_shell_loop(server, gate):
    under = ["bash", "-c", 'for turn in 1 2; do "$@"; echo went on; done', "-"]
    process = server.cli.start("run", "-c", f"echo started; {gate}", under=under, start_new_session=True)
    assert process.stdout.readline() == "started\n"
    os.killpg(process.pid, signal.SIGINT)
    until(lambda: process.poll() is not None)
    assert (process.returncode, process.stdout.read()) == (-signal.SIGINT, "")


def test_stdin_cannot_also_be_the_list(server):
    assert "cannot both" in server.cli("run", "--stdin", "--each-line", "-", "cat", input="a\n", code=2).stderr


def test_a_job_file_may_ask_for_stdin_only_under_run(server):
    (server.cli.directory / "count.yaml").write_text("run: wc -l\nstdin: true\n")
    assert server.cli("run", "-f", "count.yaml", input="a\nb\n").stdout == "2\n"
    assert "Use `batchctl run`" in server.cli("submit", "-f", "count.yaml", code=2).stderr


def test_on_a_shared_server_a_program_runs_as_the_owner_and_only_for_them(team):
    job_id = int(team.shell("ann", "batchctl submit sleep 600").stdout)
    assert team.shell("ann", f"batchctl exec {job_id} -t -- id -un").stdout == "ann\n"
    assert "Only they or an administrator" in team.shell("bob", f"batchctl exec {job_id} -- true", code=125).stderr
    team.cancel(job_id)


def test_a_service_may_be_made_with_a_pipe_on_stdin(server):
    (server.cli.directory / "piped.yaml").write_text("kind: service\nname: piped\nrun: sleep 600\nready_exec: env")
    assert server.cli("submit", "-f", "piped.yaml", input="").stdout == "piped\n"
    server.cli("service", "rm", "piped")
