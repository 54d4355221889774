"""Docker, and Podman, which takes nearly the same commands. Their containers outlive the client that made them."""

import base64
import json
import os
import re
import signal
import stat
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from batchctl import units
from batchctl.errors import quoted
from batchctl.runner.containers import cleanup, images
from batchctl.runner.containers.client import Client, affects_client, error_line, json_object
from batchctl.runner.containers.container_spec import (
    VARIABLE_NAME,
    ContainerSpec,
    SandboxedAttempt,
    mount_flag,
    not_started,
    with_init_script,
)
from batchctl.runner.containers.forks import ContainerMonitor, Exit, StepFailure
from batchctl.runner.containers.images import Image
from batchctl.runner.errors import CannotStart
from batchctl.runner.launch_options import OWN_NETWORK, Bind, Container
from batchctl.runner.protocol import GPUS_VARIABLE, MARKER, NOBODY

_TIMEOUT = 60.0
_LINE = re.compile(r"[^\s#][^\s=]*=[^\r\n]*")
# The engine or the entrypoint reads these before the init script runs, or a shell refuses to set them.
_NOT_FOR_EXPORT = re.compile(
    r"PATH|(CUDA|LD|BASH)_\w+|NVIDIA_\w*(DEVICES|CAPABILITIES|REQUIRE)\w*|E?UID|PPID|(SHELL|BASH)OPTS|OPTIND|IFS"
)
_LOADED = re.compile(r"^Loaded image[^:]*: ([^\s,]+)", re.MULTILINE)
_OLDEST_PODMAN = (4, 3)
_PATHS_PER_CHOWN = 200  # So many fit on a command line, however long they are.
_FALSE = ("0", "f", "F", "false", "False", "FALSE")  # as a switch of `docker run` takes it
_HUB_LOGIN = "https://index.docker.io/v1/"
# An engine cannot signal what its `exec` started. So those processes have this variable, by which a script finds them.
_EXEC_VARIABLE = "BATCHCTL_EXEC"
_SIGNAL_MARKED = """\
for process in /proc/[0-9]*; do
    case $(cat "$process/environ") in *"$1"*) kill "-$2" "${process#/proc/}" ;; esac
done 2>/dev/null
exit 0
"""


@dataclass(frozen=True, slots=True)
class Docker:
    name: str  # docker or podman
    client: Client
    limits_memory: bool
    limits_cpus: bool
    is_rootless: bool
    has_selinux: bool

    @classmethod
    def connect(cls, client: Client) -> Self | str:
        """Returns the reason instead, if the engine does not answer or is too old."""
        # Rootless Podman leaves a process that holds its user namespace for all later calls. No task may end it.
        client = Client(client.program, {**client.env, MARKER: NOBODY})
        reply = client.call(["info", "--format", "{{json .}}"], _TIMEOUT)
        info = json_object(reply.output) if reply.succeeded else {}
        if "host" in info:  # Podman, even if the program is named `docker`
            version = str((info.get("version") or {}).get("Version", "unknown"))
            if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_PODMAN:
                oldest = ".".join(map(str, _OLDEST_PODMAN))
                return f"its version is {version}, and batchctl needs Podman {oldest} or newer. Upgrade it"
            controllers, security = info["host"].get("cgroupControllers") or [], info["host"].get("security") or {}
            return cls(
                "podman",
                client,
                limits_memory="memory" in controllers,
                limits_cpus="cpu" in controllers,
                is_rootless=bool(security.get("rootless")),
                has_selinux=bool(security.get("selinuxEnabled")),
            )
        if info.get("ServerVersion"):
            security = info.get("SecurityOptions") or []
            return cls(
                "docker",
                client,
                limits_memory=bool(info.get("MemoryLimit")),
                limits_cpus=bool(info.get("CpuCfsQuota")),
                is_rootless="name=rootless" in security,
                has_selinux="name=selinux" in security,
            )
        return error_line("\n".join(info.get("ServerErrors") or ())) or reply.reason

    def find(self, reference: str) -> Image | None:
        reply = self.client.call(["image", "inspect", reference], _TIMEOUT)
        found = json_object(reply.output)
        return Image.from_config(found["Id"], found.get("Config") or {}) if "Id" in found else None

    def fetch(self, container: Container, directory: Path) -> Image:
        reference = container["image"]
        if archive := images.archive_of(reference):
            reply = self.client.call(["load", "--quiet", "--input", archive], None)
            reference = loaded[1] if (loaded := _LOADED.search(reply.output)) else ""
        elif container["pull"] != "always" and (image := self.find(reference)):
            return image
        elif container["pull"] == "never":
            raise images.absent(reference)
        else:
            reference = images.in_full(reference)
            flags = [f"--platform={value}" for name, value in container["options"] if name == "platform"]
            if self.name == "podman" and images.is_on_loopback(reference):
                flags.append("--tls-verify=false")
            login = _login(self.client, container, directory) if container["password"] else {}
            reply = self.client.call(["pull", "--quiet", *flags, reference], None, {**login, MARKER: ""})
        if reply.succeeded and reference and (image := self.find(reference)):
            return image
        raise images.not_pulled(container, reply)

    def run(self, spec: ContainerSpec, monitor: ContainerMonitor) -> int:
        if self.name == "docker" and spec.keeps_changes and not spec.runs_a_shell and self._can_start_by_shell(spec):
            spec = replace(spec, runs_a_shell=True)  # Only the init script can keep its secrets out of the commit.
        self._create(with_init_script(spec, relays_signals=True, exports=_exports_of(spec)))

        def relay(_: int, number: int) -> bool:
            return self.client.call(["kill", f"--signal={number}", spec.name], _TIMEOUT).succeeded

        argv = [self.client.program, "start", "--attach", *_stdin_flags()[:1], spec.name]
        ending = monitor.run_client(argv, self.client.env, relay)
        try:
            code = self._exit_code(spec, ending, monitor.got_sigterm)
            if spec.keeps_changes and not monitor.got_sigterm:
                self._keep_changes(spec)
            return code
        finally:
            cleanup.undo(spec.attempt.directory, f"container-{spec.index}")

    def exec(self, name: str, command: list[str], env: dict[str, str], monitor: ContainerMonitor) -> int | None:
        """Runs a program in a step's container, with `env` added. Returns None if that has not started yet."""
        mark = f"{_EXEC_VARIABLE}={os.urandom(8).hex()}"
        if self._state_of(name)[0].get("Status") != "running":
            return None

        def relay(client_pid: int, number: int) -> bool:
            script = ["exec", name, "/bin/sh", "-c", _SIGNAL_MARKED, "sh", mark, str(int(number))]
            if not self.client.call(script, _TIMEOUT).succeeded:  # The image has no shell, so we can only leave.
                os.kill(client_pid, signal.SIGKILL)
            return True

        variables = [f"--env={entry}" for entry in (mark, *map("=".join, env.items()))]
        argv = [self.client.program, "exec", *_stdin_flags(), *variables, name, *command]
        return monitor.run_client(argv, self.client.env, relay).code

    def _can_start_by_shell(self, spec: ContainerSpec) -> bool:
        """Whether the image has /bin/sh, and the step's command would lose nothing below the init script."""
        has_plain_names = all(map(VARIABLE_NAME.fullmatch, spec.image.env | spec.env))  # Dash drops any other.
        if not spec.argv or not has_plain_names or os.isatty(0):
            return False
        flags = ["--rm", "--pull=never", "--network=none", "--workdir=/", f"--name={spec.name}-shell"]
        return self.client.call(["run", *flags, "--entrypoint=/bin/sh", spec.image.name, "-c", ":"], _TIMEOUT).succeeded

    def _create(self, spec: ContainerSpec) -> None:
        attempt, name = spec.attempt, spec.name
        if not spec.argv:
            raise CannotStart("its image has no command of its own. Give the step one.")
        if attempt.launch["memory"] and not self.limits_memory:
            problem = f"{self.name} cannot limit memory on its node, which gives it no memory cgroup."
            raise CannotStart(f"{problem} Delegate one, or leave out the job's memory.")
        kept = [index for index in spec.earlier_setups if attempt.file(index, "kept").exists()]
        image = attempt.container_name(kept[-1]) if kept else spec.image.name
        variables, client_env = self._pass_variables(spec, kept)
        flags = [f"--name={name}", *variables, *self._flags(spec), *_stdin_flags()]
        self._record_cleanup(spec)
        reply = self.client.call(["create", *flags, image, *spec.argv[1:]], None, client_env)
        if not reply.succeeded:
            raise CannotStart(f"{self.name} cannot make its container: {reply.reason}")
        workdir = Path(spec.workdir)
        if self.name == "podman" and not any(workdir.is_relative_to(bind["target"]) for bind in spec.binds):
            self._make_directory(spec, workdir)

    def _record_cleanup(self, spec: ContainerSpec) -> None:
        """Records the commands that remove the container, and that take back the files which root writes in it."""
        removal = ["rm", "-f", "--volumes"]
        if self.name == "podman":
            removal.append("--time=0")
        cleanup.record(spec.attempt.directory, f"container-{spec.index}", self.client, [*removal, spec.name])
        if os.geteuid():
            for path in spec.temporary_directories():
                name = f"owner-{zlib.crc32(os.fsencode(path))}"
                command = self._chown_arguments(spec, path, [path])
                cleanup.record(spec.attempt.directory, name, self.client, command, if_foreign=path)

    def make_network(self, attempt: SandboxedAttempt) -> None:
        """Makes a network on which the attempt's containers reach each other, and nothing else."""
        name = _network_of(attempt)
        cleanup.record(attempt.directory, "network", self.client, ["network", "rm", name])
        reply = self.client.call(["network", "create", "--internal", _label_of(attempt), name], None)
        if not reply.succeeded:
            raise CannotStart(f"{self.name} cannot make an internal network: {reply.reason}")

    def chown(self, spec: ContainerSpec, top: str, paths: list[str]) -> None:
        """Gives these paths below `top` to our user, if the engine can."""
        for start in range(0, len(paths), _PATHS_PER_CHOWN):
            arguments = self._chown_arguments(spec, top, paths[start : start + _PATHS_PER_CHOWN])
            self.client.call(arguments, cleanup.CHOWN_TIMEOUT)

    def _chown_arguments(self, spec: ContainerSpec, top: str, paths: list[str]) -> list[str]:
        (program, *arguments), needed = cleanup.chown_command()
        binds = [Bind(source=path, target=path, read_only=path != top) for path in (*needed, top)]
        # With a rootless engine, our user is the container's root. A directory of a team keeps its group.
        owner = "0:0" if self.is_rootless else f"{os.geteuid()}:{os.stat(top).st_gid}"
        return [
            *("run", "--rm", "--pull=never", "--network=none", "--user=0:0", "--userns=host", "--workdir=/"),
            *(f"--name=batchctl-{spec.attempt.name}-chown-{spec.index}", "--security-opt=label=disable"),
            *(*map(mount_flag, binds), f"--entrypoint={program}", spec.image.name, *arguments, "-hR", owner, *paths),
        ]

    def _make_directory(self, spec: ContainerSpec, path: Path) -> bool:
        """Docker makes a missing working directory, and Podman fails. `cp` makes one level, and changes no other."""
        (empty := spec.attempt.directory / "empty").mkdir(exist_ok=True)
        empty.chmod(0o755)  # The image may have a user of its own.
        command = ["cp", f"{empty}/.", f"{spec.name}:{path}"]
        if path == path.parent or self.client.call(command, _TIMEOUT).succeeded:
            return True
        return self._make_directory(spec, path.parent) and self.client.call(command, _TIMEOUT).succeeded

    def _flags(self, spec: ContainerSpec) -> Iterator[str]:
        container = spec.container
        memory = spec.attempt.launch["memory"]
        cpus = spec.attempt.plan["cpus"]
        given = {name for name, _ in container["options"]}
        # Without an init, the program is process 1, which a signal that it does not handle cannot end.
        yield from ("--init", "--pull=never", "--log-driver=none", _label_of(spec.attempt))
        yield from (f"--workdir={spec.workdir}", *(self._mount_flag(spec, bind) for bind in spec.binds))
        if container["internal_network"]:
            yield f"--network={_network_of(spec.attempt)}"
            if container["alias"]:
                yield f"--network-alias={container['alias']}"
        elif container["no_network"] or not OWN_NETWORK & given:
            yield f"--network={'none' if container['no_network'] else 'host'}"
        if memory:
            yield from (f"--memory={memory}", f"--memory-swap={memory}")
        if not given & {"shm-size", "ipc"}:  # As Linux sizes the node's. The engine's 64 MB break PyTorch and NCCL.
            yield f"--shm-size={os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2}"
        if self.limits_cpus and spec.attempt.plan["has_cpu_quota"]:
            yield f"--cpus={min(max(cpus, 0.01), os.cpu_count() or 1):g}"  # Docker refuses any other.
        if self.limits_cpus:  # On a busy node, each container gets time in proportion to its CPUs.
            yield f"--cpu-shares={min(max(round(cpus * 1024), 2), 262_144)}"
        if self.name == "podman":
            yield from (f"--entrypoint={json.dumps(spec.argv[:1])}", "--http-proxy=false")
            yield from (f"--device=nvidia.com/gpu={gpu}" for gpu in spec.gpus)
        else:
            yield f"--entrypoint={spec.argv[0]}"
            if spec.gpus:
                yield f'--gpus="device={",".join(spec.gpus)}"'
        yield from (f"--{name}" if value is None else f"--{name}={value}" for name, value in container["options"])

    def _mount_flag(self, spec: ContainerSpec, bind: Bind) -> str:
        """Only `--volume` can relabel. Under SELinux, batchctl's own files need that too."""
        source, target = bind["source"], bind["target"]
        is_ours = Path(source).is_relative_to(spec.attempt.directory) or source in spec.temporary_directories()
        relabel = bind.get("relabel") or ("z" if self.has_selinux and is_ours else "")
        if not relabel:
            return mount_flag(bind)
        if ":" in source + target:
            raise CannotStart(f"{self.name} cannot relabel {quoted(source)}, as a path has a colon in it. Rename it.")
        return f"--volume={source}:{target}:{'ro' if bind['read_only'] else 'rw'},{relabel}"

    def _pass_variables(self, spec: ContainerSpec, kept: list[int]) -> tuple[list[str], dict[str, str]]:
        """Returns flags, and variables for the client to pass on. Those that would affect the client go by file."""
        blanked = {name for setup in kept for name in json.loads(spec.attempt.file(setup, "kept").read_text())}
        env = {name: value for name, value in spec.image.env.items() if name in blanked} | _variables_of(spec)
        without_proxies = _without_proxies(self.client, env, spec.file("config")) if self.name == "docker" else {}
        unset, exports = sorted(blanked - env.keys()), _exports_of(spec)
        env = {name: value for name, value in env.items() if name not in exports}
        by_file = [name for name in env if affects_client(name) or not VARIABLE_NAME.fullmatch(name)]
        for name in by_file:
            if not _LINE.fullmatch(f"{name}={env[name]}"):
                problem = f"the variable {quoted(name)} cannot be passed to a container."
                raise CannotStart(f"{problem} Take the spaces out of its name, and the line breaks out of its value.")
        (env_file := spec.file("env")).write_text("".join(f"{name}={env[name]}\n" for name in by_file))
        by_name = {name: env[name] for name in env.keys() - by_file}
        flags = [f"--env-file={env_file}", *(f"--env={name}" for name in by_name)]
        if self.name == "podman":
            return [*flags, *(f"--unsetenv={name}" for name in unset)], by_name
        # Docker unsets a variable that is given by name, if its client does not have it.
        flags += (f"--env={name}" for name in unset if name not in self.client.env)
        return flags, by_name | without_proxies

    def _state_of(self, name: str) -> tuple[dict[str, Any], str]:
        """The container's state, and the engine's reason if that is empty."""
        reply = self.client.call(["container", "inspect", name], _TIMEOUT)
        return json_object(reply.output).get("State") or {}, reply.reason

    def _exit_code(self, spec: ContainerSpec, ending: Exit, got_sigterm: bool) -> int:
        state, reason = self._state_of(spec.name)
        status = state.get("Status")
        if status in ("created", "configured", "initialized"):
            if got_sigterm:
                return ending.code
            raise not_started(self.name, error_line(state.get("Error") or ending.tail))
        if status not in ("exited", "stopped"):
            reason = f"it is {status}" if status else reason
            raise StepFailure("container_gone", f"{self.name} lost its container, so its outcome is unknown ({reason})")
        if state.get("OOMKilled") and state["ExitCode"]:
            memory = spec.attempt.launch["memory"]
            limit = f"passed its memory limit of {units.size(memory)}" if memory else "ran out of memory"
            raise StepFailure("memory_limit", limit, state["ExitCode"])
        return int(state["ExitCode"])

    def _keep_changes(self, spec: ContainerSpec) -> None:
        """Commits a setup step's container as the image of the steps that follow.

        A commit copies the container's variables and user into the image, unless `--change` replaces them.
        """
        directory, name = spec.attempt.directory, spec.name
        variables = sorted(_variables_of(spec).keys() - _exports_of(spec).keys())
        changes = [f"--change=ENV {variable}=" for variable in variables]
        if "user" in dict(spec.container["options"]):
            changes.append(f"--change=USER {spec.image.user or 0}")
        # Numbered downwards, as an image cannot be removed before those that are made from it.
        cleanup.record(directory, f"image-{999_999 - spec.index}", self.client, ["rmi", "--no-prune", name])
        reply = self.client.call(["commit", *changes, name, name], None)
        if not reply.succeeded:
            raise CannotStart(f"{self.name} cannot keep what the setup changed in its container: {reply.reason}")
        spec.file("kept").write_text(json.dumps(variables))


