"""Starts `batchctl serve` as a fork of a process that has loaded its code, since loading is most of a server's start.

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
from contextlib import suppress
from functools import cache


class ForkedCommand:
    """Has the part of `subprocess.Popen` that the tests use of a server."""

    def __init__(self, arguments, env, cwd, stderr):
        self.returncode = None
        self._reports, theirs = os.pipe()
        request = json.dumps({"arguments": arguments, "env": env, "cwd": str(cwd)})
        socket.send_fds(_parent(), [request.encode()], [theirs, stderr.fileno()])
        os.close(theirs)
        self.pid = self._read_number()
        self._pidfd = os.pidfd_open(self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        os.close(self._reports)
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
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        return int.from_bytes(os.read(self._reports, 4), signed=True)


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
            request, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reports, stderr = descriptors
    if pid := os.fork():
        os.write(reports, pid.to_bytes(4))
        os.write(reports, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number, descriptor in enumerate((nothing, nothing, stderr)):
        os.dup2(descriptor, number)
    for descriptor in (nothing, *descriptors):
        os.close(descriptor)
    return json.loads(request)


def main():
    gc.disable()
    for module in ("batchctl.cli.main", "batchctl.cli.commands.serve", "batchctl.server.process"):
        importlib.import_module(module)
    request = _fork_on_request()
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.argv = ["batchctl", *request["arguments"]]
    importlib.import_module("batchctl.__main__").main()


if __name__ == "__main__":
    main()
