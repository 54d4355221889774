"""A runtime's client: its program, such as `docker`, with the environment in which it is called."""

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A client gets these of the submitter's and the runner's variables. A job's own variables are for its container.
_CLIENT_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|DBUS_SESSION_BUS_ADDRESS|REGISTRY_AUTH_FILE|SSH_AUTH_SOCK|LD_LIBRARY_PATH"
    r"|(XDG|DOCKER|CONTAINERS?|PODMAN|APPTAINER|SINGULARITY|SSL_CERT)_\w+|(?i:(https?|no|all)_proxy)"
)
# These change how the client's process runs.
_PROCESS_VARIABLES = re.compile(
    r"LD_\w+|GO(DEBUG|GC|MAXPROCS|MEMLIMIT|TRACEBACK)|LISTEN_\w+|NOTIFY_SOCKET|STORAGE_\w+|OTEL_\w+"
)
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_REASON = 400


@dataclass(frozen=True, slots=True)
class Reply:
    succeeded: bool
    output: str
    errors: str

    @property
    def reason(self) -> str:
        return error_line(self.errors) or "it gave no reason"


@dataclass(frozen=True, slots=True)
class Client:
    program: str
    env: dict[str, str]

    def call(self, arguments: Sequence[str], timeout: float | None, env: Mapping[str, str] | None = None) -> Reply:
        try:
            done = subprocess.run(
                [self.program, *arguments],
                env={**self.env, **(env or {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Reply(False, "", f"no answer within {timeout:g} s")
        except OSError as error:
            return Reply(False, "", f"cannot run {self.program}: {error.strerror}")
        return Reply(not done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))

    def config(self) -> dict[str, Any]:
        """The user's configuration of Docker's client."""
        with suppress(OSError, ValueError):
            return json_object((self._config_directory / "config.json").read_text())
        return {}

    def write_config(self, directory: Path, **settings: object) -> dict[str, str]:
        """With these settings, and the user's way to reach the engine. Returns the variable that selects it."""
        directory.mkdir(exist_ok=True)
        for name in ("contexts", "ca.pem", "cert.pem", "key.pem"):
            with suppress(FileExistsError):
                (directory / name).symlink_to(self._config_directory / name)
        own = {key: value for key, value in self.config().items() if key in ("currentContext", "HttpHeaders")}
        (directory / "config.json").write_text(json.dumps(own | settings))
        return {"DOCKER_CONFIG": str(directory)}

    @property
    def _config_directory(self) -> Path:
        return Path(self.env.get("DOCKER_CONFIG") or f"{self.env.get('HOME')}/.docker")


def environment(submitter_env: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in {**os.environ, **submitter_env}.items() if _CLIENT_VARIABLES.fullmatch(name)}
    paths = (submitter_env.get("PATH"), os.environ.get("PATH"))
    return env | {"PATH": ":".join(filter(None, paths)) or os.defpath}


def affects_client(name: str) -> bool:
    """Whether a variable of that name would change what the client itself does."""
    return bool(_CLIENT_VARIABLES.fullmatch(name) or _PROCESS_VARIABLES.fullmatch(name))


def error_line(text: str) -> str:
    """The line in which a runtime says what went wrong."""
    lines = [" ".join(line.split()) for line in _COLOURS.sub("", text).splitlines()]
    lines = [line for line in lines if line and "--help" not in line]
    last = lines[-1].rstrip(".") if lines else ""
    return last if len(last) <= _LONGEST_REASON else f"...{last[-_LONGEST_REASON:]}"


def json_object(text: str) -> dict[str, Any]:
    """An object, or the only one in a list, as `inspect` prints it."""
    with suppress(ValueError):
        match json.loads(text):
            case dict(value) | [dict(value)]:
                return value
    return {}
