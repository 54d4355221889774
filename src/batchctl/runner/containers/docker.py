"""Docker, and Podman, which takes nearly the same commands. Their containers outlive the client that made them."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from batchctl import units
from batchctl.runner.containers import images, leftovers
from batchctl.runner.containers.client import Client, last_words, would_steer
from batchctl.runner.containers.container_spec import ContainerSpec, StepPlace, mount_flag, not_started
from batchctl.runner.containers.failure import StepFailure
from batchctl.runner.containers.images import Image
from batchctl.runner.containers.plan import OWN_NETWORK, Container
from batchctl.runner.containers.warden import Exit, Warden
from batchctl.runner.errors import CannotStart, quoted
from batchctl.runner.protocol import GPUS_VARIABLE, MARKER, NOBODY

_PATIENCE = 60.0
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LINE = re.compile(r"[^\s#][^\s=]*=[^\r\n]*")
_LOADED = re.compile(r"^Loaded image[^:]*: ([^\s,]+)", re.MULTILINE)
_HUB_LOGIN = "https://index.docker.io/v1/"


@dataclass(frozen=True, slots=True)
class Docker:
    name: str  # docker or podman
    client: Client
    limits_memory: bool
    limits_cpus: bool

    @classmethod
    def reach(cls, client: Client) -> Self | str:
        """Returns why not, if its engine does not answer."""
        # Rootless Podman leaves a process that holds its user namespace for all later calls. It is no task's to end.
        client = Client(client.program, {**client.env, MARKER: NOBODY})
        reply = client.call(["info", "--format", "{{json .}}"], _PATIENCE)
        info = _json(reply.output) if reply.is_good else {}
        if "host" in info:  # also behind a `docker` that is Podman in truth
            controllers = info["host"].get("cgroupControllers") or []
            return cls("podman", client, "memory" in controllers, "cpu" in controllers)
        if info.get("ServerVersion"):
            return cls("docker", client, bool(info.get("MemoryLimit")), bool(info.get("CpuCfsQuota")))
        return last_words("\n".join(info.get("ServerErrors") or ())) or reply.complaint

    def find(self, reference: str) -> Image | None:
        reply = self.client.call(["image", "inspect", reference], _PATIENCE)
        found = _json(reply.output)
        return Image.of(found["Id"], found.get("Config") or {}) if "Id" in found else None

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
            flags += ["--tls-verify=false"] if self.name == "podman" and images.is_on_loopback(reference) else []
            login = self._login(container, directory) if container["password"] else {}
            reply = self.client.call(["pull", "--quiet", *flags, reference], None, {**login, MARKER: ""})
        if reply.is_good and reference and (image := self.find(reference)):
            return image
        raise images.not_pulled(container, reply)

    def run(self, spec: ContainerSpec, warden: Warden) -> int:
        place, name = spec.place, _name_of(spec.place, spec.place.index)
        self.create(spec)

        def relay(_: int, number: int) -> bool:
            return self.client.call(["kill", f"--signal={number}", name], _PATIENCE).is_good

        ending = warden.attend([self.client.program, "start", "--attach", name], self.client.env, relay)
        try:
            code = self._exit_code(spec, ending, warden.is_told_to_end)
            if place.is_built_on and not warden.is_told_to_end:
                self._keep_changes(place)
            return code
        finally:
            leftovers.remove(place.directory, f"container-{place.index}")

    def create(self, spec: ContainerSpec) -> None:
        place, name = spec.place, _name_of(spec.place, spec.place.index)
        if not spec.argv:
            raise CannotStart("its image has no command of its own. Give the step one.")
        if spec.memory and not self.limits_memory:
            problem = f"{self.name} cannot limit memory on its node, which gives it no memory cgroup."
            raise CannotStart(f"{problem} Delegate one, or leave out the job's memory.")
        env_file = place.directory / f"{place.index}.env"
        by_name = _pass_variables(spec, env_file)
        flags = [f"--name={name}", *self._flags(spec), f"--env-file={env_file}", *(f"--env={key}" for key in by_name)]
        kept = [index for index in place.builds_on if (place.directory / f"{index}.kept").exists()]
        image = _name_of(place, kept[-1]) if kept else spec.image.name
        at_once = ["--time=0"] if self.name == "podman" else []
        leftovers.note(
            place.directory, f"container-{place.index}", self.client, ["rm", "-f", "--volumes", *at_once, name]
        )
        reply = self.client.call(["create", *flags, image, *spec.argv[1:]], None, by_name)
        if not reply.is_good:
            raise CannotStart(f"{self.name} cannot make its container: {reply.complaint}")

    def _flags(self, spec: ContainerSpec) -> Iterator[str]:
        # Without an init, the program is process 1, which a signal that it does not handle cannot end.
        yield from ("--init", "--pull=never", "--log-driver=none", f"--label=batchctl.attempt={spec.place.attempt}")
        yield from (f"--workdir={spec.workdir}", *map(mount_flag, spec.binds))
        if spec.no_network or not OWN_NETWORK & {name for name, _ in spec.options}:
            yield f"--network={'none' if spec.no_network else 'host'}"
        if spec.memory:
            yield from (f"--memory={spec.memory}", f"--memory-swap={spec.memory}")
        if self.limits_cpus:
            yield f"--cpus={min(max(spec.cpus, 0.01), os.cpu_count() or 1):g}"  # Docker refuses any other.
        if self.name == "podman":
            yield from (f"--entrypoint={json.dumps(spec.argv[:1])}", "--http-proxy=false")
            yield from (f"--device=nvidia.com/gpu={gpu}" for gpu in spec.gpus)
        else:
            yield f"--entrypoint={spec.argv[0]}"
            yield from [f'--gpus="device={",".join(spec.gpus)}"'] if spec.gpus else []
        yield from (f"--{name}" if value is None else f"--{name}={value}" for name, value in spec.options)

    def _exit_code(self, spec: ContainerSpec, ending: Exit, was_told_to_end: bool) -> int:
        name = _name_of(spec.place, spec.place.index)
        reply = self.client.call(["container", "inspect", name], _PATIENCE)
        state = _json(reply.output).get("State") or {}
        status = state.get("Status")
        if status in ("created", "configured", "initialized"):
            if was_told_to_end:
                return ending.code
            raise not_started(self.name, last_words(state.get("Error") or ending.tail))
        if status not in ("exited", "stopped"):
            reason = f"it is {status}" if status else reply.complaint
            raise StepFailure("container_gone", f"{self.name} lost its container, so its outcome is unknown ({reason})")
        if state.get("OOMKilled") and state["ExitCode"]:
            limit = f"passed its memory limit of {units.size(spec.memory)}" if spec.memory else "ran out of memory"
            raise StepFailure("memory_limit", limit, state["ExitCode"])
        return int(state["ExitCode"])

    def _keep_changes(self, place: StepPlace) -> None:
        name = _name_of(place, place.index)
        # Numbered downwards, as an image cannot be removed before those that are made from it.
        leftovers.note(place.directory, f"image-{999_999 - place.index}", self.client, ["rmi", "--no-prune", name])
        reply = self.client.call(["commit", name, name], None)
        if not reply.is_good:
            raise CannotStart(f"{self.name} cannot keep what the setup changed in its container: {reply.complaint}")
        (place.directory / f"{place.index}.kept").touch()

    def _login(self, container: Container, directory: Path) -> dict[str, str]:
        """For one pull, so that it is neither on a command line nor kept for other jobs."""
        own = Path(self.client.env.get("DOCKER_CONFIG") or f"{self.client.env.get('HOME')}/.docker")
        login, registry = directory / "login", images.registry_of(container["image"])
        login.mkdir(exist_ok=True)
        proof = base64.b64encode(os.fsencode(f"{container['username']}:{container['password']}")).decode()
        config: dict[str, Any] = {"auths": {_HUB_LOGIN if registry == images.DOCKER_HUB else registry: {"auth": proof}}}
        with suppress(OSError, ValueError):  # The context says where the engine is.
            config["currentContext"] = _json((own / "config.json").read_text()).get("currentContext", "")
            (login / "contexts").symlink_to(own / "contexts")
        (login / "config.json").write_text(json.dumps(config))
        return {"DOCKER_CONFIG": str(login), "REGISTRY_AUTH_FILE": str(login / "config.json")}


def _pass_variables(spec: ContainerSpec, env_file: Path) -> dict[str, str]:
    """Returns those that the client is to take from its own environment, where any value fits. The rest go by file."""
    env = dict(spec.env)
    if spec.gpus:  # A container has only its own, and numbers them from 0.
        env[GPUS_VARIABLE] = ",".join(map(str, range(len(spec.gpus))))
    lines = {name: f"{name}={value}" for name, value in env.items() if would_steer(name) or not _NAME.fullmatch(name)}
    for name, line in lines.items():
        if not _LINE.fullmatch(line):
            problem = f"the variable {quoted(name)} cannot be passed to a container."
            raise CannotStart(f"{problem} Take the spaces out of its name, and the line breaks out of its value.")
    env_file.write_text("".join(f"{line}\n" for line in lines.values()))
    return {name: value for name, value in env.items() if name not in lines}


def _name_of(place: StepPlace, index: int) -> str:
    return f"batchctl-{place.attempt}-{index}"


def _json(text: str) -> dict[str, Any]:
    """An object, or the only one in a list, as `inspect` prints it."""
    with suppress(ValueError):
        match json.loads(text):
            case dict(value) | [dict(value)]:
                return value
    return {}
