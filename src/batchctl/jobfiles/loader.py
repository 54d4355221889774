"""Turns the bytes of a YAML or JSON file into nodes. It builds no object, and expands no alias."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchctl import units
from batchctl.core.errors import echo
from batchctl.jobfiles.errors import BadFile, Place
from batchctl.jobfiles.nodes import Node
from batchctl.jobfiles.syntax import MOST_DEPTH, TOO_DEEP, Kind, Token, tokens_of

MOST_BYTES = 1024 * 1024
# With aliases counted as what they stand for. A file without any cannot reach these.
_MOST_VALUES = 1_000_000
_MOST_CHARACTERS = 16 * MOST_BYTES
_MERGE = "<<"


def load(data: bytes, file: str) -> list[Node]:
    """The documents that are not empty."""
    if len(data) > MOST_BYTES:
        problem = f"is larger than {units.size(MOST_BYTES)}, the limit of a job file."
        raise BadFile(Place(file), f"{problem} Put long scripts and lists in files of their own.")
    builder = _Builder(file, tokens_of(_decoded(data, file), file))
    return [document for document in builder.documents() if document.value not in (None, {})]


def _decoded(data: bytes, file: str) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadFile(Place(file, line), "is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from None
    # Files that were joined with `cat` have a BOM each.
    return re.sub("\r\n?", "\n", text).replace("\n\ufeff", "\n")


@dataclass(frozen=True)
class _Anchor:
    node: Node
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(self, file: str, tokens: Iterator[Token]) -> None:
        self._file = file
        self._tokens = tokens
        self._anchors: dict[str, _Anchor] = {}
        self._values = self._characters = self._deepest = 0

    def documents(self) -> Iterator[Node]:
        return (self._node(token, 1) for token in self._tokens)

    def _node(self, token: Token, depth: int) -> Node:
        if token.kind is Kind.ALIAS:
            return self._alias(token, depth)
        values, characters, deepest, self._deepest = self._values, self._characters, self._deepest, 0
        self._reach(token, depth)
        self._values += 1
        self._characters += len(token.text or "")
        if token.kind is Kind.LIST:
            node = Node([self._node(item, depth + 1) for item in self._until_end()], self._file, token.line)
        elif token.kind is Kind.MAPPING:
            node = Node(self._entries(depth + 1), self._file, token.line)
        else:
            node = Node(token.text, self._file, token.line)
        if token.anchor:
            size = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[token.anchor] = _Anchor(node, *size)
        self._deepest = max(self._deepest, deepest)
        return node

    def _reach(self, token: Token, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise self._refusal(token, TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _alias(self, token: Token, depth: int) -> Node:
        if not (anchor := self._anchors.get(token.text or "")):
            # Not echoed: it may be a password that starts with a star.
            problem = "has an alias (*) whose anchor does not end above it."
            raise self._refusal(token, f"{problem} Add one, or put the text in quotes.")
        self._reach(token, depth + anchor.height)
        self._values += anchor.values
        self._characters += anchor.characters
        if self._values > _MOST_VALUES or self._characters > _MOST_CHARACTERS:
            limit = f"{_MOST_VALUES:,} values or {units.size(_MOST_CHARACTERS)}"
            raise self._refusal(token, f"aliases make the file grow past {limit}, which is the limit. Use fewer.")
        return replace(anchor.node, line=token.line)

    def _entries(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for token in self._until_end():
            key = self._node(token, depth).value
            if not isinstance(key, str | None):
                problem = "has a mapping or a list where a key belongs."
                raise self._refusal(token, f"{problem} If that is a template's {{{{placeholder}}}}, fill it in first.")
            key = "null" if key is None else key
            if key in own:
                raise self._refusal(token, f"the key {echo(key)} is on line {own[key].line} already. Remove one.")
            own[key] = replace(self._node(next(self._tokens), depth), line=token.line)
        merged: dict[str, Node] = {}
        for other in reversed(own.pop(_MERGE).items() if _MERGE in own else []):
            merged |= other.entries()
        return merged | own

    def _until_end(self) -> Iterator[Token]:
        while (token := next(self._tokens)).kind is not Kind.END:
            yield token

    def _refusal(self, token: Token, problem: str) -> BadFile:
        return BadFile(Place(self._file, token.line), problem)
