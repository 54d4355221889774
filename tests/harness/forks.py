"""Starts `batchctl` as a fork of a process that has loaded its code, since loading is most of a command's time.

Run as a program, this module is that process. It ends with its stdin, and its servers do not.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from batchctl.runner import linux

LARGEST_REQUEST = 1 << 16


class ForkedCommand:
    """Has the part of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, env, cwd, stderr, stdout=None):
        self.returncode = None
        self._reports, theirs = os.pipe()
        request = json.dumps({"arguments": arguments, "env": env, "cwd": str(cwd)})
        outputs = [file.fileno() for file in (stderr, stdout) if file]
        socket.send_fds(_parent(), [request.encode()], [theirs, *outputs])
        os.close(theirs)
        self.pid = self._read_number()
        self._pidfd = None
        with suppress(ProcessLookupError):  # A quick command has ended already.
            self._pidfd = linux.pidfd_open(self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        os.close(self._reports)
        if self._pidfd is not None:
            os.close(self._pidfd)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            reports = select.poll()
            reports.register(self._reports)
            if not reports.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("batchctl", timeout)
            self.returncode = self._read_number()
        return self.returncode

    def send_signal(self, number):
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._pidfd, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        return int.from_bytes(os.read(self._reports, 4), signed=True)


def run_forked(arguments, env, cwd, text, timeout):
    """As `subprocess.run` with no input and with its output captured."""
    mode = "w+" if text else "w+b"
    with TemporaryFile(mode) as stdout, TemporaryFile(mode) as stderr:
        with ForkedCommand(arguments, env, cwd, stderr, stdout) as command:
            try:
                command.wait(timeout)
            finally:
                command.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, command.returncode, stdout.read(), stderr.read())


@cache
def _parent():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", __file__],
            {"LANG": "C.UTF-8"},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
        )
    return ours


def _fork_on_request():
    """Returns a request, in a new process whose parent reports its pid and then its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, LARGEST_REQUEST, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reports, stderr, *stdout = descriptors
    if pid := os.fork():
        os.write(reports, pid.to_bytes(4))
        os.write(reports, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number, descriptor in enumerate((nothing, stdout[0] if stdout else nothing, stderr)):
        os.dup2(descriptor, number)
    for descriptor in (nothing, *descriptors):
        os.close(descriptor)
    return json.loads(request)


def load_server():
    """Imports the server and compiles its SQL, which would be most of what a short-lived server does."""
    gc.disable()
    for module in ("cli.main", "cli.commands.serve", "server.process"):
        importlib.import_module(f"batchctl.{module}")
    prepared, store = (importlib.import_module(f"batchctl.store.{name}") for name in ("prepared", "store"))
    with TemporaryDirectory() as directory, closing(store.Store(Path(directory, "db"))) as database:
        database.reader.live_records()
    for query in gc.get_objects():
        if type(query) is prepared.Query:
            assert query._compiled


def main():
    load_server()
    for module in ("cli.commands.submit", "cli.commands.status"):
        importlib.import_module(f"batchctl.{module}")
    request = _fork_on_request()
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.argv = ["batchctl", *request["arguments"]]
    try:
        importlib.import_module("batchctl.__main__").main()
    except SystemExit as ending:
        if request["arguments"][:1] == ["serve"]:
            raise
        os._exit(ending.code or 0)  # The command has flushed its output, and unloading the server's code is slow.


if __name__ == "__main__":
    main()