def _login(client: Client, container: Container, directory: Path) -> dict[str, str]:
    """Variables for one pull, so that the login is neither on a command line nor kept for other jobs."""
    login, registry = directory / "login", images.registry_of(container["image"])
    auth = base64.b64encode(os.fsencode(f"{container['username']}:{container['password']}")).decode()
    auths = {_HUB_LOGIN if registry == images.DOCKER_HUB else registry: {"auth": auth}}
    return client.write_config(login, auths=auths) | {"REGISTRY_AUTH_FILE": str(login / "config.json")}


def _without_proxies(client: Client, variables: Collection[str], directory: Path) -> dict[str, str]:
    """Gives the client a configuration without the proxies that the job sets, which would override the job's own."""
    taken = {name.lower().replace("_proxy", "proxy") for name in variables if name.lower().endswith("_proxy")}
    if not (taken and isinstance(by_engine := client.config().get("proxies"), dict)):
        return {}
    rest = {
        engine: {kind: address for kind, address in (proxies or {}).items() if kind.lower() not in taken}
        for engine, proxies in by_engine.items()
    }
    return client.write_config(directory, proxies=rest)


def _stdin_flags() -> list[str]:
    """The flags that pass on the stdin of this fork, which is the step's."""
    if os.isatty(0):
        return ["--interactive", "--tty"]
    return ["--interactive"] if stat.S_ISFIFO(os.fstat(0).st_mode) else []


