"""Reads the value of one setting from its text. Each reader raises ValueError with the cause and the fix."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from batchctl import units
from batchctl.engines.local.machine import is_gpu_id
from batchctl.runner.launch_options import RUNTIMES
from batchctl.spec.checks import LABEL_KEY, LABEL_VALUE

_Value = TypeVar("_Value")
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LARGEST_COUNT = 2**31 - 1


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        with suppress(ValueError):
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
            if port.isdecimal() and int(port) <= 65535:
                return cls(str(address), int(port))
        raise ValueError("is not HOST:PORT with an IP address, such as 127.0.0.1:50051 or 0.0.0.0:50051.")

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_wildcard(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified


def switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("is neither true nor false.")
    return _SWITCHES[text.lower()]


def count(text: str) -> int:
    with suppress(ValueError):
        if 0 <= int(text) <= _LARGEST_COUNT:
            return int(text)
    raise ValueError(f"is not a whole number from 0 to {_LARGEST_COUNT:,}.")


def cpus(text: str) -> float:
    with suppress(ValueError):
        if 0.001 <= float(text) <= 1_000_000:
            return float(text)
    raise ValueError("is not a number of CPUs. Give one from 0.001 on, such as 0.5 or 4.")


def gpu_ids(text: str) -> tuple[str, ...]:
    ids = tuple(entry.strip() for entry in text.split(",")) if text else ()
    if len(set(ids)) < len(ids) or not all(map(is_gpu_id, ids)):
        raise ValueError("names no GPUs. Give numbers or UUIDs, each once, as in 0,1.")
    return ids


def file(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("is not the path of a file.")
    return os.path.abspath(os.path.expanduser(text))


def directories(text: str) -> tuple[str, ...]:
    paths = [os.path.expanduser(entry) for entry in _entries(text)]
    if "\0" in text or not all(map(os.path.isabs, paths)):
        raise ValueError("is not a list of absolute paths, such as /home,/data.")
    return tuple(map(os.path.normpath, paths))


def directory(text: str) -> str:
    if "\0" in text or not os.path.isabs(text):
        raise ValueError("is not an absolute path.")
    return os.path.normpath(text)


def users(text: str) -> tuple[str, ...]:
    entries = _entries(text)
    if not all(re.fullmatch(r"@?[^\0:@][^\0:]*", entry) for entry in entries):
        raise ValueError("is not a list of OS users and @groups, such as ann,@ml.")
    return entries


def words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def labels(text: str) -> tuple[tuple[str, str], ...]:
    matches = [
        re.fullmatch(rf"({LABEL_KEY})=({LABEL_VALUE})", entry.strip(), re.ASCII) for entry in text.split(",") if entry
    ]
    if not all(matches):
        raise ValueError("is not a list of labels, such as zone=a,disk=ssd.")
    return tuple((match[1], match[2]) for match in matches if match)


def host_and_port(text: str) -> str:
    match = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[2]) <= 65535:
        raise ValueError("is not the HOST:PORT of Ray's head, as `ray start --head` prints it.")
    return text


def hosts(text: str) -> tuple[str, ...]:
    entries = _entries(text)
    with suppress(ValueError):
        if all(re.fullmatch(r"[\w.:\[\]-]+", one, re.ASCII) and urlsplit(f"//{one}").port != 0 for one in entries):
            return entries
    raise ValueError("is not a list of hosts, each with or without a port, such as hooks.example.com,10.0.0.5:8080.")


def web_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", text):
        raise ValueError("is not a URL such as https://batch.example.com.")
    return text


def runtime(text: str) -> str:
    if text not in ("auto", *RUNTIMES) and not (text.startswith("/") and text.rpartition("/")[2] in RUNTIMES):
        raise ValueError(f"is not auto, off, one of {', '.join(RUNTIMES)}, or the whole path of one.")
    return text


def size_between(least: str, most: str) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not units.parse_size(least) <= (size := units.parse_size(text)) <= units.parse_size(most):
            raise ValueError(f"is not from {least} to {most}.")
        return size

    return read


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}.")
        return text

    return read


def age(text: str) -> float:
    if text.strip()[-1:].isdecimal():
        raise ValueError("has no unit. Write it as 12h or 30d, or give off.")
    return units.parse_duration(text)


def not_zero(read: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Elsewhere zero often means no limit. Here it would refuse every job, or delete them all."""

    def checked(text: str) -> _Value:
        if not (value := read(text)):
            raise ValueError("would allow nothing at all. Give more, or leave the setting out.")
        return value

    return checked


def or_off(read: Callable[[str], _Value]) -> Callable[[str], _Value | None]:
    """So that a flag or a variable can undo what the file says."""
    return lambda text: None if text.lower() in ("off", "false") else read(text)


def _entries(text: str) -> tuple[str, ...]:
    return tuple(entry.strip() for entry in text.split(",") if entry.strip())
