"""The driver's client of one agent: it sends orders there, and stores the logs and artifacts that come back."""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.exceptions import ActorUnavailableError, RayError

from batchctl import durable
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Adopted, Report, Unstarted
from batchctl.data import artifacts, log_files
from batchctl.data.log_files import log_path
from batchctl.engines.messages import report_from
from batchctl.engines.ray import faults
from batchctl.engines.ray.cluster_view import RayNode
from batchctl.engines.ray.node import wire
from batchctl.engines.ray.node.wire import ArtifactsPiece
from batchctl.engines.sampling import Sample, Target
from batchctl.runner import logwriter, protocol
from batchctl.runner.artifacts.copy import sync_directories

_RETRY_DELAY = 0.5
_SAMPLE_TIMEOUT = 3.0
_PING_EVERY = 2.0  # while the node has attempts
_LONGEST_ANSWER = 2.5  # Users are then told that the node does not answer. Nothing else depends on it.


def _save_piece(log: str, piece: ArtifactsPiece, disk_floor: int) -> None:
    """A file is synced with its last piece, since the node's copy goes once the result is stored. Blocks."""
    directory = log_files.artifacts_path(log)
    os.makedirs(directory, exist_ok=True)
    disk = os.statvfs(directory)
    if disk.f_blocks and disk.f_bavail * disk.f_frsize - len(piece["data"]) < logwriter.reserve(disk, disk_floor):
        raise OSError(0, "its disk is nearly full")
    name = artifacts.MANIFEST if piece["is_manifest"] else artifacts.DATA
    with open(os.path.join(directory, name), "wb" if piece["is_first"] else "ab") as file:
        file.write(piece["data"])
        if piece["is_last"]:
            durable.flush(file)
    if piece["is_manifest"] and piece["is_last"]:
        sync_directories(directory)


@dataclass(frozen=True, slots=True)
class AgentListener:
    """Where a client sends reports, and where it stores logs."""

    on_report: Callable[[Report], None]
    on_log_grew: Callable[[AttemptId], None]
    relay: Callable[["AgentClient", wire.Relayed], None]
    # Called for each attempt of an earlier driver. Returns whether the server still expects it.
    adopt: Callable[["AgentClient", AttemptId, wire.Placement], bool]
    logs: Path
    log_limits: protocol.LogLimits


@dataclass(slots=True)
class RemoteAttempt:
    """An attempt that is on the node, or whose result is not stored yet."""

    id: AttemptId
    log_path: str
    log: logwriter.LogWriter
    is_sent: bool
    has_ended: bool = False
    is_watched: bool = False
    artifacts_error: str | None = None  # why its artifacts could not be written


