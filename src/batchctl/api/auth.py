"""Authenticates callers, by their token or by the OS user at the other end of their socket, and checks their roles."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TypeVar
from urllib.parse import unquote

from msgspec import Struct

from batchctl.api import statuses
from batchctl.api.statuses import Context
from batchctl.app.app import App
from batchctl.app.config.values import Address
from batchctl.core.model.principal import Account, Principal, Role
from batchctl.errors import CannotServe, Forbidden, Unauthenticated, UserError
from batchctl.home import JOB_HEADER, announcement_of

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
_REQUEST = struct.Struct("=IHHII BBxxI 4s16s16sI8s")  # nlmsghdr, then inet_diag_req_v2
_REPLY = struct.Struct("=4xH10x xBxx 4s44x 12xII")  # its type; of inet_diag_msg: state, ports, uid, inode
_PORTS_IN_REQUEST = slice(24, 28)
_Method = TypeVar("_Method", bound=Callable[..., object])
_ROLES_NEEDED: dict[object, Role] = {}
_OPEN_TO_ALL: set[object] = set()
# A proxy owns the socket, and its OS user is not the caller's. These are how headers that it adds begin.
_FORWARDING = (
    "forwarded",
    "x-forwarded",
    "x-original-forwarded",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "x-envoy-",
)
# All unauthenticated callers count as one caller for the limits.
_ANONYMOUS = Principal("(anonymous)", Role.READ_ONLY, Account("nobody", "/"))


class Peers:
    def __init__(self, listening_on: Address) -> None:
        self._listening_on = listening_on
        self._netlink: socket.socket | None = None

    def uid_of(self, peer: str) -> int | None:
        """Who owns the caller's socket. `peer` is gRPC's name for it. In doubt, returns None."""
        try:
            return self._owner(_request(peer, self._listening_on))
        except (OSError, ValueError, struct.error) as error:
            self.close()  # A reply that came late must not answer the next question.
            if refusal := statuses.refusal_for(error):
                raise refusal from None
            return None

    def close(self) -> None:
        if self._netlink:
            self._netlink.close()
            self._netlink = None

    def _owner(self, request: bytes) -> int | None:
        """Asked on every call: a port that was ours a moment ago can be another user's now."""
        if self._netlink is None:
            self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        self._netlink.send(request)
        kind, state, ports, uid, inode = _REPLY.unpack_from(self._netlink.recv(1024, socket.MSG_DONTWAIT))
        # With no such connection the kernel can answer with a listener, and a closed socket reads as uid 0.
        is_the_caller = state == _TCP_ESTABLISHED and ports == request[_PORTS_IN_REQUEST] and inode != 0
        return uid if kind == _SOCK_DIAG_BY_FAMILY and is_the_caller else None


@contextmanager
def announced(address: Address) -> Iterator[None]:
    """Lets a client on this machine see that root itself serves the address, before it sends its environment there."""

    def accept() -> None:
        with suppress(OSError):
            listener.accept()[0].close()

    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        try:
            listener.bind(announcement_of(str(address)))
        except OSError as error:
            problem = f"cannot listen on the socket @batchctl/{address}: {error.strerror}."
            raise CannotServe(f"{problem} `ss -xlp` shows who has it.") from None
        listener.listen(socket.SOMAXCONN)
        asyncio.get_running_loop().add_reader(listener, accept)
        try:
            yield
        finally:
            asyncio.get_running_loop().remove_reader(listener)


def peer_name(address: Address) -> str:
    """What gRPC would call a caller at that address."""
    return f"{'ipv6' if ':' in address.host else 'ipv4'}:{address}"


@lru_cache(maxsize=4096)
def _request(peer: str, server: Address) -> bytes:
    """Asks for the socket from `peer` to `server`. For IPv4, that also finds IPv6 sockets with mapped addresses."""
    scheme, _, address = unquote(peer).partition(":")
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if scheme == "ipv6" else socket.AF_INET
    return _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0),
        *(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED),
        struct.pack("!HH", int(port), server.port),
        socket.inet_pton(family, host.strip("[]")),
        socket.inet_pton(family, server.host),
        0,
        _NO_COOKIE,
    )


class Call(Struct):
    """What a servicer's method gets beside its request."""

    by: Principal
    context: Context
    # A method that keeps streamed requests in memory passes their total size in bytes. Raises Exhausted.
    count_memory: Callable[[int], None]


def _needing(role: Role) -> Callable[[_Method], _Method]:
    def mark(method: _Method) -> _Method:
        _ROLES_NEEDED[method] = role
        return method

    return mark


for_readers, for_writers, for_admins = _needing(Role.READ_ONLY), _needing(Role.READ_WRITE), _needing(Role.ADMIN)


def for_anybody(method: _Method) -> _Method:
    _OPEN_TO_ALL.add(method)
    return method


def is_open_to_all(method: object) -> bool:
    return method in _OPEN_TO_ALL


def role_needed(method: object) -> Role:
    """A method that does not say who may call it stops the server from starting."""
    return _ROLES_NEEDED[method]


def check_role(caller: Principal, needed: Role) -> None:
    if caller.role >= needed:
        return
    if needed is Role.ADMIN:
        kind, setting, problem = "an administrator's", "admins", "only an administrator may do this"
    else:
        kind, setting, problem = "a read-write", "submitters", f"{caller.user} may only look at jobs"
    if caller.has_token:
        raise Forbidden(f"this needs {kind} token, which that of {caller.user} is not. Ask an administrator.")
    raise Forbidden(f"{problem}. The server's setting {setting} names who may.", setting=setting)


class Authenticator:
    def __init__(self, app: App, peers: Peers | None) -> None:
        """Without `peers`, only the home's socket admits a caller who has no token."""
        self._tokens = app.tokens
        self._users = app.users
        self._peers = peers

    def admit(self, context: Context, needed: Role) -> Principal:
        caller = self._identify(context)
        check_role(caller, needed)
        return caller

    def admit_anybody(self, context: Context, *, to_stream: bool) -> Principal:
        """Identifies the caller only for a stream, so that anonymous streams cannot use up the limit of a user."""
        with suppress(UserError, OSError):
            if to_stream:
                return self._identify(context)
        return _ANONYMOUS

    def bearer_of(self, authorization: str) -> Principal:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("a token is sent as the metadata `authorization: Bearer TOKEN`.")
        return self._tokens.principal_with(secret.strip())

    def os_user_at(self, peer: str, headers: Mapping[str, object]) -> Principal | None:
        """The caller as the kernel names it. The names of the headers are in lower case."""
        if any(name == "via" or name.startswith(_FORWARDING) for name in headers):
            return None
        if peer.startswith("unix"):  # Only the home's owner can reach that socket.
            uid: int | None = os.geteuid()
        else:
            uid = self._peers.uid_of(peer) if self._peers else None
        return None if uid is None else self._users.principal_of(uid, str(headers.get(JOB_HEADER, "")))

    def _identify(self, context: Context) -> Principal:
        metadata: dict[str, object] = dict(context.invocation_metadata() or ())
        if "authorization" in metadata:
            return self.bearer_of(str(metadata["authorization"]))
        if caller := self.os_user_at(context.peer(), metadata):
            return caller
        raise Unauthenticated(
            "this server needs a token. Put it in BATCHCTL_TOKEN, or send `authorization: Bearer TOKEN`."
        )
