"""Which server a client talks to, and the credentials and options of its channels and calls."""

import ipaddress
import os
import re
import socket
import struct
import sys
from dataclasses import dataclass, field
from typing import Self

import grpc

from batchctl.client.errors import InvalidRequest
from batchctl.errors import quoted
from batchctl.home import JOB_HEADER, JOB_VARIABLE, Home, announcement_of

_File = str | os.PathLike[str] | None
_LARGEST_FILE = 4 * 1024 * 1024  # A bundle of all public authorities has a quarter of a megabyte.
_SWITCHES = {"on": True, "off": False}
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),  # The server has limits of its own.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CREDENTIALS = struct.Struct("iII")  # a pid, a uid and a gid
_PROBE_TIMEOUT = 5
_TOKEN = re.compile(r"[!-~]{1,1000}")
_HOST_AND_PORT = re.compile(r"[\w.:%\[\]-]+:\d{1,5}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Files in PEM format. Without `ca`, the server's certificate must be signed by a public authority."""

    ca: _File = None
    cert: _File = None  # the client's, for a server that requires one
    key: _File = None


def credentials(address: str, given: Tls | bool | None) -> grpc.ChannelCredentials | None:
    """The channel's credentials, or None for plaintext. By default, every address except loopback gets TLS."""
    tls = _from_environment() if given is None else given
    if tls is False or (tls is None and is_loopback(address.rpartition(":")[0])):
        return None
    files = tls if isinstance(tls, Tls) else Tls()
    if bool(files.cert) != bool(files.key):
        raise InvalidRequest("a client's certificate needs its key. Give both, or neither.")
    return grpc.ssl_channel_credentials(_read(files.ca), _read(files.key), _read(files.cert))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _from_environment() -> Tls | bool | None:
    switch = os.environ.get("BATCHCTL_TLS", "")
    if switch and switch not in _SWITCHES:
        raise InvalidRequest(f"{quoted(switch)} is neither on nor off.", field="BATCHCTL_TLS")
    ca, cert, key = (os.environ.get(f"BATCHCTL_TLS_{name}") or None for name in ("CA", "CLIENT_CERT", "CLIENT_KEY"))
    if (ca or cert or key) and switch != "off":
        return Tls(ca=ca, cert=cert, key=key)
    return _SWITCHES.get(switch)


def _read(path: _File) -> bytes | None:
    if not path:
        return None
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path} for TLS: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidRequest(f"{path} is larger than 4MiB, the limit. Give a file in PEM format.")
    if b"-----BEGIN" not in data:
        raise InvalidRequest(f"{path} holds no certificate or key. Give a file in PEM format.")
    return data


@dataclass(frozen=True)
class Endpoint:
    """Where a server is, and how we authenticate to it."""

    home: Home
    address: str | None  # None is the socket in the home
    metadata: tuple[tuple[str, str], ...] = field(repr=False)  # sent with every call: the token, or else our job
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
        chosen = None if home else address or os.environ.get("BATCHCTL_SERVER") or None
        if chosen and not _HOST_AND_PORT.fullmatch(chosen):
            source = "address" if address else "BATCHCTL_SERVER"
            raise InvalidRequest(f"{quoted(chosen)} is not HOST:PORT, such as 127.0.0.1:50051.", field=source)
        secret = (os.environ.get("BATCHCTL_TOKEN", "") if token is None else token).strip()
        if secret and not _TOKEN.fullmatch(secret):
            source = "BATCHCTL_TOKEN" if token is None else "token"
            raise InvalidRequest("is not a token. Give what `batchctl token create` printed.", field=source)
        metadata = (("authorization", f"Bearer {secret}"),) if secret else ()
        if not secret and _TOKEN.fullmatch(job := os.environ.get(JOB_VARIABLE, "")):
            metadata = ((JOB_HEADER, job),)
        return cls(Home.locate(home), chosen, metadata, credentials(chosen, tls) if chosen else None)

    @property
    def is_local(self) -> bool:
        return self.address is None

    @property
    def has_token(self) -> bool:
        return any(key == "authorization" for key, _ in self.metadata)

    @property
    def may_run_jobs_as_us(self) -> bool:
        """Whether it is on loopback and we send no token. A token's OS user must not get our environment."""
        return bool(self.address and not self.has_token and is_loopback(self.address.rpartition(":")[0]))

    def verified_address(self) -> str | None:
        """The server's IP address and port, if the kernel shows that it runs here, as root or as us, with `--run-as`.

        A tunnel or a proxy listens at an address that no such server has announced. `localhost` is two addresses, and
        anybody could listen at the other one.
        """
        if not (self.address and self.may_run_jobs_as_us and sys.platform == "linux"):
            return None
        host, _, port = self.address.rpartition(":")
        candidates = (f"127.0.0.1:{port}", f"[::1]:{port}") if host == "localhost" else (self.address,)
        return next((one for one in candidates if _announcer_of(one) in (0, os.geteuid())), None)

    def is_verified_at(self, address: str | None) -> bool:
        """Whether a channel that was opened with this address still leads to a verified server."""
        verified = self.verified_address()
        return verified is not None and (verified == address or self.credentials is not None)

    def __str__(self) -> str:
        return f"the server of {self.home.path}" if self.is_local else f"the server at {self.address}"


def _announcer_of(address: str) -> int | None:
    """The uid of the process that says that it serves this address."""
    with socket.socket(socket.AF_UNIX) as probe:
        # Unlike a timeout of Python's, this one also waits while the listener's queue is full.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _PROBE_TIMEOUT, 0))
        try:
            probe.connect(announcement_of(address))
            peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        except OSError:
            return None
    return int(_CREDENTIALS.unpack(peer)[1])
