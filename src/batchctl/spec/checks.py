"""Checks one value of a request, such as a name, a text or a number. Each raises Invalid about the given `field`."""

import re
import signal
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress

from batchctl.errors import Invalid, quoted
from batchctl.spec import limits
from batchctl.spec.limits import Limit
from batchctl.spec.spec import Requirement

_NAME = re.compile(rf"(?!\.+$)[\w.@-]{{1,{limits.NAME_LENGTH}}}", re.ASCII)
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN_PART = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
LABEL_KEY = rf"(?:(?=[^/]{{1,253}}/){_DOMAIN_PART}(?:\.{_DOMAIN_PART})*/)?{_WORD}"
LABEL_VALUE = _WORD
_REQUIREMENT = re.compile(rf"({LABEL_KEY})(!?)=({LABEL_VALUE}(?:,{LABEL_VALUE}){{0,255}})", re.ASCII)
_IN_A_PATTERN = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::0(\d\d?)d)?\}|)|[{}]", re.ASCII)


def check_name(field: str, name: str) -> None:
    """For the name of a resource, a pool or a token."""
    if not _NAME.fullmatch(name):
        rule = f"up to {limits.NAME_LENGTH} letters, digits, '_', '.', '@' and '-', and not only dots"
        raise Invalid(field, f"{quoted(name)} cannot be a name. Use {rule}.")


def check_service_name(field: str, name: str) -> None:
    if not re.fullmatch(rf"\w[\w-]{{0,{limits.NAME_LENGTH - 1}}}", name, re.ASCII):
        rule = f"Use up to {limits.NAME_LENGTH} letters, digits, '_' and inner '-', as it is part of a variable's name."
        raise Invalid(field, f"{quoted(name)} cannot name a service. {rule}")


def check_resource_name(field: str, name: str) -> None:
    check_name(field, name)
    if name in ("cpus", "gpus", "memory"):
        raise Invalid(field, f"{quoted(name)} cannot be a named resource, as nodes offer it. Use the option {name}.")


def check_script(field: str, script: str) -> None:
    check_no_nul(field, script)
    if script.isspace():
        raise Invalid(field, "there is nothing to run: the script is blank.")


def check_label(field: str, text: str) -> None:
    """For short text that is only shown or compared, such as a job's name."""
    check_no_nul(field, text)
    if (size := bytes_in(text)) > limits.LABEL_BYTES:
        raise Invalid(field, f"{quoted(text)} has {size:,} bytes, and the limit is {limits.LABEL_BYTES:,}. Shorten it.")


def check_text(field: str, text: str, most_bytes: int) -> None:
    check_no_nul(field, text)
    if (size := bytes_in(text)) > most_bytes:
        raise Invalid(field, f"has {size:,} bytes, and the limit is {most_bytes:,}. Put long data in a file.")


def check_count(field: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise Invalid(field, f"has {len(items):,} entries, and the limit is {most:,}. Send fewer at a time.")


def check_limit(field: str, amount: int, noun: str, limit: Limit) -> None:
    """For a limit that a setting of the server can raise."""
    if amount > limit.most:
        problem = (
            f"has {amount:,} {noun}, and the limit is {limit.most:,}. The server's setting {limit.setting} raises it."
        )
        raise Invalid(field, problem, setting=limit.setting)


def check_one_per_task(field: str, length: int, task_count: int | None) -> None:
    if task_count not in (None, length):
        raise Invalid(field, f"has {length:,} entries for {task_count:,} tasks. Give one for each.")


def check_not_negative(field: str, number: int) -> None:
    if number < 0:
        raise Invalid(field, f"must be 0 or more, not {number}.")


def check_range(field: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise Invalid(field, f"must be from {least:,} to {most:,}, not {number:,}.")


def check_env(field: str, env: Mapping[str, str]) -> None:
    for key, value in env.items():
        if not key or "=" in key:
            raise Invalid(field, f"{quoted(key)} cannot name a variable: a name is not empty and has no '='.")
        check_text(f"{field}[{quoted(key)}]", f"{key}={value}", limits.ARGUMENT_BYTES)


def signal_from(field: str, text: str) -> int:
    with suppress(KeyError, ValueError):
        number = int(text) if text.isdecimal() else signal.Signals[f"SIG{text.upper().removeprefix('SIG')}"]
        if number in signal.valid_signals():
            return int(number)
    raise Invalid(field, f"{quoted(text)} is not a signal. Give a name such as USR1 or TERM, or its number.")


def pattern_to_format(field: str, pattern: str) -> str:
    """Turns a pattern such as `out-${BATCH_TASK_INDEX:04d}` into a text for `str.format_map`."""

    def translate(match: re.Match[str]) -> str:
        if name := match[1] or match[2]:
            return f"{{{name}:0>{match[3] or 0}}}"
        if match[0] == "$":
            problem = "has a $ that names no variable. Write $NAME, ${NAME} or ${NAME:04d}, or $$ for the sign itself."
            raise Invalid(field, f"{quoted(pattern)} {problem}")
        return "$" if match[0] == "$$" else 2 * match[0]

    if not pattern:
        return ""
    check_text(field, pattern, limits.PATH_BYTES)
    return _IN_A_PATTERN.sub(translate, pattern)


def bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogateescape"))


def check_no_nul(field: str, text: str) -> None:
    if "\0" in text:
        raise Invalid(field, "holds a NUL character, which no program can be given. Remove it.")


def requirements_from(texts: Iterable[str]) -> tuple[Requirement, ...]:
    """Parses a job's `require`. All requirements must hold, so those on one key are combined into one."""
    allowed: dict[str, set[str]] = {}
    denied: dict[str, set[str]] = {}
    for text in texts:
        if not (match := _REQUIREMENT.fullmatch(text)):
            form = "KEY=VALUE or KEY!=VALUE, each of up to 63 letters, digits and inner '_', '.' and '-'"
            raise Invalid("require", f"{quoted(text)} is not {form}.")
        key, values = match[1], set(match[3].split(","))
        if match[2]:
            denied[key] = denied.get(key, set()) | values
        else:
            allowed[key] = allowed.get(key, values) & values
    for key, values in allowed.items():
        values.difference_update(denied.pop(key, ()))
        if not values:
            raise Invalid("require", f"no value of {key} can meet all of these. For either of two, write {key}=A,B.")
    return tuple(
        Requirement(key, tuple(sorted(values)), key in denied) for key, values in sorted((allowed | denied).items())
    )
