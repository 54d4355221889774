"""Apptainer, once called Singularity. Its containers are processes of the attempt like any others."""

import fcntl
import hashlib
import json
import os
import re
import signal
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from batchctl.errors import quoted
from batchctl.runner.containers import images, namespace
from batchctl.runner.containers.client import Client, error_line
from batchctl.runner.containers.container_spec import (
    VARIABLE_NAME,
    ContainerSpec,
    mount_flag,
    not_started,
    with_init_script,
)
from batchctl.runner.containers.forks import ContainerMonitor
from batchctl.runner.containers.images import Image
from batchctl.runner.errors import CannotStart, as_start_error
from batchctl.runner.launch_options import Bind, Container
from batchctl.runner.processes import proc
from batchctl.runner.processes.process_tree import container_programs

# The magic, then how many descriptors there are and where they start.
_HEADER = struct.Struct("<32x10s46xqq")
# Whether it is used, then the offset, the size and the name of its data.
_DESCRIPTOR = struct.Struct("<4x?12xqq40x128s384x")
_MAGIC, _CONFIG = b"SIF_MAGIC\0", b"oci-config.json"
_MOST_DESCRIPTORS, _LARGEST_CONFIG = 1024, 1024 * 1024
_FATAL_PREFIX = re.compile(r"FATAL:   |ERROR  : ")  # as it pads them
_DROPPED_VARIABLES = ("UID", "EUID", "GID", "IFS", "OPTIND")  # Apptainer drops them silently.
_FAILED = 255
_ROOT = ("root", "0", "0:0", "root:root")
_SAME_FLAGS = ("hostname", "dns", "mount")
# A container has the node's network and host name, and a /dev/shm as large as the node's.
_DEFAULT_OPTIONS = {("network", "host"), ("uts", "host"), ("ipc", "host"), ("ipc", "private")}


def oci_config(path: str) -> dict[str, object]:
    """The OCI configuration in a SIF image. Empty for a directory, and for an image built from a definition file."""
    with suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        magic, count, start = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(start)
        table = file.read(min(max(count, 0), _MOST_DESCRIPTORS) * _DESCRIPTOR.size) if magic == _MAGIC else b""
        for is_used, offset, size, name in _DESCRIPTOR.iter_unpack(table):
            if is_used and name.rstrip(b"\0") == _CONFIG and 0 < size <= _LARGEST_CONFIG:
                file.seek(offset)
                return config if isinstance(config := json.loads(file.read(size)), dict) else {}
    return {}


