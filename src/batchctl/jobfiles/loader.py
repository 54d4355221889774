"""Parses a job file into nodes: with `json` if it is valid JSON, and with PyYAML otherwise.

Both get the bytes as they are. Only their parsers are used, so no object is built, no alias is expanded, and `no` or
`010` stays the text that was typed.
"""

import base64
import bisect
import json
import json.scanner
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import yaml
from msgspec.structs import replace
from yaml import events

from batchctl import units
from batchctl.errors import quoted
from batchctl.jobfiles.nodes import MOST_CHARACTERS, BadFile, Fields, Node, Place, Source

MOST_BYTES = 1024 * 1024
_MOST_DEPTH = 32
_MOST_VALUES = 1_000_000  # with aliases expanded. A file without any cannot reach it.
_TOO_DEEP = f"nests more than {_MOST_DEPTH} deep, which no job needs. Check its brackets."

# libyaml is many times faster than PyYAML's own parser, but refuses these valid forms: a tab on a line with no content,
# `{KEY:}`, the escapes of a surrogate pair, a block of text that starts with a tab, and a reserved directive.
_LIBYAML_GAPS = (
    "found character that cannot start any token",
    "found a tab character that violates indentation",
    "found unexpected ':'",
    "found invalid Unicode character escape code",
    "found a tab character where an indentation space is expected",
    "found unknown directive name",
)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {_TAG + name for name in ("int", "float", "bool", "null", "timestamp", "merge")}
_TAGS = {None, *_TYPED_TAGS, *(_TAG + name for name in ("str", "binary", "seq", "map", "set", "omap"))}

_COMMENT_FIX = "has a // or /* comment, which neither JSON nor YAML has. Start it with # instead, or remove it."
# YAML takes such a comment for text, or for the rest of a bare value before it.
_COMMENT_AS_TEXT = re.compile(r'(?:[\w.+-]+\s+)?(?://(?:\s|.*")|/\*\s)')
_INLINE_COMMENT_AS_TEXT = re.compile(r"(?:[\w.+-]+\s+)?/\*\s.*\*/")  # JSON on one line can have no // comment.
# Patterns for a line that cannot be parsed, each with its message.
_SYNTAX_HINTS = {
    r"^```": "is a Markdown code fence. Remove it, and the one at the end.",
    r"^(<{7}|>{7}) ": "is the marker of a merge conflict. Resolve the conflict.",
    r"%\{|\{%|^ *\{\{": "is a template directive. Render the template first, and submit the result.",
    r"^\ufeff": "starts with a byte order mark, as when files are joined with cat. Remove the mark.",
    r"(^ *|:)\xa0": "has a no-break space, as from a web page. Replace it with a space.",
    r'(^|[,{}\[\]"]|[":] *\w+ )[ \t]*(//|/\* )': _COMMENT_FIX,
}


def load(data: bytes, source: Source) -> list[Node]:
    """Returns the documents that are not empty."""
    if len(data) > MOST_BYTES:
        problem = f"is larger than {units.size(MOST_BYTES)}, the limit of a job file."
        raise BadFile(Place(source.name), f"{problem} Put long scripts and lists in files of their own.")
    try:
        documents = [json.loads(data, cls=_JsonDecoder, source=source)]
        source.is_json = True
    except (json.JSONDecodeError, UnicodeDecodeError):
        documents = _load_yaml(data, source)
    return [document for document in documents if document.value not in (None, {})]


_Scanner = Callable[[str, int], tuple[Any, int]]


class _JsonDecoder(json.JSONDecoder):
    """Wraps each value that `json` scans in a node with its line."""

    def __init__(self, source: Source) -> None:
        super().__init__(parse_int=_Literal, parse_float=_Literal, parse_constant=_Literal, object_pairs_hook=_mapping)
        self._source = source
        self._line_ends: list[int] = []
        self._depth = 0
        # The scanner that is written in C has no hook that gets a position.
        scan_object, scan_array = vars(self)["parse_object"], vars(self)["parse_array"]
        self.parse_object = lambda start, strict, _, *hooks: scan_object(start, strict, self._scan, *hooks)
        self.parse_array = lambda start, _, *hooks: scan_array(start, self._scan, *hooks)
        self._scan_value: _Scanner = vars(json.scanner)["py_make_scanner"](self)
        self.scan_once = self._scan

    def decode(self, s: str, *_: Any) -> Any:
        self._line_ends = [match.start() for match in re.finditer("\r\n?|\n", s)]
        return super().decode(s)

    def _scan(self, text: str, start: int) -> tuple[Node, int]:
        line = bisect.bisect_left(self._line_ends, start) + 1
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise BadFile(Place(self._source.name, line), _TOO_DEEP)
        value, end = self._scan_value(text, start)
        self._depth -= 1
        if isinstance(value, bool | _Literal):
            return Node(text[start:end], self._source, line, is_plain=True), end
        node = Node(value, self._source, line)
        return replace(node, value=_whole_characters(value, node)) if isinstance(value, str) else node, end


