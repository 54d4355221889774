"""What travels on a stream: the socket that joins one caller to one process, through the server.

A frame is a header and then bytes of stdin, stdout or stderr, or a message in JSON. The runner begins with `Ready`, and
the server answers with `Open`. So a stream that ends before `Ready` has started nothing, and may be tried again.
A server opens streams to the runners of earlier versions too, so all of this must stay readable.
"""

import struct
from enum import IntEnum
from typing import Literal, NotRequired, TypedDict

from batchctl.runner.ipc import json_lines
from batchctl.runner.launch_options import FileNames

HEADER = struct.Struct("!BI")  # the kind, and the length of what follows
LARGEST_OUTPUT = 256 * 1024  # in one frame
# The server sends no more stdin while this much is unconfirmed. The runner can therefore always read, and a signal
# never waits behind input that the process does not take.
STDIN_WINDOW = 4 * 1024 * 1024


class Kind(IntEnum):
    MESSAGE = 0
    STDIN = 1
    STDOUT = 2
    STDERR = 3


class Ready(TypedDict):
    type: Literal["ready"]


class Resize(TypedDict):
    type: Literal["resize"]
    rows: int
    columns: int


class Share(TypedDict):
    group: str
    cpu_milli: int
    gpus: int
    task_cpu_milli: int  # all that there is to share


class Open(TypedDict):
    type: Literal["open"]
    id: str  # the attempt
    command: list[str]  # empty for the attempt's own stdin and terminal
    env: dict[str, str]
    tty: bool
    size: Resize
    share: NotRequired[Share]
    workdir: NotRequired[str]
    files: NotRequired[FileNames]
    request_id: NotRequired[str]  # A later stream with the same one takes the program over.
    is_resumed: NotRequired[bool]  # That is all that this one may do.
    is_abandoned: NotRequired[bool]  # This one only says that the program's caller has gone.


class Signal(TypedDict):
    type: Literal["signal"]
    number: int


class CloseStdin(TypedDict):
    """Only this ends the input. The end of the stream does not."""

    type: Literal["close_stdin"]


class Refused(TypedDict):
    type: Literal["refused"]
    problem: str  # reads on from "the task"
    may_pass: bool  # It is worth trying again soon.


class Opened(TypedDict):
    type: Literal["opened"]
    offset: int  # the bytes of stdin that earlier streams have brought
    is_whole: bool  # One of them has closed it.


class Confirmed(TypedDict):
    type: Literal["confirmed"]
    offset: int  # The bytes of stdin before it have been passed to the process.


class Exited(TypedDict):
    """The last frame."""

    type: Literal["exited"]
    code: int  # negative for a signal
    message: str  # empty if the code says all


ToRunner = Open | Resize | Signal | CloseStdin
FromRunner = Ready | Refused | Opened | Confirmed | Exited


def message_frame(message: ToRunner | FromRunner) -> bytes:
    return data_frame(Kind.MESSAGE, json_lines.encode(message))


def data_frame(kind: Kind, data: bytes) -> bytes:
    return HEADER.pack(kind, len(data)) + data
