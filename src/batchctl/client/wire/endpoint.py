"""Which server a client talks to, and what its channels and calls are made with."""

import os
import re
from dataclasses import dataclass, field
from typing import Self

import grpc

from batchctl.client.errors import InvalidRequest, quoted
from batchctl.client.wire.tls import Tls, credentials
from batchctl.home import Home

CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),  # The server has limits of its own.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_TOKEN = re.compile(r"[!-~]{1,1000}")
_HOST_AND_PORT = re.compile(r"[\w.:%\[\]-]+:\d{1,5}", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    home: Home
    address: str | None  # None is the socket in the home
    metadata: tuple[tuple[str, str], ...] = field(repr=False)  # sent with every call: the token, if there is one
    credentials: grpc.ChannelCredentials | None

    @classmethod
    def locate(
        cls,
        address: str | None = None,
        home: str | os.PathLike[str] | None = None,
        token: str | None = None,
        tls: Tls | bool | None = None,
    ) -> Self:
        """The server at `address`, else that of `home`, else at $BATCHCTL_SERVER, else that of the usual home."""
        if address and home:
            raise InvalidRequest("give the address of a server or a home, not both.")
        chosen = address or (None if home else os.environ.get("BATCHCTL_SERVER")) or None
        if chosen and not _HOST_AND_PORT.fullmatch(chosen):
            source = "address" if address else "BATCHCTL_SERVER"
            raise InvalidRequest(f"{source}: {quoted(chosen)} is not HOST:PORT, such as 127.0.0.1:50051.")
        secret = (os.environ.get("BATCHCTL_TOKEN", "") if token is None else token).strip()
        if secret and not _TOKEN.fullmatch(secret):
            source = "BATCHCTL_TOKEN" if token is None else "token"
            raise InvalidRequest(f"{source}: is not a token. Give what `batchctl token create` printed.")
        metadata = (("authorization", f"Bearer {secret}"),) if secret else ()
        return cls(Home.locate(home), chosen, metadata, credentials(chosen, tls) if chosen else None)

    @property
    def is_local(self) -> bool:
        return self.address is None

    def __str__(self) -> str:
        return f"the server of {self.home.path}" if self.is_local else f"the server at {self.address}"
