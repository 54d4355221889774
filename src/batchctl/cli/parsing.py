"""Reads values as people type them. A bad one is wrong usage."""

import math
import re
from collections.abc import Iterable

import typer

from batchctl.ostext import to_wire

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"(?:\d{1,12}(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|[dhms]) ?", re.ASCII)
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([KMGT])I?)?B?", re.ASCII | re.IGNORECASE)
_LARGEST_SIZE = 1024**5
_LONGEST_DURATION = 10 * 365 * 86_400


def duration(text: str) -> float:
    spelled = text.strip()
    if re.fullmatch(_NUMBER, spelled, re.ASCII):
        spelled += "s"
    if not spelled or _DURATION_PART.sub("", spelled):
        raise typer.BadParameter(f"{quoted(text)} is not a duration. Write it as 90, 90s, 5m, 1h30m or 2d.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(spelled))
    if seconds > _LONGEST_DURATION:
        raise typer.BadParameter(f"{quoted(text)} is longer than ten years, which is the limit.")
    return seconds


def size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise typer.BadParameter(f"{quoted(text)} is not a size. Write it as 512M, 1.5G or 4GiB.")
    amount = round(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
    if amount > _LARGEST_SIZE:
        raise typer.BadParameter(f"{quoted(text)} is more than 1024TiB, which is the limit.")
    return int(amount)


def cpus(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0.001 <= amount <= 1_000_000:
        raise typer.BadParameter(f"{quoted(text)} is not a number of CPUs. Give one from 0.001 on, such as 0.5 or 4.")
    return amount


def pairs(option: str, texts: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise typer.BadParameter(f"{quoted(text)} is not KEY=VALUE.", param_hint=option)
        found[to_wire(key)] = to_wire(value)
    return found


def quoted(text: str) -> str:
    return repr(text) if len(text) <= 80 else f"{text[:80]!r}..."
