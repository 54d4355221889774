"""Where Ray's head is: at an address that the operator gave, or in a Ray that the server starts and owns."""

import asyncio
import ipaddress
import json
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from batchctl.core.cluster import Node
from batchctl.engines.local import machine
from batchctl.runner import proc

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, it keeps Ray on 127.0.0.1 on Linux too.
# Ray would start a Python worker for each CPU, and we use one.
_NO_SPARE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
_CONNECT_PATIENCE = 5.0
_START_PATIENCE = 120.0
_STOP_PATIENCE = 10.0
_LOOK_AGAIN_DELAY = 0.05
_OBJECT_STORE = 256 * 1024 * 1024


class HeadError(Exception):
    """Ray's head cannot be reached just now."""


class Head(Protocol):
    @property
    def environment(self) -> dict[str, str]:
        """What a driver needs."""

    async def reach(self) -> str:
        """Returns its address once something listens there. Raises HeadError."""

    def release(self) -> None:
        """The server leaves, and has nothing on any node. Blocks."""


class GivenHead:
    def __init__(self, address: str, token_file: str | None) -> None:
        self._address = address
        self._token_file = token_file

    @property
    def environment(self) -> dict[str, str]:
        host = self._address.rpartition(":")[0].strip("[]")
        return _QUIET | (_ON_LOOPBACK if _is_loopback(host) else {}) | _authentication(self._token_file)

    async def reach(self) -> str:
        await _knock(self._address)
        return self._address

    def release(self) -> None:
        pass


class _Record(msgspec.Struct, frozen=True):
    pid: int
    start_tick: int
    boot_id: str
    address: str
    scratch: str

    @property
    def process(self) -> proc.Process | None:
        found = proc.inspect(self.pid) if self.boot_id == proc.boot_id() else None
        return found if found and found.start_tick == self.start_tick and not found.is_zombie else None


class OwnHead:
    """It is detached, so that its tasks outlive a server. The next server finds it by a record in the home."""

    def __init__(self, directory: Path, node: Node) -> None:
        self._directory = directory
        self._node = node
        self._token = directory / "token"  # Without one, any user of this machine could run code through Ray's port.
        self._child: subprocess.Popen[bytes] | None = None
        self.environment = _QUIET | _ON_LOOPBACK | _authentication(str(self._token))

    async def reach(self) -> str:
        if (record := self._record()) is None or record.process is None:
            await asyncio.to_thread(self.release)
            record = self._start()
        for _ in range(int(_START_PATIENCE / _LOOK_AGAIN_DELAY)):
            if os.path.exists(f"{record.scratch}/ray_current_cluster"):  # noqa: ASYNC240
                await _knock(record.address)
                return record.address
            if record.process is None:
                break
            await asyncio.sleep(_LOOK_AGAIN_DELAY)
        raise HeadError(f"the server's own Ray does not start; see {self._directory}/head.log")

    def release(self) -> None:
        if record := self._record():
            _stop(record)
            shutil.rmtree(record.scratch, ignore_errors=True)
            (self._directory / "head.json").unlink()
        if self._child:
            self._child.wait()

    def _record(self) -> _Record | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self._directory / "head.json").read_bytes(), type=_Record)
        return None

    def _start(self) -> _Record:
        self._token.write_text(secrets.token_hex(32))
        offer, port = self._node.capacity, machine.free_port()
        scratch = tempfile.mkdtemp(prefix="batchctl-ray-", dir="/tmp")  # Short, since Ray's sockets lie deep in it.
        options = {
            **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
            "port": port,
            "temp-dir": scratch,
            "include-dashboard": "false",
            "num-cpus": math.ceil(offer.cpu_milli / 1000),
            "num-gpus": len(offer.gpus),
            "memory": offer.memory,
            "object-store-memory": _OBJECT_STORE,
            "labels": json.dumps(self._node.labels),
        }
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        with open(self._directory / "head.log", "wb") as output:
            self._child = subprocess.Popen(
                [*command, *(f"--{name}={value}" for name, value in options.items())],
                env=os.environ | self.environment | _NO_SPARE_WORKERS | {"CUDA_VISIBLE_DEVICES": ",".join(offer.gpus)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process = proc.inspect(self._child.pid)
        assert process, "a child stays until it is reaped"
        record = _Record(process.pid, process.start_tick, proc.boot_id(), f"127.0.0.1:{port}", scratch)
        (self._directory / "head.json").write_bytes(msgspec.json.encode(record))
        return record


def _authentication(token_file: str | None) -> dict[str, str]:
    """Ray's own default is to demand a token of us, even for a cluster that asks for none."""
    if token_file:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token_file}
    is_set_up = (
        any(name.startswith("RAY_AUTH_") for name in os.environ) or Path("~/.ray/auth_token").expanduser().exists()
    )
    return {} if is_set_up else {"RAY_AUTH_MODE": "disabled"}


def _stop(record: _Record) -> None:
    if not (leader := record.process):
        return
    members = proc.trees([leader.pid])
    proc.send(leader, signal.SIGTERM)
    deadline = time.monotonic() + _STOP_PATIENCE
    while record.process and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN_DELAY)
    for member in members:
        proc.send(member, signal.SIGKILL)


async def _knock(address: str) -> None:
    """Ray itself would go on trying for minutes, and say nothing."""
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), port), _CONNECT_PATIENCE)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer"
        raise HeadError(f"Ray's head at {address} is down ({cause})") from None
    writer.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