def _variables_of(spec: ContainerSpec) -> dict[str, str]:
    if spec.env.get(GPUS_VARIABLE) == "":
        # CUDA's images ask for `all`, and get them where NVIDIA's runtime is the engine's default.
        return spec.env | {"NVIDIA_VISIBLE_DEVICES": "void"}
    privileged = dict(spec.container["options"]).get("privileged", "false")
    if not spec.gpus or privileged not in _FALSE:  # A privileged container has all the node's GPUs.
        return spec.env
    # Any other has only its own, and numbers them from 0.
    numbers = (str(position) if gpu.isdigit() else gpu for position, gpu in enumerate(spec.gpus))
    return spec.env | {GPUS_VARIABLE: ",".join(numbers)}


def _exports_of(spec: ContainerSpec) -> dict[str, str]:
    """The variables that the init script sets, and that the engine therefore never sees.

    Docker copies a container's whole configuration into `container_config` of the image that it commits, and no flag
    changes that. So the secrets of a step that is committed must not be in its configuration.
    """
    if not (spec.keeps_changes and spec.runs_a_shell):
        return {}
    names = filter(VARIABLE_NAME.fullmatch, spec.env)
    return {name: spec.env[name] for name in names if not _NOT_FOR_EXPORT.fullmatch(name)}


def _network_of(attempt: SandboxedAttempt) -> str:
    return f"batchctl-{attempt.name}"


def _label_of(attempt: SandboxedAttempt) -> str:
    return f"--label=batchctl.attempt={attempt.name}"
