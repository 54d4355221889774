"""References to images, and what it means when one cannot be pulled."""

import os
import re
from dataclasses import dataclass

from batchctl.errors import quoted
from batchctl.runner.containers.client import Reply
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.launch_options import Container
from batchctl.runner.protocol import FailureKind

DOCKER_HUB = "docker.io"
ARCHIVES = ("docker-archive:", "oci-archive:")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
_RATE_LIMIT = re.compile(r"toomanyrequests|too many requests|(code|status):? 429\b", re.IGNORECASE)
_DENIED = re.compile(
    r"unauthorized|denied:|access denied|authentication required|no basic auth|username/password", re.I
)
_UNKNOWN = re.compile(r"(manifest|name)[ _]unknown|(:|manifest for \S+|404) not found|no matching manifest", re.I)


@dataclass(frozen=True, slots=True)
class Image:
    """An image that is on the node."""

    name: str  # as its runtime takes it
    entrypoint: list[str]
    command: list[str]
    workdir: str
    user: str
    env: dict[str, str]

    @classmethod
    def from_config(cls, name: str, config: dict[str, object]) -> "Image":
        """`config` is that of the OCI image format."""
        entrypoint, command = (_words(config.get(key)) for key in ("Entrypoint", "Cmd"))
        env = {key: value for key, _, value in (entry.partition("=") for entry in _words(config.get("Env")))}
        return cls(name, entrypoint, command, str(config.get("WorkingDir") or ""), str(config.get("User") or ""), env)


def archive_of(reference: str) -> str | None:
    """The path, if it names what `docker save` writes."""
    return reference.partition(":")[2] if reference.startswith(ARCHIVES) else None


def needs_apptainer(reference: str) -> bool:
    return reference.startswith("/") or "://" in reference


def check_file(reference: str) -> None:
    path = reference if reference.startswith("/") else archive_of(reference)
    if path and not os.path.exists(path):
        raise StepFailure("image_not_found", f"there is no image {quoted(path)} on its node. Check the path.")


def registry_of(reference: str) -> str:
    first, slash, _ = reference.partition("/")
    return first if slash and (first == "localhost" or "." in first or ":" in first) else DOCKER_HUB


def is_on_loopback(reference: str) -> bool:
    """Docker needs no TLS for such a registry. The other runtimes need a flag for that."""
    return bool(_LOOPBACK.fullmatch(registry_of(reference.removeprefix("oras://"))))


def in_full(reference: str) -> str:
    """With the registry that Docker would take. Podman would ask which one is meant."""
    registry = registry_of(reference)
    return reference if reference.startswith(f"{registry}/") else f"{registry}/{reference}"


def absent(reference: str) -> StepFailure:
    problem = f"the image {quoted(reference)} is not on its node, and `--pull never` forbids a pull."
    return StepFailure("image_not_found", f"{problem} Pull it there, or leave that out.")


def not_pulled(container: Container, reply: Reply) -> StepFailure:
    """Runtimes have no exit codes for these failures, but each prints the registry's message."""
    image, password = quoted(container["image"]), container["password"]
    reason = reply.reason.replace(password, "...") if password else reply.reason
    errors = reply.errors.replace(container["image"], "")
    kind: FailureKind = "image_not_found"
    if _RATE_LIMIT.search(errors):
        kind, advice = "registry_rate_limit", "Log in to it, or allow retries with a long retry_delay."
        problem = f"the registry of {image} limits the rate of pulls. {advice}"
    elif _DENIED.search(errors) and password:
        kind, advice = "image_pull", "Check the name, the username and the password."
        problem = f"the registry refused the login for {image}. {advice}"
    elif _DENIED.search(errors):  # Without a login, a registry does not say which of the two it is.
        problem = f"the image {image} does not exist, or needs a login. Check its name, or give one."
    elif _UNKNOWN.search(errors):
        problem = f"the image {image} does not exist. Check its name and tag."
    else:
        return StepFailure("image_pull", f"cannot pull the image {image}: {reason}")
    return StepFailure(kind, f"{problem} ({reason})")


def _words(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []
