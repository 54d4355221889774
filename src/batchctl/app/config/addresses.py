"""Where a server listens."""

import ipaddress
import socket
from contextlib import suppress
from typing import NamedTuple, Self


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        with suppress(ValueError):
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
            if port.isdecimal() and int(port) <= 65535:
                return cls(str(address), int(port))
        raise ValueError("is not HOST:PORT with an IP address, such as 127.0.0.1:50051 or 0.0.0.0:50051.")

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_wildcard(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified
