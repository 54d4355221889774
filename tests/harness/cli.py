"""The `batchctl` command, on a home of the test's own."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from batchctl.home import Home
from harness.conditions import WAIT_TIMEOUT, pids_running, until
from harness.forks import LARGEST_REQUEST, ForkedCommand, run_forked

PROGRAMS = Path(sys.executable).parent
# Variables that are read while a process starts or loads its code, so that a fork would miss them.
_READ_AT_START = ("PYTHON", "LC_", "LD_", "GRPC_", "TZ", "TMPDIR")


class Cli:
    def __init__(self, directory, home=None, default_port=False):
        """Unless it may take the `default_port`, a server that starts on demand takes a free one."""
        self._default_port = default_port
        self.directory = directory
        self.home = home or directory / "home"
        self.env = {
            "PATH": f"{PROGRAMS}:{os.defpath}",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "BATCHCTL_HOME": str(self.home),
            "BATCHCTL_CONTAINER_RUNTIME": "off",  # No test may pull from a real registry by accident.
        }
        self._usual_variables = set(self.env)
        self._started = []

    def __call__(self, *arguments, code=0, **options):
        """Runs the command to its end, and checks its exit code."""
        return self._run(["batchctl", *map(str, arguments)], code, **options)

    def shell(self, line, code=0, **options):
        return self._run(["bash", "-c", line], code, **options)

    def start(self, *arguments, under=(), env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        if arguments[:1] != ("serve",):
            self._ask_for_a_free_port()
        process = subprocess.Popen(
            [*under, "batchctl", *map(str, arguments)], env=self.env | (env or {}), cwd=self.directory, **options
        )
        self._started.append(process)
        return process

    def fork(self, *arguments, stderr):
        """A quicker `start` for `serve`. Other variables than the usual ones might be read while Python loads."""
        if self.env.keys() != self._usual_variables or not self.env["PATH"].startswith(f"{PROGRAMS}:"):
            return self.start(*arguments, stderr=stderr)
        self._started.append(ForkedCommand([*map(str, arguments)], self.env, self.directory, stderr))
        return self._started[-1]

    def submit(self, *arguments, **options):
        return int(self("submit", *arguments, **options).stdout)

    @property
    def server_pid(self):
        return int(Home(self.home).server_pid())

    @property
    def runner_pids(self):
        return pids_running("batchctl.runner", f"{self.home}/runners/")

    def clean_up(self):
        """Leaves no server, runner or task behind."""
        if Home(self.home).has_server() or self.runner_pids:
            self("stop", "--kill")
        for process in self._started:
            with process:
                process.kill()
        until(lambda: not self.runner_pids)

    def _run(self, command, code, env=None, cwd=None, text=True, input=None):
        is_new = not os.path.exists(self.home)
        self._ask_for_a_free_port()
        how = {"env": self.env | (env or {}), "cwd": cwd or self.directory, "text": text, "timeout": 2 * WAIT_TIMEOUT}
        if input is None and _may_fork(command, how["env"]):
            result = run_forked(command[1:], **how)
        else:
            stdin = subprocess.DEVNULL if input is None else None
            result = subprocess.run(command, input=input, stdin=stdin, capture_output=True, check=False, **how)
        with suppress(OSError):  # So that a test can see that a command has made no home.
            if is_new and list(self.home.iterdir()) == [Home(self.home).last_settings]:
                Home(self.home).last_settings.unlink()
                self.home.rmdir()
        assert "Traceback" not in str(result.stderr)
        assert result.returncode == code, result.stderr
        return result

    def _ask_for_a_free_port(self):
        """As the lowest layer of settings, so that a test's own config.toml still wins."""
        if not self._default_port:
            with suppress(OSError):  # The file exists, or the test has made the home unusable.
                Home(self.home).create()
                with open(Home(self.home).last_settings, "x") as file:
                    json.dump({"found": {"listen": "127.0.0.1:0"}}, file)


def _may_fork(command, env):
    are_texts = all(isinstance(value, str) for value in env.values())
    is_usual = are_texts and env["LANG"] == "C.UTF-8" and not any(name.startswith(_READ_AT_START) for name in env)
    is_ours = command[0] == "batchctl" and str(env["PATH"]).startswith(f"{PROGRAMS}:")
    return is_usual and is_ours and len(ascii([command, env])) < LARGEST_REQUEST // 2
