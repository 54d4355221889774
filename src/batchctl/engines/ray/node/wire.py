"""The messages between a driver and an agent, beside the runner's own.

A driver adopts the agents of earlier versions. It calls their `hello`, `send` and `receive`, and assigns them nothing
but the tasks of their workers. So those three methods and all of this must stay readable: plain dicts, to which a later
version may add keys that a reader can do without.
"""

from typing import Literal, TypedDict

from batchctl.engines.gateway import Message
from batchctl.runner import protocol


class Placement(TypedDict):
    """What an attempt's slot holds in Ray. The agent keeps it for the next driver."""

    reservation: str  # the name of its placement group; empty for a pool's task, which runs in its worker's
    gpus: list[str]


class Hello(TypedDict):
    """An agent's answer to a new driver."""

    attempts: dict[str, Placement]  # all that it has and the server has not stored, by id


class Assign(TypedDict):
    """Attempts for one slot."""

    type: Literal["assign"]
    start: protocol.Start
    room: Placement  # Agents of earlier versions read it by this name.
    # Only agents of earlier versions read these two.
    workdir_copy: None
    ids_with_input_path: list[str]


class Relayed(TypedDict):
    """A request of the node's transfers on its way to the server, or the answer on its way back."""

    type: Literal["relayed"]
    number: int
    message: Message
    os_user: str | None  # whose runner asks


class Resume(TypedDict):
    """Asks for an attempt's reports, and for its log from `offset` on."""

    type: Literal["resume"]
    id: str
    offset: int


class Forget(TypedDict):
    """Nobody waits for the attempt any more."""

    type: Literal["forget"]
    id: str


class LogPiece(TypedDict):
    type: Literal["log_piece"]
    id: str
    data: bytes
    dropped: int  # bytes that were not kept, just before these
    time: float  # when these bytes arrived, or 0 if the log notes no time here


class ArtifactsPiece(TypedDict):
    """Of one of the two files of `batchctl.data.artifacts`."""

    type: Literal["artifacts_piece"]
    id: str
    is_manifest: bool
    data: bytes
    is_first: bool
    is_last: bool


ToAgent = Assign | Resume | Forget | Relayed | protocol.ToRunner
FromAgent = LogPiece | ArtifactsPiece | Relayed | protocol.Progress | protocol.Unstarted
