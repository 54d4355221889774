"""What a driver and an agent say to each other, beside the runner's own messages.

A driver adopts the agents of earlier versions, and sends them no `Errand` but a pool's tasks. So all of this must stay
readable.
"""

from typing import Literal, TypedDict

from batchctl.runner import protocol


class Tag(TypedDict):
    """What the next driver must be told of an attempt."""

    reservation: str  # empty for a pool's task, which runs in its worker's
    gpus: list[str]


class Errand(TypedDict):
    """Attempts for one slot."""

    type: Literal["errand"]
    start: protocol.Start
    tag: Tag
    copy: str | None  # the copy of a snapshot in which they run
    inputs: list[str]  # those of the attempts whose BATCH_INPUT is a path on the server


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
    time: float  # 0 unless the log has a mark here


class ArtifactsPiece(TypedDict):
    """Of one of the two files of `batchctl.logs.artifacts`."""

    type: Literal["artifacts_piece"]
    id: str
    is_manifest: bool
    data: bytes
    is_first: bool
    is_last: bool


ToAgent = Errand | Resume | Forget | protocol.ToRunner
FromAgent = LogPiece | ArtifactsPiece | protocol.Progress | protocol.Unstarted
