"""Two hosts made of network, mount and UTS namespaces, joined by a veth pair and to nothing else, and a Ray on them."""

import json
import os
import shlex
import signal
import site
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

import batchctl
from harness import outside

NEAR, FAR = "192.0.2.1", "192.0.2.2"  # from a range that is reserved for examples
RAY_ADDRESS = f"{NEAR}:6379"
# Ray declares a node dead after about 12 s without an answer. Its default is about a minute.
_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400, "health_check_timeout_ms": 2000}
RAY_SETTINGS = {
    "RAY_AUTH_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or the head would look for its address on a route to the internet.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
}
# A root of its own in memory, with the system's programs and Python read-only, and without batchctl.
_OWN_ROOT = """
mount -t tmpfs -o mode=755 none {root} && cd {root}
mkdir -p tmp proc dev sys root old .{mounted} && chmod 1777 tmp
for path in {read_only}; do
    if [ -L $path ]; then cp -P $path .$path
    elif [ -d $path ]; then mkdir -p .$path && mount --rbind $path .$path && mount -o remount,bind,ro .$path; fi
done
if [ -d .{batchctl} ]; then mount -t tmpfs none .{batchctl}; fi
for path in /proc /dev /sys {mounted}; do mount --rbind $path .$path; done
mount -t tmpfs none dev/shm
{pivot_root} . old && cd / && umount -l /old
"""


class Host:
    """`enter` starts a command there."""

    def __init__(self, machine, name, address, setup):
        self.name, self.address = name, address
        script = f"echo {name} > /proc/sys/kernel/hostname\n{setup}\necho; read -r end"
        command = [*machine.enter, "unshare", "--net", "--mount", "--uts", "sh", "-ec", script]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, umask=0o022)
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]

    def ip(self, line):
        subprocess.run(["nsenter", f"--target={self.pid}", "--net", outside.program("ip"), *line.split()], check=True)

    def pids(self):
        """Of all that was started there."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(path.name)] if os.readlink(path / "ns/net") == own else []
        return [pid for pid in found if pid != self.pid]

    def close(self):
        while pids := self.pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._holder.communicate(b"\n")


class TwoHosts:
    """`near` has this machine's files and Ray's head. `far` has none of them but the directory `mounted`.

    Each is a node with 4 CPUs and the label `host`, and knows the machine's users. Ray is told that `far` has a GPU.
    """

    def __init__(self, machine):
        if find_spec("ray") is None:
            pytest.skip("needs the `ray` extra")
        self._directory = machine.directory / "hosts"
        self.mounted = self._directory / "mounted"
        for path in (self.mounted, root := self._directory / "root"):
            path.mkdir(parents=True)
        (names := self._directory / "names").write_text(f"127.0.0.1 localhost\n{NEAR} near\n{FAR} far\n")
        naming = f"mount --bind {names} /etc/hosts"
        python = {sys.prefix, sys.base_prefix, *site.getsitepackages(), str(Path(find_spec("ray").origin).parents[1])}
        own_root = _OWN_ROOT.format(
            root=root,
            mounted=self.mounted,
            read_only=shlex.join(sorted({"/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", *python})),
            batchctl=shlex.quote(batchctl.__path__[0]),
            pivot_root=outside.program("pivot_root"),
        )
        self.near, self.far = Host(machine, "near", NEAR, naming), Host(machine, "far", FAR, naming + own_root)
        self.near.ip(f"link add cable type veth peer name cable netns {self.far.pid}")
        for host in (self.near, self.far):
            for line in ("link set lo up", f"address add {host.address}/30 dev cable", "link set cable up"):
                host.ip(line)

    def start_ray(self):
        head = ("--head", "--include-dashboard=false", "--no-monitor", f"--temp-dir={self._directory}")
        self._ray_start(self.near, *head, "--num-gpus=0", f"--system-config={json.dumps(_HEALTH_CHECKS)}")
        self._ray_start(self.far, f"--address={RAY_ADDRESS}", "--num-gpus=1")

    def _ray_start(self, host, *options):
        small = ("--num-cpus=4", f"--object-store-memory={80 * 1024**2}", "--include-log-monitor=false")
        own = (f"--node-ip-address={host.address}", f"--labels=host={host.name}")
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(self._directory), **RAY_SETTINGS}
        # A node that joins needs Ray's default for Linux, and goes by its route to the head.
        env |= {"TMPDIR": str(self._directory)} if host is self.near else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        command = [*host.enter, sys.executable, "-m", "ray.scripts.scripts", "start", *options, *small, *own]
        with open(log := self._directory / f"{host.name}.log", "w") as output:
            done = subprocess.run(command, env=env, stdout=output, stderr=output, check=False)
        assert done.returncode == 0, log.read_text()

    def set_link(self, state):
        """`up` or `down`. The server's host sees only that nothing answers."""
        self.far.ip(f"link set cable {state}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.far.close()
        self.near.close()
