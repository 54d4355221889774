"""Parses the values of options, and declares the common kinds of option. A bad value is a usage error."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated, Any

import click
from google.protobuf.descriptor import EnumDescriptor

from batchctl.cli.arguments.signatures import Option
from batchctl.client import values
from batchctl.client.errors import InvalidRequest
from batchctl.errors import quoted
from batchctl.spec import limits
from batchctl.spec.fields import Section

_CODES = re.compile(r"(\d{1,3})(?:-(\d{1,3}))?", re.ASCII)
_HIGHEST_EXIT_CODE = 255
_MOST_UNITS = 1_000_000


@contextmanager
def _as_usage(option: str | None = None) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise click.BadParameter(str(error), param_hint=option) from None


@_as_usage()
def duration(text: str) -> float:
    return values.seconds(text)


@_as_usage()
def size(text: str) -> int:
    return values.size(text)


@_as_usage()
def moment(text: str) -> datetime:
    return values.moment(text)


@_as_usage()
def indexes(text: str) -> str:
    values.indexes(text)
    return text


def count(text: str, most: int = limits.LARGEST_INT32) -> int:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII) or int(text) > most:
        raise click.BadParameter(f"{quoted(text)} is not a whole number from 0 to {most:,}.")
    return int(text)


def limit(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII) or not int(text):
        raise click.BadParameter(f"{quoted(text)} is not a whole number of 1 or more.")
    return int(text)


def cpus(text: str) -> float:
    if not 0.001 <= (amount := _number(text)) <= _MOST_UNITS:
        raise click.BadParameter(f"{quoted(text)} is not a number of CPUs. Give 0.001 or more, such as 0.5 or 4.")
    return amount


def gpus(text: str) -> float:
    amount = _number(text)
    if not 0 <= amount <= _MOST_UNITS or (amount > 1 and not amount.is_integer()):
        raise click.BadParameter(f"{quoted(text)} is not a number of GPUs. Give a whole number, or a fraction of one.")
    return amount


def choice(text: str, choices: list[str]) -> str:
    if text.strip().lower() not in choices:
        raise click.BadParameter(f"{quoted(text)} is not one of {', '.join(choices)}.")
    return text


def pairs(option: str, texts: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{quoted(text)} is not KEY=VALUE.", param_hint=option)
        found[key] = value
    return found


def amounts(option: str, texts: Iterable[str] | None) -> dict[str, int]:
    found = {}
    for text in texts or ():
        if not (match := re.fullmatch(r"([\w.@-]+)=(\d{1,9})", text, re.ASCII)):
            raise click.BadParameter(f"{quoted(text)} is not NAME=N, such as downloads=1.", param_hint=option)
        found[match[1]] = int(match[2])
    return found


def exit_codes(option: str, texts: Iterable[str] | None) -> list[int]:
    found: set[int] = set()
    for text in split_at_commas(texts):
        match = _CODES.fullmatch(text.strip())
        if match and 1 <= int(match[1]) <= int(match[2] or match[1]) <= _HIGHEST_EXIT_CODE:
            found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        elif text.strip() in map(str, limits.RESERVED_CODES):
            found.add(int(text))
        else:
            problem = f"{quoted(text)} is not an exit code from 1 to 255. Write them as 1,75,130-143."
            raise click.BadParameter(problem, param_hint=option)
    return sorted(found)


def states(enum: EnumDescriptor, texts: Iterable[str] | None) -> list[Any]:
    with _as_usage("--state"):
        return values.members(enum, split_at_commas(texts))


def split_at_commas(texts: Iterable[str] | None) -> list[str]:
    return [one for text in texts or () for one in text.split(",")]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def count_option(flag: str, help: str) -> Option:
    return Option(flag, parser=count, metavar="N", help=help)


def duration_option(flag: str, help: str) -> Option:
    return Option(flag, parser=duration, metavar="DURATION", help=help)


Json = Annotated[bool, Option("--json", help="Print the server's reply as JSON.", section=Section.OTHER)]
JsonLines = Annotated[bool, Option("--json", help="Print each of the server's replies as one line of JSON.")]
