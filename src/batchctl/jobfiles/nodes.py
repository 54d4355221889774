"""A value in a file, with its line. Each accessor raises BadFile for a value of another type."""

import difflib
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchctl import units
from batchctl.errors import UserError, quoted
from batchctl.spec.limits import LARGEST_INT32
from batchctl.wire_text import to_wire

MOST_CHARACTERS = 16 * 1024**2  # that aliases may stand for in a file, and again that variables may
_MOST_SPLIT_CHARACTERS = 256 * 1024  # in a whole file, since shlex takes time by the square of a word's length
PLACEHOLDER = re.compile(r"\$\{[^{}\n]{1,80}\}|\$[A-Za-z_]\w{0,80}|\{\{[^{}\n]{1,80}\}\}|<[^<>\n]{1,80}>")
_NUMBER = re.compile(r"[-+]?(\d{1,20}(\.\d{0,20})?|\.\d{1,20})([eE][-+]?\d{1,2})?", re.ASCII)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_T = TypeVar("_T")

Fields: TypeAlias = "dict[str, Node]"


class Place(Struct, frozen=True, gc=False):
    """Where a value is in a job file."""

    file: str = ""  # empty, as is the line, for a mapping that came from no file
    line: int = 0
    path: str = ""  # the keys that lead there, as the file spells them

    def __str__(self) -> str:
        where = f"{self.file}, line {self.line}" if self.line else self.file
        return ": ".join(filter(None, (where, self.path)))


