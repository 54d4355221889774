"""Real Ray clusters on this machine, each in a network that has nothing but loopback."""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import batchctl
from batchctl.runner.processes import proc
from harness import outside
from harness.conditions import until

ADDRESS = "127.0.0.1:6379"


class Network:
    """Tests reach a server in it through the Unix socket in its home."""

    def __init__(self):
        if find_spec("ray") is None:
            pytest.skip("needs the `ray` extra")
        is_root = os.geteuid() == 0
        line = f"{outside.program('ip')} link set lo up && echo up && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", *([] if is_root else ["--map-root-user"]), "sh", "-c", line],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            pytest.skip("needs network namespaces")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "--target", str(self._holder.pid), "--net", *as_user]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


class RayCluster:
    """Calls the functions of ray_keeper.py, in a process of its own."""

    def __init__(self, network, hidden=(), has_token=False):
        """Its nodes find the directories in `hidden` empty, and batchctl's too: they run what is shipped to them."""
        self.network = network
        self._scratch = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # Ray's sockets need a short path.
        self.node_scratch = Path(self._scratch, "nodes")
        self.node_scratch.mkdir()
        self.startup_file = Path(self._scratch, "site", "sitecustomize.py")  # for every Python on its nodes
        self.startup_file.parent.mkdir()
        self.token_file = Path(self._scratch, "token")
        self.token_file.write_text(secrets.token_hex(32))
        self._options = ("--set", f"ray_token_file={self.token_file}") if has_token else ()
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(self.startup_file.parent),
            "HOME": self._scratch,
            "TMPDIR": str(self.node_scratch),
            "RAY_TMPDIR": self._scratch,
            "RAY_AUTH_MODE": "token" if has_token else "disabled",
            "RAY_AUTH_TOKEN_PATH": str(self.token_file),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_worker_prestart": "0",
        }
        mounts = (f"mount -t tmpfs none {shlex.quote(str(path))}" for path in (*hidden, *batchctl.__path__))
        hiding = ["unshare", "--mount", "sh", "-c", f'{" && ".join(mounts)} && exec "$@"', "sh"]
        with open(f"{self._scratch}/keeper.log", "w") as log:
            self._keeper = subprocess.Popen(
                [
                    *network.enter,
                    "prlimit",
                    "--nofile=1024:",
                    *hiding,
                    sys.executable,
                    "-P",
                    Path(__file__).with_name("ray_keeper.py"),
                ],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __getattr__(self, name):
        def call(**arguments):
            print(json.dumps([name, arguments]), file=self._keeper.stdin, flush=True)
            answer = self._keeper.stdout.readline()
            assert answer, Path(self._scratch, "keeper.log").read_text()
            return json.loads(answer)

        return call

    def serve(self, serve, *options):
        options = ("--engine", "ray", "--ray-address", ADDRESS, *(options or self._options))
        return serve(*options, under=self.network.enter, is_open=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The keeper is a subreaper, so its tree is all that the cluster has started."""

        def kill_some():
            members = [member for member in proc.trees([self._keeper.pid]) if member.pid != self._keeper.pid]
            return [proc.send(member, signal.SIGKILL) for member in members]

        until(lambda: not kill_some())
        self._keeper.kill()
        self._keeper.communicate()
        shutil.rmtree(self._scratch, ignore_errors=True)