class AgentClient:
    def __init__(self, name: str, actor: Any, node: RayNode, listener: AgentListener, is_adopted: bool) -> None:
        self.name = name
        self.actor = actor
        self.node = node
        self.is_adopted = is_adopted  # It may be of another version, so it gets no new slots.
        self.is_ready = asyncio.Event()
        self.needed_at = time.monotonic()
        self._listener = listener
        self.attempts: dict[str, RemoteAttempt] = {}
        self._outbox: list[wire.ToAgent] = []
        self._has_messages = asyncio.Event()
        self._called_at = time.monotonic()
        self._is_answered = True

    @property
    def is_silent(self) -> bool:
        """Whether the agent has left a call unanswered. Ray takes about a minute to notice a node that is cut off."""
        return not self._is_answered and time.monotonic() - self._called_at > _LONGEST_ANSWER

    def ping_if_due(self) -> None:
        if self.attempts and time.monotonic() - self._called_at > _PING_EVERY:
            self._has_messages.set()

    async def run(self) -> None:
        """Raises RayError once Ray declares the agent dead. While it is only out of reach, this keeps trying."""
        while True:
            with suppress(ActorUnavailableError):
                epoch = await self._handshake()
                await _until_one_ends(self._send_loop(epoch), self._receive_loop(epoch))
            self.is_ready.clear()
            self._is_answered = False
            await asyncio.sleep(_RETRY_DELAY)

    def assign(self, assign: wire.Assign, attempt_ids: Collection[AttemptId]) -> None:
        for attempt_id in attempt_ids:
            self.attempts[str(attempt_id)] = self._new_remote(attempt_id, is_sent=False)
        self.send(assign)

    def send(self, message: wire.ToAgent) -> None:
        self._outbox.append(message)
        self._has_messages.set()

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        ended = []
        for attempt_id in map(str, attempt_ids):
            remote = self.attempts.pop(attempt_id, None)
            if remote and not remote.has_ended:  # The server gave up on it just as we found it again.
                self.send(wire.Forget(type="forget", id=attempt_id))
            else:
                ended.append(attempt_id)
        self.needed_at = time.monotonic()
        self.send(protocol.Acknowledge(type="acknowledge", ids=ended))

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        if remote := self.attempts.get(str(attempt_id)):
            remote.log.check_not_deleted()
            remote.is_watched = remote.log.size <= size
            if not remote.is_watched:
                self._listener.on_log_grew(attempt_id)

    async def sample(self, targets: dict[str, Target], with_processes: bool) -> dict[str, Sample]:
        """Empty if the node does not answer in time, or its agent is of a version that takes no samples."""
        with suppress(RayError, TimeoutError):
            if hasattr(self.actor, "sample"):
                return dict(await asyncio.wait_for(self.actor.sample.remote(targets, with_processes), _SAMPLE_TIMEOUT))
        return {}

    async def free_port(self) -> int:
        """Raises NodeFault or Interrupted."""
        try:
            return int(await self.actor.free_port.remote())
        except RayError as error:
            raise faults.from_ray_error(self.node, error) from error

    async def _handshake(self) -> str:
        """Earlier messages may or may not have arrived. The agent's answer lists the attempts that did."""
        epoch = secrets.token_hex(8)
        known = dict(self.attempts)
        self._outbox.clear()
        hello: wire.Hello = await self.actor.hello.remote(epoch)
        self._is_answered = True
        for attempt_id, remote in known.items():
            if attempt_id not in hello["attempts"] and not remote.has_ended:
                self._on_unstarted(remote)
        for attempt_id, placement in hello["attempts"].items():
            parsed = AttemptId.parse(attempt_id)
            if attempt_id not in self.attempts and self._listener.adopt(self, parsed, placement):
                self.attempts[attempt_id] = self._new_remote(parsed, is_sent=True)
                self.attempts[attempt_id].log.resume()
            if (found := self.attempts.get(attempt_id)) is None:
                self.send(wire.Forget(type="forget", id=attempt_id))
            elif not found.has_ended:
                self.send(wire.Resume(type="resume", id=attempt_id, offset=found.log.size))
                self._listener.on_report(Adopted(found.id))
        self.is_ready.set()
        return epoch

    async def _send_loop(self, epoch: str) -> None:
        while await self._has_messages.wait():
            self._has_messages.clear()
            messages, self._outbox = self._outbox, []
            for message in messages:
                if message["type"] == "assign":
                    self._note_sent(message)
            self._called_at = time.monotonic()
            self._is_answered = False
            await self.actor.send.remote(epoch, messages)
            self._is_answered = True

    def _note_sent(self, assign: wire.Assign) -> None:
        """From now on the attempts may have started, so they are lost and not requeued if the agent dies."""
        for assignment in assign["start"]["assignments"]:
            if remote := self.attempts.get(assignment["id"]):
                remote.is_sent = True

    async def _receive_loop(self, epoch: str) -> None:
        """Ends if an earlier `hello` has arrived late, and has replaced our epoch."""
        messages: list[wire.FromAgent]
        while messages := await self.actor.receive.remote(epoch):
            for message in messages:
                if message["type"] == "relayed":
                    self._on_request(message)
                    continue
                if (remote := self.attempts.get(message["id"])) is None:
                    continue
                if message["type"] == "artifacts_piece":
                    await self._save(remote, message)
                else:
                    self._on_message(remote, message)
            for message in messages:  # A descriptor for each running attempt of a cluster would be too many.
                if message["type"] == "log_piece" and (remote := self.attempts.get(message["id"])):
                    remote.log.close()

    def _on_request(self, request: wire.Relayed) -> None:
        """An attempt may publish until the server has stored a result for it, which may be that it was lost."""
        match request["message"][0]:
            case {"type": "may_publish", "ids": list(ids)}:
                allowed = [attempt_id for attempt_id in map(str, ids) if attempt_id in self.attempts]
                self.send(request | {"message": ({"ids": allowed}, b"")})
            case _:
                self._listener.relay(self, request)

    async def _save(self, remote: RemoteAttempt, piece: wire.ArtifactsPiece) -> None:
        try:
            if not remote.artifacts_error:
                await asyncio.to_thread(_save_piece, remote.log_path, piece, self._listener.log_limits["disk_floor"])
        except OSError as error:
            remote.artifacts_error = f"the server cannot keep its artifacts: {error.strerror}"
            # An incomplete copy cannot be read, and takes space that other jobs need.
            await asyncio.to_thread(shutil.rmtree, log_files.artifacts_path(remote.log_path), ignore_errors=True)

    def _on_message(
        self, remote: RemoteAttempt, message: wire.LogPiece | protocol.Progress | protocol.Unstarted
    ) -> None:
        if message["type"] == "log_piece":
            if message["dropped"]:
                remote.log.skip(message["dropped"])
            remote.log.write(message["data"], message["time"])
            if remote.is_watched:
                remote.is_watched = False
                self._listener.on_log_grew(remote.id)
        elif message["type"] == "unstarted":
            self._on_unstarted(remote)
        else:
            if message["type"] == "ended":
                remote.has_ended = True
                remote.log.close()
                if remote.artifacts_error and not message["failure"] and not message["stopped"]:
                    message["failure"] = protocol.Failure(kind="output", message=remote.artifacts_error, in_setup=False)
            self._listener.on_report(report_from(message))

    def _new_remote(self, attempt_id: AttemptId, is_sent: bool) -> RemoteAttempt:
        path = log_path(self._listener.logs, *attempt_id)
        return RemoteAttempt(attempt_id, path, logwriter.LogWriter(path, **self._listener.log_limits), is_sent)

    def _on_unstarted(self, remote: RemoteAttempt) -> None:
        self.attempts.pop(str(remote.id), None)
        self._listener.on_report(Unstarted(remote.id))


async def _until_one_ends(*loops: Any) -> None:
    tasks = list(map(asyncio.ensure_future, loops))
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