@dataclass(frozen=True, slots=True)
class Apptainer:
    name: str  # apptainer or singularity, which is also how its variables begin
    client: Client

    @classmethod
    def connect(cls, client: Client) -> Self:
        name = "singularity" if os.path.basename(os.path.realpath(client.program)) == "singularity" else "apptainer"
        # In a conda environment, the programs that it calls lie beside it.
        path = f"{client.env['PATH']}:{os.path.dirname(os.path.realpath(client.program))}"
        return cls(name, Client(client.program, {**client.env, "PATH": path}))

    def find(self, reference: str) -> Image | None:
        path = reference if reference.startswith("/") else str(self._cached(reference))
        return Image.from_config(path, oci_config(path)) if os.path.exists(path) else None

    def fetch(self, container: Container, directory: Path) -> Image:
        reference, always_pulls = container["image"], container["pull"] == "always"
        if (reference.startswith("/") or not always_pulls) and (image := self.find(reference)):
            return image
        if container["pull"] == "never" and not images.archive_of(reference):
            raise images.absent(reference)
        path = self._cached(reference)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The tasks of an array share one pull.
            if always_pulls or not path.exists():
                self._pull(container, path, directory)
        return Image.from_config(str(path), oci_config(str(path)))

    def run(self, spec: ContainerSpec, monitor: ContainerMonitor) -> int:
        if odd := [name for name in spec.env if not VARIABLE_NAME.fullmatch(name) or name in _DROPPED_VARIABLES]:
            problem = f"{self.name} cannot pass the variable {quoted(odd[0])} to a container."
            raise CannotStart(f"{problem} Give it another name, of letters, digits and _.")
        spec = with_init_script(spec, relays_signals=False, exports={})
        if spec.container["internal_network"]:
            self._join_network(spec)
        env = {f"{self.name.upper()}ENV_{name}": value for name, value in spec.env.items() if name != "HOME"}
        # An image that was built from a definition file has a script in place of a command.
        verb = "exec" if spec.argv else "run"
        argv = [self.client.program, "--silent", verb, *self._flags(spec), spec.image.name, *spec.argv]
        ending = monitor.run_client(argv, {**self.client.env, **env}, partial(_relay, spec.runs_a_shell))
        if ending.code == _FAILED and _FATAL_PREFIX.search(ending.tail):
            raise not_started(self.name, error_line(_FATAL_PREFIX.split(ending.tail)[-1]))
        return ending.code

    def exec(
        self, leader: int, command: list[str], env: dict[str, str], workdir: str, monitor: ContainerMonitor
    ) -> int | None:
        """Runs a program in the container below the monitor `leader`. Returns None if that has not started yet.

        Apptainer itself can join only the containers that it runs as instances.
        """
        if not (programs := container_programs(proc.trees([leader]))):
            return None
        env = proc.environment_of(programs[0].pid) | env  # Only the container has the image's variables.
        with as_start_error(f"cannot enter the container of {self.name}"):
            namespace.enter(leader)  # It has the internal network, which the container's user namespace does not own.
            namespace.enter(programs[0].pid)
            os.chdir(workdir)
        with as_start_error(f"cannot run {quoted(command[0])}"):
            return monitor.run_client(command, env, _signal_group).code

    def flags_for(self, options: Iterable[tuple[str, str | None]]) -> list[str]:
        """Translates flags of `docker run`."""
        flags = []
        for name, value in options:
            if name in _SAME_FLAGS:
                flags.append(f"--{name}={value}")
            elif name == "user" and value in _ROOT:
                if os.geteuid():
                    flags.append("--fakeroot")
            elif name != "shm-size" and (name, value) not in _DEFAULT_OPTIONS:
                flag = quoted(f"--{name}" if value is None else f"--{name}={value}")
                raise CannotStart(
                    f"{self.name} has nothing like the option {flag}. Remove it, or use Docker or Podman."
                )
        return flags

    def _flags(self, spec: ContainerSpec) -> Iterator[str]:
        # By default Apptainer shares the user's home, /tmp and variables, and has a shell expand the values.
        yield from ("--contain", "--cleanenv", "--pid", "--no-eval", "--no-mount=tmp,home,cwd")
        yield from (f"--home={spec.env.get('HOME', '/root')}", f"--pwd={spec.workdir}", *map(mount_flag, spec.binds))
        if ("ipc", "host") not in spec.container["options"]:
            yield "--ipc"
        if spec.container["no_network"]:
            yield from ("--net", "--network=none")
        if spec.container["internal_network"]:
            yield mount_flag(_hosts_file(spec))
        yield from self.flags_for(spec.container["options"])
        if spec.gpus:
            yield "--nv"
        if has_user_namespaces := _has_user_namespaces():
            yield "--userns"
        yield from self._writable_layer(spec, has_user_namespaces)

    def _join_network(self, spec: ContainerSpec) -> None:
        """Apptainer's own networks need root. Its container has the network of the process that starts it."""
        try:
            namespace.join_internal_network(spec.attempt.directory)
        except OSError as error:
            problem = f"{self.name} cannot have an internal network, as its node allows no user namespaces"
            raise CannotStart(f"{problem} ({error.strerror}). Allow them, or use Docker or Podman.") from error

    def _writable_layer(self, spec: ContainerSpec, has_user_namespaces: bool) -> Iterator[str]:
        if not has_user_namespaces:
            if spec.keeps_changes:
                problem = f"{self.name} cannot keep what a setup step changes, as its node allows no user namespaces."
                raise CannotStart(f"{problem} Make the setup part of the step that needs it.")
            yield "--writable-tmpfs"
            return
        below = (spec.attempt.file(index, "layer") for index in spec.earlier_setups)
        yield from (f"--overlay={layer}:ro" for layer in below if layer.exists())
        (own := spec.file("layer")).mkdir()
        yield f"--overlay={own}"

    def _pull(self, container: Container, path: Path, directory: Path) -> None:
        reference, prefix = container["image"], self.name.upper()
        source = reference if "://" in reference or images.archive_of(reference) else f"docker://{reference}"
        env = {f"{prefix}_TMPDIR": self.client.env.get(f"{prefix}_TMPDIR", str(directory))}
        if container["password"]:
            env[f"{prefix}_DOCKER_USERNAME"] = container["username"]
            env[f"{prefix}_DOCKER_PASSWORD"] = container["password"]
        unfinished = path.with_suffix(".new")
        flags = ["--force", "--disable-cache"]
        if images.is_on_loopback(reference):
            flags.append("--no-https")
        reply = self.client.call(["--quiet", "pull", *flags, str(unfinished), source], None, env)
        if not reply.succeeded:
            unfinished.unlink(missing_ok=True)
            raise images.not_pulled(container, reply)
        unfinished.replace(path)

    def _cached(self, reference: str) -> Path:
        env, key = self.client.env, reference
        if (archive := images.archive_of(reference)) and os.path.exists(archive):
            key += f" {os.stat(archive).st_mtime_ns}"
        top = env.get(f"{self.name.upper()}_CACHEDIR") or f"{env.get('HOME') or os.path.expanduser('~')}/.{self.name}"
        readable = re.sub(r"[^\w-]", "_", os.path.basename(reference), flags=re.ASCII)[:80]
        return Path(top, "batchctl", f"{readable}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}.sif")


def _hosts_file(spec: ContainerSpec) -> Bind:
    path = spec.file("hosts")
    aliases = [container["alias"] for container in spec.attempt.plan["containers"] if container and container["alias"]]
    path.write_text(f"127.0.0.1 {' '.join(['localhost', *aliases])}\n::1 localhost\n")
    return Bind(source=str(path), target="/etc/hosts", read_only=True)


def _relay(has_init_script: bool, client_pid: int, number: int) -> bool:
    """Sends SIGTERM to every process inside, and another signal to the program. The client drops those sent early."""
    members = proc.trees(program.pid for program in container_programs(proc.trees([client_pid])))
    # Oldest first, or a shell could see its command die and start the next.
    processes = sorted(members, key=lambda process: (process.start_tick, process.pid))
    program = processes[1:2] if has_init_script else processes[:1]
    if program:
        for process in processes if number == signal.SIGTERM else program:
            proc.send(process, number)
    return bool(program)


def _signal_group(leader: int, number: int) -> bool:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)
    return True


def _has_user_namespaces() -> bool:
    if not (pid := os.fork()):
        try:
            namespace.enter_user_namespace()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]
