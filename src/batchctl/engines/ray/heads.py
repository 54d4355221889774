"""Finds or starts Ray's head, and keeps the files in the home that say what a server has left in Ray."""

import asyncio
import ipaddress
import json
import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from batchctl import durable
from batchctl.core.model.cluster import Node
from batchctl.engines.local import machine
from batchctl.runner.files import remove_tree
from batchctl.runner.processes import proc

_FIXED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Below a `uv run`, Ray would upload the driver's working directory, which is /, and start its workers with uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Set in a server that `ray job submit` started. Ray would merge that job's working directory and packages into ours.
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, it keeps Ray on 127.0.0.1 on Linux too.
_CONNECT_TIMEOUT = 5.0
_AGENTS = "agents"
_RECORD = "head.json"
# Ray would start a Python worker for each CPU, and we use one.
_NO_SPARE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")  # Ray reads the second on a machine with AMD's GPUs.
# Ray prefers these to its flags, so they would give our head another cluster's state or another size.
_OF_ANOTHER_CLUSTER = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_OVERRIDE_RESOURCES", "RAY_OVERRIDE_LABELS")
_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 10.0
_POLL_INTERVAL = 0.05
_OBJECT_STORE = 256 * 1024 * 1024
_LONGEST_CAUSE = 300


class HeadError(Exception):
    """Ray's head cannot be reached just now."""


class HeadDown(HeadError):
    """Nothing listens at its address."""


class Head(Protocol):
    @property
    def environment(self) -> dict[str, str]:
        """All the variables of a driver."""

    async def ensure_running(self) -> str:
        """Returns its address once something listens there. Raises HeadError."""

    def release(self) -> None:
        """Called when the server exits with no attempt on any node. Blocks."""


class GivenHead:
    """The head at an address that the operator gave."""

    def __init__(self, address: str, token_file: str | None) -> None:
        self._address = address
        self._token_file = token_file

    @property
    def environment(self) -> dict[str, str]:
        return _environment_for(self._address.rpartition(":")[0].strip("[]"), self._token_file)

    async def ensure_running(self) -> str:
        await _check_listening(self._address)
        return self._address

    def release(self) -> None:
        pass


def _environment_for(host: str, token_file: str | None) -> dict[str, str]:
    env = os.environ | _FIXED
    env.pop(_JOB_CONFIG, None)
    if token_file:
        env.pop("RAY_AUTH_TOKEN", None)  # Ray prefers it to any file.
    if _is_loopback(host):
        env |= _ON_LOOPBACK
    return env | _authentication(token_file)


def _authentication(token_file: str | None) -> dict[str, str]:
    """Ray's own default is to demand a token of us, even for a cluster that asks for none."""
    if token_file:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token_file}
    is_set_up = (
        any(name.startswith("RAY_AUTH_") for name in os.environ) or Path("~/.ray/auth_token").expanduser().exists()
    )
    return {} if is_set_up else {"RAY_AUTH_MODE": "disabled"}


async def _check_listening(address: str) -> None:
    """Ray itself would keep trying for minutes, with no message."""
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), port), _CONNECT_TIMEOUT)
    except OSError as error:
        cause = error.strerror or "no answer"
        if error.errno and error.errno > 0:  # asyncio's own text would repeat the address.
            cause = os.strerror(error.errno)
        raise HeadDown(f"Ray's head at {address} is down ({cause})") from None
    except UnicodeError:
        raise HeadError(f"Ray's head cannot be at {address}, as that is no host name") from None
    writer.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def recorded_agents(directory: Path) -> set[str]:
    """`directory` is `ray` in the home. It has an empty file for each agent that may have been sent an attempt."""
    return {path.name for path in directory.glob(f"{_AGENTS}/*")}


def record_agent(directory: Path, name: str) -> None:
    """Blocks until the record is on disk."""
    (directory / _AGENTS).mkdir(parents=True, exist_ok=True)
    (directory / _AGENTS / name).touch()
    durable.sync(directory / _AGENTS)


def remove_agent_record(directory: Path, name: str) -> None:
    (directory / _AGENTS / name).unlink(missing_ok=True)


class _Record(msgspec.Struct, frozen=True):
    """The file by which the next server finds the home's own head."""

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
    """A Ray of one node that the server starts. It is detached, so that its tasks outlive a server."""

    def __init__(self, directory: Path, node: Node) -> None:
        self._directory = directory
        self._node = node
        self._token = directory / "token"  # Without one, any user of this machine could run code through Ray's port.
        self._record = _read_record(directory)  # Kept in memory, as the home may be deleted while we run.
        self._child: subprocess.Popen[bytes] | None = None
        self.environment = _environment_for("127.0.0.1", str(self._token))

    async def ensure_running(self) -> str:
        if (record := self._record) is None or record.process is None:
            await asyncio.to_thread(self.release)
            record = self._record = self._start()
        for _ in range(int(_START_TIMEOUT / _POLL_INTERVAL)):
            if record.process is None:
                break
            if os.path.exists(f"{record.scratch}/ray_current_cluster"):  # noqa: ASYNC240
                await _check_listening(record.address)
                return record.address
            await asyncio.sleep(_POLL_INTERVAL)
        await asyncio.to_thread(self.release)
        raise HeadError(
            f"the server's own Ray does not start ({self._last_log_line()}); see {self._directory}/head.log"
        )

    def release(self) -> None:
        if self._record:
            _end(self._directory, self._record)
        if self._child:
            self._child.wait()

    def _last_log_line(self) -> str:
        lines = (self._directory / "head.log").read_text(errors="replace").strip().splitlines()
        return lines[-1][:_LONGEST_CAUSE] if lines else "its log is empty"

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
        env = {name: value for name, value in self.environment.items() if name not in _OF_ANOTHER_CLUSTER}
        with open(self._directory / "head.log", "wb") as output:
            self._child = subprocess.Popen(
                [*command, *(f"--{name}={value}" for name, value in options.items())],
                env=env | _NO_SPARE_WORKERS | dict.fromkeys(_GPU_LISTS, ",".join(offer.gpus)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process = proc.inspect(self._child.pid)
        assert process, "a child stays until it is reaped"
        record = _Record(process.pid, process.start_tick, proc.boot_id(), f"127.0.0.1:{port}", scratch)
        (self._directory / _RECORD).write_bytes(msgspec.json.encode(record))
        return record


def has_own_head(directory: Path) -> bool:
    return (record := _read_record(directory)) is not None and record.process is not None


def stop_own_head(directory: Path) -> None:
    """Ends the Ray that an earlier server left, if any. Blocks."""
    if record := _read_record(directory):
        _end(directory, record)


def _read_record(directory: Path) -> _Record | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((directory / _RECORD).read_bytes(), type=_Record)
    return None


def _end(directory: Path, record: _Record) -> None:
    if leader := record.process:
        members = proc.trees([leader.pid])
        proc.send(leader, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_TIMEOUT
        while record.process and time.monotonic() < deadline:
            members |= proc.trees([leader.pid])  # It may still be starting them.
            time.sleep(_POLL_INTERVAL)
        for member in members:
            proc.send(member, signal.SIGKILL)
    remove_tree(record.scratch)
    (directory / _RECORD).unlink(missing_ok=True)
