"""What a server is started with."""

import ipaddress
import os
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import msgspec

from batchctl.core.errors import CannotServe, echo
from batchctl.engines.local.machine import usable_cpus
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
    # None offers every CPU that the server may use.
    cpus: float | None = None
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

    def remember(self, home: Home) -> None:
        """For the servers that clients start. They will not be under this one's taskset or cgroup."""
        settings = self
        if self.cpus is None and usable_cpus() < (os.cpu_count() or 1):
            settings = replace(self, cpus=usable_cpus())
        unfinished = home.last_settings.with_suffix(".new")
        with open(unfinished, "wb") as file:
            file.write(msgspec.json.encode(settings))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(home.last_settings)
