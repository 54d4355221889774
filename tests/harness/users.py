"""Real OS users that exist only in a mount namespace of the test's own, and a server that runs jobs as them."""

import ctypes
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import batchctl
from harness import outside
from harness.cli import Cli
from harness.conditions import WAIT_TIMEOUT
from harness.server import Server

UIDS = {"ann": 61001, "bob": 61002, "cat": 61003}
GROUPS = {"ml": (61100, ["ann"])}
# The users cannot run a Python that lies in root's home, so its directories are opened to them in the namespace.
_OPEN_UP = """
open_up() {
    mkdir "$2" && mount --rbind "$1" "$2" && mount -t tmpfs -o mode=755 none "$1"
    for entry in "$2"/* "$2"/.[!.]*; do
        if [ -d "$entry" ]; then mkdir "$1/${entry##*/}" && mount --rbind "$entry" "$1/${entry##*/}"; fi
    done
}
"""


@contextmanager
def _fs_uid(uid):
    """A socket belongs to the file-system uid of the thread that makes it."""
    setfsuid = ctypes.CDLL(None).setfsuid
    setfsuid(uid)
    try:
        yield
    finally:
        setfsuid(0)


class Machine:
    """Has the users of UIDS, each with a home directory of mode 0700. `enter` starts a command there, as root."""

    def __init__(self):
        if os.geteuid() != 0:
            pytest.skip("needs root, to run jobs as other OS users")
        self.directory = Path(tempfile.mkdtemp(prefix="batchctl-users-"))  # pytest's own are closed to others.
        self.directory.chmod(0o755)
        self.passwd, self.group = self.directory / "passwd", self.directory / "group"
        users = [f"{name}:x:{uid}:{uid}::{self.home_of(name)}:/bin/sh\n" for name, uid in UIDS.items()]
        groups = [f"{name}:x:{uid}:\n" for name, uid in UIDS.items()]
        groups += [f"{name}:x:{gid}:{','.join(members)}\n" for name, (gid, members) in GROUPS.items()]
        self.passwd.write_text(Path("/etc/passwd").read_text() + "".join(users))
        self.group.write_text(Path("/etc/group").read_text() + "".join(groups))
        for name, uid in UIDS.items():
            self.home_of(name).mkdir(mode=0o700)
            os.chown(self.home_of(name), uid, uid)
        script = [f"mount --bind {self.passwd} /etc/passwd", f"mount --bind {self.group} /etc/group", _OPEN_UP]
        script += [f"open_up {path} {self.directory}/closed{n}" for n, path in enumerate(_closed_directories())]
        self._keeper = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", "\n".join([*script, "echo; read -r end"])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline()
        self.enter = ("nsenter", f"--target={self._keeper.pid}", "--mount")

    def home_of(self, user):
        return self.directory / user

    def become(self, user):
        """Starts a command as that user, in their home directory."""
        setpriv = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups")
        return (*self.enter, *setpriv, "env", f"--chdir={self.home_of(user)}", f"HOME={self.home_of(user)}")

    def close(self):
        self._keeper.communicate(b"\n", WAIT_TIMEOUT)
        for mount_point in self.directory.glob("closed*"):
            mount_point.rmdir()
        shutil.rmtree(self.directory)


def _closed_directories():
    needed = (sys.prefix, sys.base_prefix, os.path.realpath(sys.executable), batchctl.__file__, outside.ROOT)
    return sorted({above for path in needed for above in Path(path).parents if not above.stat().st_mode & 0o001})


class TeamServer(Server):
    """Root's server on such a machine. Our own calls are root's, and `as_user` gives those of the others."""

    def __init__(self, machine, directory, *options, run_as="submitter", under=(), **how):
        self.machine, self._relays = machine, []
        self.options = ("--cpus", "16", "--set", f"users_directory={machine.directory}/users", *options)
        super().__init__(Cli(directory), "--run-as", run_as, *self.options, under=(*under, *machine.enter), **how)

    def as_user(self, user):
        """The same methods, called without a token from a socket of that user."""
        caller = object.__new__(Server)
        vars(caller).update(vars(self))
        caller.use(self.connect(self.relay(user, self.address)))
        return caller

    def relay(self, user, address):
        """Returns an address whose connections reach `address` from a socket of that user."""
        self._relays.append(Relay(address, UIDS[user]))
        return self._relays[-1].address

    def shell(self, user, line, code=0):
        """Runs it as the user, who knows only the server's address."""
        env = {"PATH": self.cli.env["PATH"], "BATCHCTL_SERVER": self.address, "LANG": "C.UTF-8"}
        command = [*self.machine.become(user), "sh", "-c", line]
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=4 * WAIT_TIMEOUT,
            check=False,
        )
        assert done.returncode == code, done.stderr
        return done

    def close(self):
        self.stop(kill=True)
        for relay in self._relays:
            relay.close()
        self.cli.clean_up()


class Relay:
    """Passes connections on to an address, as a tunnel of that uid would. `sent` has all that callers wrote."""

    def __init__(self, target, uid=0, address="127.0.0.1:0"):
        self.sent = b""
        self._target, self._uid = _host_and_port(target), uid
        with _fs_uid(uid):
            self._listener = socket.create_server(_host_and_port(address))
        self.address = "{}:{}".format(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._copy, args=(near,), daemon=True).start()

    def _copy(self, near):
        with _fs_uid(self._uid):
            far = socket.socket()
        with near, far, suppress(OSError):
            far.connect(self._target)
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                self.sent += data if source is near else b""
                (far if source is near else near).sendall(data)


def _host_and_port(address):
    host, _, port = address.rpartition(":")
    return host, int(port)
