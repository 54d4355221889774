"""Writes and reads one JSON object a line, as the runner's socket and journal hold them, and checks their types.

Text that is not UTF-8 travels as lone surrogates, which JSON can escape.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from types import UnionType
from typing import Any, Literal, NotRequired, Union, get_args, get_origin, is_typeddict

Loads = Callable[[bytes], list[Any]]  # The server has a faster one than the standard library.

LONGEST_LINE = 256 * 1024 * 1024  # far above the largest job that the default settings admit
_OPTIONS = json.JSONEncoder(separators=(",", ":"), check_circular=False)


try:
    # `encode` makes one of these anew for each message, which costs more than the encoding.
    _chunks_of = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        None, _OPTIONS.default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
    )
except (AttributeError, TypeError):  # It is not documented, so another Python may lack it.
    _chunks_of = _OPTIONS.iterencode


def encode(message: object) -> bytes:
    return "".join(_chunks_of(message, False)).encode() + b"\n"


class Garbled(Exception):
    """The other end sent a line that is not a message. A message may be lost, so the connection must be closed."""


class Decoder:
    """Turns a stream of bytes back into messages. A last line that is cut short is never returned."""

    def __init__(self, loads: Loads = json.loads) -> None:
        self._loads = loads
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        whole, newline, rest = data.rpartition(b"\n")
        if not newline:
            if len(self._partial) + len(data) > LONGEST_LINE:
                raise Garbled(f"a line on the runner's socket is longer than {LONGEST_LINE:,} bytes")
            self._partial += data
            return []
        lines, self._partial = bytes(self._partial) + whole, bytearray(rest)
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            messages = self._loads(b"[%b]" % lines.replace(b"\n", b",\n"))
            if len([message["type"] for message in messages]) == lines.count(b"\n") + 1:
                return messages
        raise Garbled("a line on the runner's socket is not one JSON object with a type")


def has_type(value: object, kind: Any) -> bool:
    """Whether the value has that type. An object may have further keys, as one from a later version can."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        fields = kind.__annotations__.items()
        return isinstance(value, dict) and all(
            has_type(value[name], part) if name in value else name in kind.__optional_keys__ for name, part in fields
        )
    if origin in (Union, UnionType, NotRequired):
        return any(has_type(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(has_type(item, parts[0]) for item in value)
    return type(value) is kind or (kind is float and type(value) is int)
