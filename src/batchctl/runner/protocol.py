"""What a server and a runner say to each other: one JSON object a line, over a Unix socket.

A server sends new work only to the runner that it started itself, so `Start` and `Launch` may change
freely. Everything else must stay readable across versions, since a server looks after the runners that
older ones left. VERSION rises when an older server could misread a newer runner.

Text that is not UTF-8 travels as lone surrogates, which JSON can escape.
"""

import json
from typing import Any, Literal, TypedDict

VERSION = 1

# In the directory of one runner.
SOCKET = "socket"
JOURNAL = "journal"
SCRIPTS = "scripts"

# Every process of an attempt inherits this variable, whose value names the runner and the attempt.
MARKER = "BATCHCTL_ATTEMPT"
# Its value in a server that a task started by calling batchctl. That server is not the task's to end.
NOBODY = "none"


class Step(TypedDict):
    command: list[str]
    script: str
    script_path: str
    interpreter: str


class Launch(TypedDict):
    steps: list[Step]
    env: dict[str, str]
    workdir: str
    umask: int
    limits: dict[str, int]
    grace: float
    log: str
    log_cap: int
    disk_floor: int


class Start(TypedDict):
    type: Literal["start"]
    id: str
    launch: Launch


class Stop(TypedDict):
    type: Literal["stop"]
    id: str


class Acknowledge(TypedDict):
    type: Literal["acknowledge"]
    id: str


class WatchLog(TypedDict):
    """Asks for one `LogGrew`, as soon as the log is longer than `size`."""

    type: Literal["watch_log"]
    id: str
    size: int


class Started(TypedDict):
    type: Literal["started"]
    id: str
    time: float
    pid: int


class Failure(TypedDict):
    kind: Literal["exit_code", "signal", "could_not_start", "lost"]
    message: str


class Ended(TypedDict):
    type: Literal["ended"]
    id: str
    time: float
    exit_code: int | None
    signal: int | None
    failure: Failure | None
    stopped: bool


class LogGrew(TypedDict):
    type: Literal["log_grew"]
    id: str


class Hello(TypedDict):
    """The runner's first words to a server: every attempt whose result is not acknowledged yet."""

    type: Literal["hello"]
    version: int
    attempts: list[str]
    reports: list[Started | Ended]


ToRunner = Start | Stop | Acknowledge | WatchLog
FromRunner = Hello | Started | Ended | LogGrew


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Decoder:
    """Turns a stream of bytes back into messages. A last line that is cut short is never returned."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[Any]:
        whole, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._partial.append(data)
            return []
        lines = b"".join([*self._partial, whole]).split(b"\n")
        self._partial = [rest]
        return [json.loads(line) for line in lines]


def marker(runner: str, attempt_id: str) -> str:
    return f"{runner}/{attempt_id}"
