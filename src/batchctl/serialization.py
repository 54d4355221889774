"""JSON for the server's rows and for its messages to runners, by msgspec, which is several times faster than `json`.

Bytes that are not UTF-8 travel as lone surrogates, which only the standard library writes and reads.
"""

import json
from typing import TypeVar

import msgspec

_Value = TypeVar("_Value")
_SORTING_ENCODER = msgspec.json.Encoder(order="deterministic")


def to_json(value: object) -> str:
    """Equal values give equal text."""
    try:
        return _SORTING_ENCODER.encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value, order="deterministic"), separators=(",", ":"))


def to_json_line(message: object) -> bytes:
    """Keeps the order of each dictionary."""
    try:
        return msgspec.json.encode(message) + b"\n"
    except UnicodeEncodeError:
        return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def from_json(text: str | bytes, kind: type[_Value]) -> _Value:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), kind)
