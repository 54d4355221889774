"""What `run`, `wait` and `logs` show while a job goes on."""

import fcntl
import os
import pty
import re
import signal
import struct
import termios
from contextlib import suppress

import pytest


class Terminal:
    """A command on a terminal of 80 columns."""

    def __init__(self, cli, *arguments, **env):
        self._screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.process = cli.start(*arguments, stdin=device, stdout=device, stderr=device, env={"TERM": "xterm", **env})
        os.close(device)
        self.shown = b""

    def read_until(self, pattern):
        while not re.search(pattern, re.sub(rb"\x1b\[[0-9;]*m", b"", self.shown)):
            self.shown += os.read(self._screen, 4096)

    def read_to_end(self):
        with suppress(OSError):
            while piece := os.read(self._screen, 4096):
                self.shown += piece
        os.close(self._screen)
        return self.process.wait()


def three_tasks(gate):
    """One succeeds, one fails, and one waits at the gate."""
    return ["--array", 3, "-c", f"echo from a task; case $BATCH_TASK_INDEX in 1) exit 3;; 2) {gate};; esac"]


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_a_live_bar_and_then_a_summary(b, gate, no_colour):
    terminal = Terminal(b, "run", *three_tasks(gate), NO_COLOR=no_colour)

    terminal.read_until(rb"2/3 done  1 running  1 failed  [\d.]+/\w+  \d+s left")
    gate.open()

    assert terminal.read_to_end() == 100
    assert b"2 of 3 tasks succeeded, 1 failed" in terminal.shown
    assert bool(re.search(rb"\x1b\[3\dm", terminal.shown)) != bool(no_colour)


def test_a_pipe_gets_plain_lines_and_the_next_command_to_type(b, gate):
    run = b.start("run", *three_tasks(gate))
    job_id = re.fullmatch(r"job (\d+) has 3 tasks\n", run.stderr.readline())[1]

    next(line for line in run.stderr if line.startswith(f"job {job_id}: 2/3 done, 1 running, 1 failed, "))
    gate.open()

    rest = run.stderr.read()
    assert (run.wait(), run.stdout.read()) == (100, "")
    assert rest.replace("\n", "").isprintable()
    assert f"`batchctl retry {job_id}`" in rest.splitlines()[-1]


def test_wait_counts_the_tasks_of_all_its_jobs_and_is_silent_about_one_that_runs(server, b, gate):
    blocked, quick = server.submit(gate), server.submit("true", task_count=4)
    alone, both = b.start("wait", blocked), b.start("wait", blocked, quick)

    next(line for line in both.stderr if line.startswith("2 jobs: 4/5 done, 1 running"))
    gate.open()

    assert (*alone.communicate(), alone.returncode, both.wait()) == ("", "", 0, 0)


def test_run_says_why_its_task_waits(server, b, gate):
    first = server.submit(gate)
    run = b.start("run", "--after", first, "echo", "hi")

    assert re.fullmatch(rf"job \d+ waits for job {first} .*\n", run.stderr.readline())
    gate.open()

    assert run.communicate() == ("hi\n", "")


def test_run_follows_its_task_through_retries(b):
    line = "echo try $BATCH_TASK_RETRY_ATTEMPT; exit $((BATCH_TASK_RETRY_ATTEMPT + 5))"
    result = b("run", "--retries", 2, "--retry-delay", "10ms", "-c", line, code=7)

    assert result.stdout == "try 0\ntry 1\ntry 2\n"
    assert re.findall(r"attempt (\d) failed: exited with code (\d)", result.stderr) == [("0", "5"), ("1", "6")]


def test_ctrl_c_on_a_run_of_many_tasks_says_how_far_they_are(b, gate):
    run = b.start("run", "--array", 2, "-c", gate)
    run.stderr.readline()
    gate.wait_until_reached(2)

    run.send_signal(signal.SIGINT)

    assert run.wait() == -signal.SIGINT
    assert re.search(r"job (\d+) goes on \(0 of 2 tasks succeeded.*`batchctl cancel \1`", run.stderr.read())


def test_logs_of_an_array_are_those_of_one_task_or_of_all(server, b):
    job_id = b.submit("--array", "5-7", "-c", "echo $BATCH_TASK_INDEX; [ $BATCH_TASK_INDEX != 6 ]")

    assert b("logs", job_id, "--all", "-f", code=100).stdout == "5\n6\n7\n"
    first = b("logs", job_id)
    assert first.stdout == "5\n"
    assert "task 5, the first of 3" in first.stderr
    assert b("logs", job_id, "-f", "--task", 7).stdout == "7\n"
    assert "task 6 of job" in b("logs", job_id, "-f", "--task", 6, "--attempt", 0, code=100).stderr


def test_a_wait_that_shows_progress_does_not_start_a_server_that_was_stopped(serve, gate):
    server = serve()
    wait = server.cli.start("wait", server.submit(gate, task_count=2))
    assert "0/2 done" in wait.stderr.readline()

    server.stop()
    next(line for line in wait.stderr if "unreachable" in line)
    gate.open()
    server.start()

    assert wait.wait() == 0
