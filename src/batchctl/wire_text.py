"""Carries the operating system's bytes in a proto3 string, which must be valid UTF-8.

Text stays as it is, so grpcurl shows it plainly. A byte that is not part of valid UTF-8 becomes the
private-use character U+10FE00 plus its value. Where one of those characters really occurs, each of its
four bytes is escaped the same way, so the round trip is exact.

On our side of the wire such a byte is a lone surrogate, as everywhere in Python (`surrogateescape`).
"""

import re

_FIRST_ESCAPE = 0x10FE00
_TO_ESCAPE = re.compile("[\udc80-\udcff\U0010fe80-\U0010feff]")
_ESCAPES = re.compile("[\U0010fe80-\U0010feff]+")


def to_wire(text: str) -> str:
    return text if text.isascii() else _TO_ESCAPE.sub(_escape, text)


def from_wire(text: str) -> str:
    return text if text.isascii() else _ESCAPES.sub(_unescape, text)


def _escape(match: re.Match[str]) -> str:
    return "".join(chr(_FIRST_ESCAPE + byte) for byte in match[0].encode(errors="surrogateescape"))


def _unescape(match: re.Match[str]) -> str:
    return bytes(ord(char) - _FIRST_ESCAPE for char in match[0]).decode(errors="surrogateescape")
