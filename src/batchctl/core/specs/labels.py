"""The labels of nodes, and what a job requires of them. Their form is Ray's, so that Ray can place by them."""

import re
from collections.abc import Iterable

from batchctl.core.errors import Invalid, echo
from batchctl.core.specs.spec import Requirement

_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN_PART = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
KEY = rf"(?:(?=[^/]{{1,253}}/){_DOMAIN_PART}(?:\.{_DOMAIN_PART})*/)?{_WORD}"
VALUE = _WORD
_REQUIREMENT = re.compile(rf"({KEY})(!?)=({VALUE}(?:,{VALUE}){{0,255}})", re.ASCII)


def requirements_from(texts: Iterable[str]) -> tuple[Requirement, ...]:
    """All of them must hold, so those on one key become one."""
    allowed: dict[str, set[str]] = {}
    denied: dict[str, set[str]] = {}
    for text in texts:
        if not (match := _REQUIREMENT.fullmatch(text)):
            form = "KEY=VALUE or KEY!=VALUE, each of up to 63 letters, digits and inner '_', '.' and '-'"
            raise Invalid("require", f"{echo(text)} is not {form}.")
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
