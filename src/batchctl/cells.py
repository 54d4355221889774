"""Reads a cell of `batchctl results` as text or as a number, so that the server sorts it as clients print it."""

import json
import math
import re

_NUMBER = re.compile(r"[-+]?(?:\d+(\.\d*)?|(\.\d+))([eE][-+]?\d+)?", re.ASCII)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0|\.\d*[1-9])?([eE][-+]?\d{1,2})?", re.ASCII)
_LONGEST = 100


def number_in(text: str) -> int | float | None:
    """The finite number that the text spells, if any."""
    if len(text) > _LONGEST or not (match := _NUMBER.fullmatch(text)):
        return None
    if match.lastindex is None:
        return int(text)
    return number if math.isfinite(number := float(text)) else None


def is_plain_number(text: str) -> bool:
    """Whether it is a number that loses no zero when it is printed as one, unlike the id 007 or the version 3.10."""
    return len(text) <= _LONGEST and bool(_PLAIN_NUMBER.fullmatch(text))


def text_of(cell: object) -> str:
    """The cell as text. A missing one is empty, and a list or an object is JSON."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, float) or type(cell) is int:
        return repr(cell)
    return json.dumps(cell, ensure_ascii=False)
