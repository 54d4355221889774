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
# Ray declares a node dead after about 15 s without an answer, where its default is about a minute. Much less, and
# TCP, which waits ever longer between tries, would not have noticed by then that a link is back.
_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400, "health_check_timeout_ms": 2500}
RAY_SETTINGS = {
    "RAY_AUTH_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray would look for its address on a route to the internet.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
}
# As `ray.cluster_utils` starts one, since `ray start` joins no head with these settings.
_START_NODE = """import json, sys
from ray._private import node, parameter
options = parameter.RayParams(min_worker_port=0, max_worker_port=0, **json.loads(sys.argv[1]))
node.Node(options, head=not options.gcs_address, shutdown_at_exit=False, spawn_reaper=False)
"""
# A root of its own in memory, with the system's programs and Python read-only, and without batchctl.
_OWN_ROOT = """
mount -t tmpfs -o mode=755 none {root} && cd {root}
mkdir -p tmp proc dev sys root old .{mounted} && chmod 1777 tmp
for path in {read_only}; do
    if [ -d "$path" ]; then mkdir -p ".$path"; mount --rbind "$path" ".$path"; mount -o remount,bind,ro ".$path"; fi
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
            read_only=shlex.join(
                sorted({"/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", *python, *map(os.path.realpath, python)})
            ),
            batchctl=shlex.quote(batchctl.__path__[0]),
            pivot_root=outside.program("pivot_root"),
        )
        self.near, self.far = Host(machine, "near", NEAR, naming), Host(machine, "far", FAR, naming + own_root)
        self.near.ip(f"link add cable type veth peer name cable netns {self.far.pid}")
        for host in (self.near, self.far):
            for line in ("link set lo up", f"address add {host.address}/30 dev cable", "link set cable up"):
                host.ip(line)

    def start_ray(self):
        head = {
            "gcs_server_port": 6379,
            "include_dashboard": False,
            "no_monitor": True,
            "temp_dir": str(self._directory),
        }
        self._start_node(self.near, self._directory, num_gpus=0, _system_config=_HEALTH_CHECKS, **head)
        self._start_node(self.far, "/tmp", num_gpus=1, gcs_address=RAY_ADDRESS)

    def _start_node(self, host, scratch, **options):
        options |= {"node_ip_address": host.address, "labels": {"host": host.name}, "num_cpus": 4}
        options |= {"object_store_memory": 80 * 1024**2, "include_log_monitor": False}
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": scratch, "TMPDIR": scratch}
        command = [*host.enter, sys.executable, "-c", _START_NODE, json.dumps(options)]
        with open(log := self._directory / f"{host.name}.log", "w") as output:
            done = subprocess.run(command, env=env | RAY_SETTINGS, stdout=output, stderr=output, check=False)
        assert done.returncode == 0, log.read_text()

    def set_link(self, state):
        """`up` or `down`. The server's host sees only that nothing answers."""
        self.far.ip(f"link set cable {state}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.far.close()
        self.near.close()
