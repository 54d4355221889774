"""A runtime's client: its program, such as `docker`, with the environment in which it is called."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# A job's own variables are for its container. Of the submitter's and the runner's, a runtime gets these.
_STEERING = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|DBUS_SESSION_BUS_ADDRESS|REGISTRY_AUTH_FILE|SSH_AUTH_SOCK|LD_LIBRARY_PATH"
    r"|(XDG|DOCKER|CONTAINERS?|PODMAN|APPTAINER|SINGULARITY|SSL_CERT)_\w+|(?i:(https?|no|all)_proxy)"
)
_LOADING = re.compile(r"LD_\w+|GO(DEBUG|GC|MAXPROCS|MEMLIMIT|TRACEBACK)|LISTEN_\w+|NOTIFY_SOCKET|STORAGE_\w+|OTEL_\w+")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_COMPLAINT = 400


@dataclass(frozen=True, slots=True)
class Reply:
    is_good: bool
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        return last_words(self.errors) or "it gave no reason"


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


def environment(submitter_env: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in {**os.environ, **submitter_env}.items() if _STEERING.fullmatch(name)}
    paths = (submitter_env.get("PATH"), os.environ.get("PATH"))
    return env | {"PATH": ":".join(filter(None, paths)) or os.defpath}


def would_steer(name: str) -> bool:
    """Whether the program itself would heed a variable of that name."""
    return bool(_STEERING.fullmatch(name) or _LOADING.fullmatch(name))


def last_words(text: str) -> str:
    """The line in which a runtime says what went wrong."""
    lines = [" ".join(line.split()) for line in _COLOURS.sub("", text).splitlines()]
    lines = [line for line in lines if line and "--help" not in line]
    last = lines[-1].rstrip(".") if lines else ""
    return last if len(last) <= _LONGEST_COMPLAINT else f"...{last[-_LONGEST_COMPLAINT:]}"
