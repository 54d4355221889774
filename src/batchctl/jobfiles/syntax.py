"""The syntax of YAML and JSON, as one stream of tokens that know their lines.

Only the YAML library's parser is used. Its rules for what `no` or `010` mean, which are those of YAML 1.1, are not.
"""

import itertools
import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import yaml
from yaml import MarkedYAMLError, YAMLError, events

from batchctl.jobfiles.errors import BadFile, Place

MOST_DEPTH = 32
TOO_DEEP = f"nests more than {MOST_DEPTH} deep, which no job needs. Check its brackets."
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_JSON_TOKEN = re.compile(rf"{_JSON_STRING}|[][{{}}\n]|[^][{{}}\s,:]+")
_STARTS_AS_JSON = re.compile(r"(?:\s|//.*)*+(?:\[\s*)?\{")
_STRING_OR_FILLER = re.compile(rf"({_JSON_STRING}?)|(\$\{{\w+\}})|\t|(?<!\S)//[^\n]*", re.DOTALL)
_TEMPLATE = re.compile(r"%\{|\{%|^\s*\{\{")
_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
# What libyaml says of two things that are valid: `{KEY:}`, and the escape of half a character or of a byte.
_BEYOND_LIBYAML = ("found unexpected ':'", "found invalid Unicode character escape code")
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "set")}


class Kind(Enum):
    SCALAR = auto()
    ALIAS = auto()
    LIST = auto()
    MAPPING = auto()
    END = auto()


class Token(NamedTuple):
    kind: Kind
    line: int
    text: str | None = None
    anchor: str | None = None


_BRACKETS = {"[": Kind.LIST, "{": Kind.MAPPING, "]": Kind.END, "}": Kind.END}


def tokens_of(text: str, file: str) -> Iterator[Token]:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        if _STARTS_AS_JSON.match(text):  # Nearly JSON, which YAML reads but for its tabs, comments and placeholders.
            text = _STRING_OR_FILLER.sub(lambda match: f'"{match[2]}"' if match[2] else match[1] or " ", text)
        return _of_yaml(text, file)
    return _of_json(text, file)


def _of_json(text: str, file: str) -> Iterator[Token]:
    """Of valid JSON. The YAML reader refuses some of that."""
    line = 1
    for word in _JSON_TOKEN.findall(text):
        if word == "\n":
            line += 1
        elif word in _BRACKETS:
            yield Token(_BRACKETS[word], line)
        elif word.startswith('"'):
            yield Token(Kind.SCALAR, line, _whole_characters(json.loads(word), Place(file, line)))
        else:
            yield Token(Kind.SCALAR, line, None if word == "null" else word)


def _of_yaml(text: str, file: str) -> Iterator[Token]:
    if control := _CONTROL.search(text):
        place = Place(file, text.count("\n", 0, control.start()) + 1)
        raise BadFile(place, f"holds the control character {control[0]!r}. Remove it.")
    line = 1
    try:
        for event in _events(text):
            line = event.start_mark.line + 1 if event.start_mark else line
            if token := _token(event, Place(file, line)):
                yield token
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), file) from None
    except (YAMLError, ValueError, OverflowError):  # As for the escape \UFFFFFFFF.
        raise BadFile(Place(file, line), "is not valid YAML from here on. Check its escapes and directives.") from None


def _events(text: str) -> Iterator[events.Event]:
    """libyaml is many times faster. Where it gives up, the parser that is written in Python takes over."""
    count = 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            yield event
            count += 1
    except MarkedYAMLError as error:
        if error.problem not in _BEYOND_LIBYAML:
            raise
        yield from itertools.islice(yaml.parse(text, yaml.BaseLoader), count, None)


def _token(event: Any, place: Place) -> Token | None:
    tag = getattr(event, "tag", None)
    if tag and tag not in _PLAIN_TAGS:
        raise BadFile(place, "has a YAML tag, which a job file cannot use. Put text that starts with ! in quotes.")
    match event:
        case events.ScalarEvent():
            is_null = not event.style and event.value in _NULLS and not (tag or "").endswith(":str")
            text = None if is_null else _whole_characters(event.value, place)
            return Token(Kind.SCALAR, place.line, text, event.anchor)
        case events.AliasEvent():
            return Token(Kind.ALIAS, place.line, event.anchor)
        case events.SequenceStartEvent():
            return Token(Kind.LIST, place.line, anchor=event.anchor)
        case events.MappingStartEvent():
            return Token(Kind.MAPPING, place.line, anchor=event.anchor)
        case events.CollectionEndEvent():
            return Token(Kind.END, place.line)
    return None


def _whole_characters(text: str, place: Place) -> str:
    """Joins the pairs of surrogates that JSON's escapes make. A lone one may only stand for a byte."""
    if text.isascii():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if re.search("[\ud800-\udc7f\udd00-\udfff]", text):
        raise BadFile(place, "has a \\u escape that is half a character. Add the other half, or remove it.")
    return text


def _syntax_error(error: MarkedYAMLError, lines: list[str], file: str) -> BadFile:
    """The line itself is not echoed: it may hold a secret."""
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    place, line = Place(file, number), lines[number - 1]
    if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and may meet a limit of its own first.
        return BadFile(place, TOO_DEEP)
    if line.startswith("```"):
        return BadFile(place, "is a fence of Markdown, which was copied along. Remove it, and the one at the end.")
    if _TEMPLATE.search(line):
        return BadFile(place, "is a directive of a template. Render the template first, and submit the result.")
    if "\t" in line[: len(line) - len(line.lstrip())] or "'\\t'" in (error.problem or ""):
        return BadFile(place, "has a tab where YAML allows only spaces. Replace it.")
    for suspect in range(max(number - 1, 1), number + 1):  # The parser may notice only on the next line.
        if re.search("(^ *|:)\xa0", lines[suspect - 1]):
            return BadFile(Place(file, suspect), "has a no-break space, as from a web page. Replace it with a space.")
    start = error.context_mark.line + 1 if error.context_mark else number
    context = f" ({error.context} from line {start})" if error.context and start != number else ""
    fix = "Check its indentation, quotes and brackets; text that holds `: ` needs quotes."
    return BadFile(place, f"is not valid YAML or JSON: {error.problem}{context}. {fix}")
