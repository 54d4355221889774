"""What a server is started with."""

import ipaddress
import os
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import msgspec

from batchctl.core.errors import CannotServe, echo
from batchctl.core.room import Capacity
from batchctl.core.spec import MILLI
from batchctl.engines.local import machine
from batchctl.home import Home

_GIB = 1024**3


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.rpartition(":")
        if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
            raise CannotServe(f"cannot listen on {echo(text)}. Give HOST:PORT, such as 127.0.0.1:50051.")
        host = "127.0.0.1" if host == "localhost" else host.removeprefix("[").removesuffix("]")
        try:
            is_loopback = ipaddress.ip_address(host).is_loopback
        except ValueError:
            is_loopback = False
        if not is_loopback:
            raise CannotServe(
                f"will not listen on {echo(text)}: a job runs code as this user, and only over loopback can "
                "the server tell who calls. Use 127.0.0.1, and reach it from elsewhere through ssh -L."
            )
        return cls(host, int(port))


_DEFAULT_ADDRESS = Address("127.0.0.1", 50051)


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address = _DEFAULT_ADDRESS
    # None offers all that the server finds and may use.
    cpus: float | None = None
    memory: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    # The PATH of a task that inherits none.
    path: str = f"/usr/local/bin:/usr/bin:/bin:{os.path.dirname(sys.executable)}"
    # How long an added job waits for QueueJob. Too low fails jobs whose script is still being uploaded; too
    # high keeps those of clients that died in every listing.
    queue_within: float = 3600.0
    # How much of one attempt's log is kept.
    log_cap: int = 4 * _GIB
    # With less free disk than this, new jobs and log writes stop, so that results can still be committed.
    disk_floor: int = _GIB // 16

    @classmethod
    def of_last_serve(cls, home: Home) -> Self:
        try:
            return msgspec.json.decode(home.last_settings.read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except msgspec.DecodeError as error:
            raise CannotServe(
                f"{home.last_settings} is damaged ({error}). Delete it, or run `batchctl serve` to write it anew."
            ) from error

    def capacity(self) -> Capacity:
        return Capacity(
            cpu_milli=round((self.cpus or max(machine.usable_cpus(), 1)) * MILLI),
            memory=machine.usable_memory() if self.memory is None else self.memory,
            gpus=machine.visible_gpus(self.path) if self.gpu_ids is None else self.gpu_ids,
        )

    def with_gpus(self, count: int | None, ids: list[str] | None) -> Self:
        """Settles which GPUs are offered: those named, or the first `count`, or all."""
        if ids is not None:
            if len(set(ids)) < len(ids) or not all(map(machine.is_gpu_id, ids)):
                raise CannotServe(f"{echo(','.join(ids))} names no GPUs. Give numbers or UUIDs, each once, as in 0,1.")
            return replace(self, gpu_ids=tuple(ids))
        found = machine.visible_gpus(self.path) if count != 0 else ()
        if count and not found and "CUDA_VISIBLE_DEVICES" not in os.environ:
            found = tuple(map(str, range(count)))  # With no driver to ask, the operator's word stands.
        if count and count > len(found):
            raise CannotServe(f"--gpus is {count}, but the server can see {len(found)}. Lower it, or give --gpu-ids.")
        return replace(self, gpu_ids=found[:count])

    def remember(self, home: Home) -> None:
        """For the servers that clients start. They will not be under this one's taskset or cgroup."""
        settings = self
        if self.cpus is None and machine.usable_cpus() < (os.cpu_count() or 1):
            settings = replace(settings, cpus=max(machine.usable_cpus(), 1))
        if self.memory is None and machine.usable_memory() < machine.installed_memory():
            settings = replace(settings, memory=machine.usable_memory())
        unfinished = home.last_settings.with_suffix(".new")
        with open(unfinished, "wb") as file:
            file.write(msgspec.json.encode(settings))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(home.last_settings)