class _Literal(str):
    """A number of JSON, as it was typed."""


def _mapping(pairs: Iterable[tuple[str, Node]]) -> Fields:
    entries: Fields = {}
    for key, node in pairs:
        if entries.setdefault(_whole_characters(key, node), node) is not node:
            first = entries[_whole_characters(key, node)]
            raise node.error(f"the key {quoted(key)} is on line {first.line} already. Remove one.")
    return entries


def _whole_characters(text: str, node: Node) -> str:
    """Joins the pairs of surrogates that escapes make. A lone one may only stand for a byte."""
    if text.isascii():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if re.search("[\ud800-\udc7f\udd00-\udfff]", text):
        raise node.error("has a \\u escape that is half a character. Add the other half, or remove it.")
    return text


def _load_yaml(data: bytes, source: Source) -> list[Node]:
    """Parses with libyaml, and again with PyYAML's own parser if the file may have met one of libyaml's gaps."""
    composer = _Composer(source, data, getattr(yaml, "CBaseLoader", _TabAwareLoader))
    try:
        try:
            return composer.documents()
        except yaml.MarkedYAMLError as error:
            if error.problem not in _LIBYAML_GAPS:
                raise
            composer = _Composer(source, data, _TabAwareLoader)
            try:
                return composer.documents()
            except yaml.MarkedYAMLError as later:  # A tab in a script ends it early, and this error is the result.
                raise (error if "a tab" in error.problem else later) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data, source.name) from None
    except yaml.reader.ReaderError as error:
        place = Place(source.name, len(data[: error.position + 1].splitlines()))
        if "characters are not allowed" in error.reason and error.character:
            raise BadFile(place, f"holds the control character {chr(error.character)!r}. Remove it.") from None
        raise BadFile(place, "is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, OverflowError):  # PyYAML lets these out, as for the escape \UFFFFFFFF.
        raise composer.error("is not valid YAML from here on. Check its escapes and directives.") from None


class _TabAwareLoader(yaml.BaseLoader):
    """YAML allows a tab wherever it does not indent something, but PyYAML's scanner skips only spaces."""

    def scan_to_next_token(self) -> None:
        scanner: Any = self
        while True:
            vars(yaml.scanner.Scanner)["scan_to_next_token"](self)
            length = next(at for at in count() if scanner.peek(at) not in " \t")
            may_indent = self.allow_simple_key and not self.flow_level and scanner.peek(length) not in "#\r\n\0"
            if not length or may_indent:
                return
            scanner.forward(length)


class _Anchor(NamedTuple):
    """A node that aliases may repeat, with how much each of them adds to the file."""

    node: Node
    values: int
    characters: int
    height: int


class _Composer:
    """Makes nodes of the parser's events. PyYAML's own composer has no limit on depth or on what aliases stand for."""

    def __init__(self, source: Source, data: bytes, parser: Any) -> None:
        self._source = source
        self._events = yaml.parse(data, parser)
        self._comment = _COMMENT_AS_TEXT if b"\n" in data.strip() else _INLINE_COMMENT_AS_TEXT
        self._anchors: dict[str, _Anchor] = {}
        self._line = 1
        # The size of the file so far, with its aliases expanded.
        self._values = 0
        self._characters = 0
        self._deepest = 0  # within the node that is being read
        # A document in braces that has a key in double quotes is probably meant as JSON.
        self._is_in_braces = False
        self._is_like_json = False

    def documents(self) -> list[Node]:
        documents = []
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                self._is_in_braces = bool(getattr(event, "flow_style", False))
                self._is_like_json = False
                documents.append(self._node(event, 1))
        return documents

    def error(self, problem: str) -> BadFile:
        return BadFile(Place(self._source.name, self._line), problem)

    def _node(self, event: Any, depth: int) -> Node:
        self._line = line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            return self._alias(event, depth)
        # Before bare text, as in `run: ! grep -q x`, the tag `!` would silently drop a negation.
        if event.tag not in _TAGS and not (event.tag == "!" and getattr(event, "style", True)):
            raise self.error("has a YAML tag, which a job file cannot use. Put text that starts with ! in quotes.")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._reach(depth)
        self._values += 1
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._until_end()], self._source, line)
        else:
            node = Node(self._entries(depth + 1), self._source, line)
        if event.tag == f"{_TAG}omap":
            node = replace(node, value=_mapping(pair for item in node.items() for pair in item.entries().items()))
        if event.anchor:
            size = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = _Anchor(node, *size)
        self._deepest = max(self._deepest, deepest)
        return node

    def _scalar(self, event: Any) -> Node:
        text = event.value
        is_plain = event.tag in _TYPED_TAGS if event.tag else not event.style
        self._characters += len(text)
        if is_plain and self._is_like_json and self._comment.match(text):
            raise self.error(_COMMENT_FIX)
        if event.tag == f"{_TAG}binary":
            text = base64.b64decode(text).decode(errors="surrogateescape")
        node = Node(None if is_plain and text in _NULLS else text, self._source, self._line, is_plain=is_plain)
        return node if text.isascii() else replace(node, value=_whole_characters(text, node))

    def _reach(self, depth: int) -> None:
        if depth > _MOST_DEPTH:
            raise self.error(_TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _alias(self, event: Any, depth: int) -> Node:
        if not (anchor := self._anchors.get(event.anchor)):
            # Not echoed: it may be a password that starts with a star.
            raise self.error("has an alias (*) whose anchor does not end above it. Add one, or put the text in quotes.")
        self._reach(depth + anchor.height)
        self._values += anchor.values
        self._characters += anchor.characters
        if self._values > _MOST_VALUES or self._characters > MOST_CHARACTERS:
            limit = f"{_MOST_VALUES:,} values or {units.size(MOST_CHARACTERS)}"
            raise self.error(f"aliases make the file grow past {limit}, which is the limit. Use fewer.")
        return replace(anchor.node, line=self._line)

    def _entries(self, depth: int) -> Fields:
        """Reads a mapping. As YAML says, its own key wins over a merged one, and an earlier merge over a later."""
        own = []
        merged = []
        for event in self._until_end():
            self._is_like_json |= self._is_in_braces and getattr(event, "style", "") == '"'
            key = self._node(event, depth)
            if isinstance(key.value, list | dict):
                problem = "has a mapping or a list where a key belongs."
                raise key.error(f"{problem} If that is a template's {{{{placeholder}}}}, fill it in first.")
            node = replace(self._node(next(self._events), depth), line=key.line)
            if key.is_plain and key.value == "<<":
                merged += [other.entries() for other in node.items()]
            else:
                own.append((getattr(event, "value", "null") if key.value is None else key.value, node))
        return {key: node for other in reversed(merged) for key, node in other.items()} | _mapping(own)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes, file: str) -> BadFile:
    """Turns PyYAML's error into one with a likely cause. It omits the line, which may hold a secret."""
    lines = [line.decode(errors="replace") for line in data.removeprefix("\ufeff".encode()).splitlines()] + [""]
    mark = error.problem_mark or error.context_mark
    problem = error.problem or ""
    number = min(mark.line + 1 if mark else 1, len(lines))
    place = Place(file, number)
    line = lines[number - 1]
    if "nesting depth" in problem:  # libyaml reads ahead, and may meet a limit of its own first.
        return BadFile(place, _TOO_DEEP)
    if mark and (bare := re.match(r"\$\{\w{1,80}\}", line[mark.column - 1 :])):
        return BadFile(place, f"{bare[0]} is a placeholder that was never filled in. Put its value there, or quote it.")
    if "'\\t'" in problem or "a tab" in problem or (mark and line[mark.column :].startswith("\t")):
        return BadFile(place, "has a tab where YAML allows only spaces. Replace it.")
    # The parser may notice a mistake only on the next line that has a word.
    with_words = (above for above in range(number - 1, 0, -1) if re.search(r"\w", lines[above - 1]))
    for suspect in (number, next(with_words, number)):
        for pattern, hint in _SYNTAX_HINTS.items():
            if re.search(pattern, lines[suspect - 1]):
                return BadFile(Place(file, suspect), hint)
    start = error.context_mark.line + 1 if error.context_mark else number
    context = f" ({error.context} from line {start})" if error.context and start != number else ""
    fix = "Check its indentation, quotes and brackets; text that holds `: ` or starts with a symbol needs quotes."
    if "escape" in problem:
        fix = "Inside double quotes, write a backslash as two."
    return BadFile(place, f"is not valid YAML or JSON: {problem}{context}. {fix}")
