"""Tells whether a caller is the server's own OS user, by asking the kernel who owns the calling socket."""

import os
import socket
import struct
from functools import lru_cache
from urllib.parse import unquote

from batchctl.app import shortages
from batchctl.app.config.addresses import Address

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
_REQUEST = struct.Struct("=IHHII BBxxI 4s16s16sI8s")  # nlmsghdr, then inet_diag_req_v2
_REPLY = struct.Struct("=4xH10x xBxx 4s44x 12xII")  # its type; of inet_diag_msg: state, ports, uid, inode
_PORTS_IN_REQUEST = slice(24, 28)


class Peers:
    def __init__(self, listening_on: Address) -> None:
        self._listening_on = listening_on
        self._uid = os.geteuid()
        self._netlink: socket.socket | None = None

    def is_own_user(self, peer: str) -> bool:
        """`peer` is gRPC's name for the caller. Any doubt is a no."""
        try:
            return self._owner(_request(peer, self._listening_on)) == self._uid
        except (OSError, ValueError, struct.error) as error:
            self.close()  # A reply that came late must not answer the next question.
            if refusal := shortages.refusal_for(error):
                raise refusal from None
            return False

    def close(self) -> None:
        if self._netlink:
            self._netlink.close()
            self._netlink = None

    def _owner(self, request: bytes) -> int | None:
        """Asked on every call: a port that was ours a moment ago can be a stranger's now."""
        if self._netlink is None:
            self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        self._netlink.send(request)
        kind, state, ports, uid, inode = _REPLY.unpack_from(self._netlink.recv(1024, socket.MSG_DONTWAIT))
        # With no such connection the kernel can answer with a listener, and a closed socket reads as uid 0.
        is_the_caller = state == _TCP_ESTABLISHED and ports == request[_PORTS_IN_REQUEST] and inode != 0
        return uid if kind == _SOCK_DIAG_BY_FAMILY and is_the_caller else None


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
