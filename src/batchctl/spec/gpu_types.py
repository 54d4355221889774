"""Compares a job's `gpu_type` with a GPU's model, which NVIDIA, Ray, SkyPilot and Google each spell differently."""

import re
from functools import lru_cache

from batchctl.errors import Invalid, quoted

# As one of a job's types, it lets the job take another model if no node has a named one.
ANY = "any"
MOST = 16
_TYPE = re.compile(r"[A-Z\d][\w .-]{0,62}", re.ASCII | re.IGNORECASE)
# Brands, and Google's words for a machine's network and licence, none of which tells two models apart.
_FILLERS = {"nvidia", "tesla", "geforce", "mega", "vws"}


def is_valid(name: str) -> bool:
    return _TYPE.fullmatch(name) is not None and bool(words_of(name))


def parse(field: str, text: str) -> str:
    """Checks a comma-separated list of types, and returns it as `Shape.gpu_type` holds it."""
    names = [name.strip() for name in text.split(",", MOST)] if text else []
    if len(names) > MOST or not all(map(is_valid, names)):
        raise Invalid(field, f"{quoted(text)} is not a GPU's model. Write it as A100, or up to {MOST} as A100,H100.")
    return ",".join(names) if named(",".join(names)) else ""


def named(gpu_type: str) -> str:
    """The same list without ANY."""
    return ",".join(name for name in gpu_type.split(",") if name.lower() != ANY)


def preferring(names: list[str]) -> str:
    """The list for another system's file, which names what to rent and may well be run on other GPUs."""
    return ",".join([*list(dict.fromkeys(names))[: MOST - 1], ANY])


def words_of(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z\d]+", name.lower()) if word not in _FILLERS]


@lru_cache(maxsize=1024)
def matches(gpu_type: str, model: str) -> bool:
    """Each word of a type must be a word of the model, or several in a row.

    So A10 is no A100, and RTX4090 is a GeForce RTX 4090.
    """
    if not gpu_type or named(gpu_type) != gpu_type:
        return True
    words = words_of(model)
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    return any(runs.issuperset(words_of(name)) for name in gpu_type.split(","))
