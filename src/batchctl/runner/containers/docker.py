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
from batchctl.runner.containers.box import GPUS, Box, Seat, mount_flag, not_started
from batchctl.runner.containers.images import Image
from batchctl.runner.containers.plan import OWN_NETWORK, Container
from batchctl.runner.containers.setback import Setback
from batchctl.runner.containers.tool import Tool, last_words, would_steer
from batchctl.runner.containers.warden import Exit, Warden
from batchctl.runner.protocol import MARKER, NOBODY
from batchctl.runner.spawn import CannotStart, quoted

_PATIENCE = 60.0
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LINE = re.compile(r"[^\s#][^\s=]*=[^\r\n]*")
_LOADED = re.compile(r"^Loaded image[^:]*: ([^\s,]+)", re.MULTILINE)
_HUB_LOGIN = "https://index.docker.io/v1/"


@dataclass(frozen=True, slots=True)
class Docker:
    name: str  # docker or podman
    tool: Tool
    limits_memory: bool
    limits_cpus: bool

    @classmethod
    def reach(cls, tool: Tool) -> Self | str:
        """Returns why not, if its engine does not answer."""
        # Rootless Podman leaves a process that holds its user namespace for all later calls. It is no task's to end.
        tool = Tool(tool.program, {**tool.env, MARKER: NOBODY})
        reply = tool.call(["info", "--format", "{{json .}}"], _PATIENCE)
        info = _json(reply.output) if reply.is_good else {}
        if "host" in info:  # also behind a `docker` that is Podman in truth
            controllers = info["host"].get("cgroupControllers") or []
            return cls("podman", tool, "memory" in controllers, "cpu" in controllers)
        if info.get("ServerVersion"):
            return cls("docker", tool, bool(info.get("MemoryLimit")), bool(info.get("CpuCfsQuota")))
        return last_words("\n".join(info.get("ServerErrors") or ())) or reply.complaint

    def find(self, reference: str) -> Image | None:
        reply = self.tool.call(["image", "inspect", reference], _PATIENCE)
        found = _json(reply.output)
        return Image.of(found["Id"], found.get("Config") or {}) if "Id" in found else None

    def fetch(self, container: Container, directory: Path) -> Image:
        reference = container["image"]
        if archive := images.archive_of(reference):
            reply = self.tool.call(["load", "--quiet", "--input", archive], None)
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
            reply = self.tool.call(["pull", "--quiet", *flags, reference], None, {**login, MARKER: ""})
        if reply.is_good and reference and (image := self.find(reference)):
            return image
        raise images.not_pulled(container, reply)

    def run(self, box: Box, warden: Warden) -> int:
        seat, name = box.seat, _name_of(box.seat, box.seat.index)
        self.create(box)

        def relay(_: int, number: int) -> bool:
            return self.tool.call(["kill", f"--signal={number}", name], _PATIENCE).is_good

        ending = warden.attend([self.tool.program, "start", "--attach", name], self.tool.env, relay)
        try:
            code = self._exit_code(box, ending, warden.is_told_to_end)
            if seat.is_built_on and not warden.is_told_to_end:
                self._keep_changes(seat)
            return code
        finally:
            leftovers.remove(seat.directory, f"container-{seat.index}")

    def create(self, box: Box) -> None:
        seat, name = box.seat, _name_of(box.seat, box.seat.index)
        if not box.argv:
            raise CannotStart("its image has no command of its own. Give the step one.")
        if box.memory and not self.limits_memory:
            problem = f"{self.name} cannot limit memory on its node, which gives it no memory cgroup."
            raise CannotStart(f"{problem} Delegate one, or leave out the job's memory.")
        env_file = seat.directory / f"{seat.index}.env"
        by_name = _pass_variables(box, env_file)
        flags = [f"--name={name}", *self._flags(box), f"--env-file={env_file}", *(f"--env={key}" for key in by_name)]
        kept = [index for index in seat.builds_on if (seat.directory / f"{index}.kept").exists()]
        image = _name_of(seat, kept[-1]) if kept else box.image.name
        at_once = ["--time=0"] if self.name == "podman" else []
        leftovers.note(seat.directory, f"container-{seat.index}", self.tool, ["rm", "-f", "--volumes", *at_once, name])
        reply = self.tool.call(["create", *flags, image, *box.argv[1:]], None, by_name)
        if not reply.is_good:
            raise CannotStart(f"{self.name} cannot make its container: {reply.complaint}")

    def _flags(self, box: Box) -> Iterator[str]:
        # Without an init, the program is process 1, which a signal that it does not handle cannot end.
        yield from ("--init", "--pull=never", "--log-driver=none", f"--label=batchctl.attempt={box.seat.attempt}")
        yield from (f"--workdir={box.workdir}", *map(mount_flag, box.binds))
        if box.no_network or not OWN_NETWORK & {name for name, _ in box.options}:
            yield f"--network={'none' if box.no_network else 'host'}"
        if box.memory:
            yield from (f"--memory={box.memory}", f"--memory-swap={box.memory}")
        if self.limits_cpus:
            yield f"--cpus={min(max(box.cpus, 0.01), os.cpu_count() or 1):g}"  # Docker refuses any other.
        if self.name == "podman":
            yield from (f"--entrypoint={json.dumps(box.argv[:1])}", "--http-proxy=false")
            yield from (f"--device=nvidia.com/gpu={gpu}" for gpu in box.gpus)
        else:
            yield f"--entrypoint={box.argv[0]}"
            yield from [f'--gpus="device={",".join(box.gpus)}"'] if box.gpus else []
        yield from (f"--{name}" if value is None else f"--{name}={value}" for name, value in box.options)

    def _exit_code(self, box: Box, ending: Exit, was_told_to_end: bool) -> int:
        name = _name_of(box.seat, box.seat.index)
        reply = self.tool.call(["container", "inspect", name], _PATIENCE)
        state = _json(reply.output).get("State") or {}
        status = state.get("Status")
        if status in ("created", "configured", "initialized"):
            if was_told_to_end:
                return ending.code
            raise not_started(self.name, last_words(state.get("Error") or ending.tail))
        if status not in ("exited", "stopped"):
            reason = f"it is {status}" if status else reply.complaint
            raise Setback("container_gone", f"{self.name} lost its container, so its outcome is unknown ({reason})")
        if state.get("OOMKilled") and state["ExitCode"]:
            limit = f"passed its memory limit of {units.size(box.memory)}" if box.memory else "ran out of memory"
            raise Setback("memory_limit", limit, state["ExitCode"])
        return int(state["ExitCode"])

    def _keep_changes(self, seat: Seat) -> None:
        name = _name_of(seat, seat.index)
        # Numbered downwards, as an image cannot be removed before those that are made from it.
        leftovers.note(seat.directory, f"image-{999_999 - seat.index}", self.tool, ["rmi", "--no-prune", name])
        reply = self.tool.call(["commit", name, name], None)
        if not reply.is_good:
            raise CannotStart(f"{self.name} cannot keep what the setup changed in its container: {reply.complaint}")
        (seat.directory / f"{seat.index}.kept").touch()

    def _login(self, container: Container, directory: Path) -> dict[str, str]:
        """For one pull, so that it is neither on a command line nor kept for other jobs."""
        own = Path(self.tool.env.get("DOCKER_CONFIG") or f"{self.tool.env.get('HOME')}/.docker")
        place, registry = directory / "login", images.registry_of(container["image"])
        place.mkdir(exist_ok=True)
        proof = base64.b64encode(os.fsencode(f"{container['username']}:{container['password']}")).decode()
        config: dict[str, Any] = {"auths": {_HUB_LOGIN if registry == images.DOCKER_HUB else registry: {"auth": proof}}}
        with suppress(OSError, ValueError):  # The context says where the engine is.
            config["currentContext"] = _json((own / "config.json").read_text()).get("currentContext", "")
            (place / "contexts").symlink_to(own / "contexts")
        (place / "config.json").write_text(json.dumps(config))
        return {"DOCKER_CONFIG": str(place), "REGISTRY_AUTH_FILE": str(place / "config.json")}


def _pass_variables(box: Box, env_file: Path) -> dict[str, str]:
    """Returns those that the client is to take from its own environment, where any value fits. The rest go by file."""
    env = dict(box.env)
    if box.gpus:  # A container has only its own, and numbers them from 0.
        env[GPUS] = ",".join(map(str, range(len(box.gpus))))
    lines = {name: f"{name}={value}" for name, value in env.items() if would_steer(name) or not _NAME.fullmatch(name)}
    for name, line in lines.items():
        if not _LINE.fullmatch(line):
            problem = f"the variable {quoted(name)} cannot be passed to a container."
            raise CannotStart(f"{problem} Take the spaces out of its name, and the line breaks out of its value.")
    env_file.write_text("".join(f"{line}\n" for line in lines.values()))
    return {name: value for name, value in env.items() if name not in lines}


def _name_of(seat: Seat, index: int) -> str:
    return f"batchctl-{seat.attempt}-{index}"


def _json(text: str) -> dict[str, Any]:
    """An object, or the only one in a list, as `inspect` prints it."""
    with suppress(ValueError):
        match json.loads(text):
            case dict(value) | [dict(value)]:
                return value
    return {}