class BadFile(UserError):
    """The file cannot be run as it is written."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem, field=str(place))
        self.place = place


class UnknownKey(BadFile):
    """A key that its mapping does not have in the format that is being read."""


@dataclass
class Source:
    """The file that nodes come from, and what reading them has found out about it."""

    name: str = ""
    is_json: bool = False
    null_keys: dict[Place, None] = field(default_factory=dict)  # an ordered set
    warnings: list[str] = field(default_factory=list)
    expanded: int = 0  # the characters that variables have put in
    split: int = 0  # the characters that were split into words


class Node(Struct, frozen=True, gc=False):
    """A scalar, a list or a mapping of a job file. A scalar is always the text that was typed."""

    value: "str | list[Node] | dict[str, Node] | None"
    source: Source = Source()
    line: int = 0  # that of its key, if it has one
    path: str = ""
    is_plain: bool = False  # a scalar without quotes, which YAML may take for a number, a date or a truth value

    @classmethod
    def from_python(cls, plain: object, source: Source | None = None) -> "Node":
        """Wraps a value such as `json.loads` returns."""
        source = source or Source(is_json=True)
        if isinstance(plain, Mapping):
            return cls({str(key): cls.from_python(value, source) for key, value in plain.items()}, source)
        if isinstance(plain, list | tuple):
            return cls([cls.from_python(item, source) for item in plain], source)
        if isinstance(plain, bool):
            return cls(str(plain).lower(), source)
        return cls(None if plain is None else str(plain), source)

    @property
    def place(self) -> Place:
        return Place(self.source.name, self.line, self.path)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def with_text(self, text: str) -> "Node":
        """A node at the same place, for reading a part of the text."""
        return replace(self, value=text)

    def error(self, problem: str) -> BadFile:
        return BadFile(self.place, problem)

    def entries(self) -> Fields:
        """The entries of a mapping that may have any keys."""
        if not isinstance(self.value, dict):
            raise self._is_not("a mapping", "Write each entry as `key: value`, with a space after the colon.")
        lead = f"{self.path}." if self.path else ""
        return {key: replace(node, path=f"{lead}{key[:80]}") for key, node in self.value.items()}

    def fields(self, known: Collection[str]) -> Fields:
        """The entries of a mapping with `known` keys, in snake_case or camelCase. A null is left out, and noted."""
        found: Fields = {}
        for key, node in self.entries().items():
            name = key if key in known else snake_case(key)
            if name not in known:
                raise UnknownKey(node.place, f"there is no such key. {_advice(key, known)}")
            if name in found:
                raise node.error(f"is given twice, also as {found[name].path}. Remove one.")
            found[name] = node
            if node.value is None:
                node.source.null_keys[node.place] = None
        return {name: node for name, node in found.items() if node.value is not None}

    def items(self) -> "list[Node]":
        """The items of a list. Any other value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [replace(node, path=f"{self.path}[{index}]") for index, node in enumerate(self.value)]

    def text(self) -> str:
        """The text as it was typed, encoded for the wire."""
        if self.value is None:
            raise self.error('has no value. Give it one; "" is the empty one.')
        if not isinstance(self.value, str):
            raise self._is_not("text", "Put it in quotes if it holds `: ` or starts with a bracket.")
        return to_wire(self.value)

    def texts(self) -> dict[str, str]:
        return {to_wire(key): node.text() for key, node in self.entries().items()}

    def script(self) -> str:
        """The text, with the CRLF of a JSON file from Windows as LF. YAML's parser does that itself."""
        return self.text().replace("\r\n", "\n") if self.source.is_json else self.text()

    def filled(self) -> str:
        """The text, for a value in which a placeholder such as ${NAME} can only be a mistake."""
        if match := PLACEHOLDER.search(text := self.text().strip()):
            raise self.error(f"{match[0]} is a placeholder that was never filled in. Put its value there.")
        return text

    def words(self) -> list[str]:
        """The text, split as a shell would split it."""
        self.source.split += len(self.text())
        if self.source.split > _MOST_SPLIT_CHARACTERS:
            limit = units.size(_MOST_SPLIT_CHARACTERS)
            raise self.error(f"the options of the file's containers pass {limit}, which is the limit. Shorten them.")
        try:
            return shlex.split(self.script())
        except ValueError:
            raise self.error("has a quote that is not closed, or ends in a backslash. Correct that.") from None

    def flag(self) -> bool:
        if (truth := _TRUTHS.get(self.filled().lower())) is None:
            raise self.error(f"{quoted(self.text())} is neither true nor false. Write one of those.")
        return truth

    def number(self) -> float:
        if not _NUMBER.fullmatch(text := self._decimal()):
            raise self.error(f"{quoted(text)} is not a number. Write it as 4 or 0.5.")
        return float(text)

    def integer(self, least: int = 0, most: int = LARGEST_INT32) -> int:
        text = self._decimal()
        if not _NUMBER.fullmatch(text) or not least <= (amount := Decimal(text)) <= most or amount != int(amount):
            raise self.error(f"{quoted(text)} is not a whole number from {least:,} to {most:,}. Give one.")
        return int(amount)

    def seconds(self) -> float:
        return self._parsed(units.parse_duration)

    def size(self) -> int:
        return self._parsed(units.parse_size)

    def choice(self, choices: Mapping[str, _T]) -> _T:
        """The value that `choices` has for the text, in upper or lower case."""
        text = self.filled()
        for name, meaning in choices.items():
            if name.lower() == text.lower():
                return meaning
        names = [name for name in choices if not name.isdigit() and not name.endswith("UNSPECIFIED")]
        raise self.error(f"{quoted(text)} is not known. Give one of {', '.join(names)}.")

    def _decimal(self) -> str:
        """YAML also writes numbers as 1_000, 0x10 or 0o20."""
        text = re.sub(r"(?<=\d)_(?=\d)", "", self.filled())
        return str(int(text, 0)) if re.fullmatch(r"0x[\da-fA-F]{1,16}|0o[0-7]{1,16}", text, re.ASCII) else text

    def _parsed(self, parse: Callable[[str], _T]) -> _T:
        try:
            return parse(self.filled())
        except ValueError as error:
            raise self.error(f"{quoted(self.text())} {error}") from None

    def _is_not(self, wanted: str, fix: str) -> BadFile:
        # The value is not echoed: it may be a secret.
        kinds: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
        kind = kinds.get(type(self.value), "empty")
        return self.error(f"must be {wanted}, but is {kind}. {fix}")


def snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def nearest(key: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(snake_case(key[:80]).lower(), known, n=1, cutoff=cutoff)), None)


def required(parent: Node, fields: Fields, name: str) -> Node:
    if name not in fields:
        raise parent.error(f"has no {name}. Add it.")
    return fields[name]


def _advice(key: str, known: Collection[str]) -> str:
    def spelled(name: str) -> str:
        is_camel_case = snake_case(key) != key
        return re.sub(r"(?<=[a-z])_(.)", lambda letter: letter[1].upper(), name) if is_camel_case else name

    if close := nearest(key, known):
        return f"Did you mean {spelled(close)}?"
    return f"The nearest is {spelled(nearest(key, known, cutoff=0) or '')}. Check its indentation, or remove it."
