"""The syntax of YAML and JSON, as one stream of tokens that know their lines."""

import json
import re
import warnings
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from batchctl.jobfiles.errors import BadFile, Place

_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_JSON_TOKEN = re.compile(rf"{_JSON_STRING}|[][{{}}\n]|[^][{{}}\s,:]+")
_STARTS_AS_JSON = re.compile(r"(?:\s|//.*)*+\{")
_STRING_OR_FILLER = re.compile(rf"({_JSON_STRING}?)|\t|(?<!\S)//[^\n]*", re.DOTALL)
_TEMPLATE = re.compile(r"%\{|\{%|^\s*\{\{")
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
        if _STARTS_AS_JSON.match(text):  # Nearly JSON, which YAML reads but for its tabs and comments.
            text = _STRING_OR_FILLER.sub(lambda match: match[1] or " ", text)
        return _of_yaml(text, file)
    return _of_json(text, file)


def _of_json(text: str, file: str) -> Iterator[Token]:
    """Of valid JSON. The YAML reader refuses some of that, and is a hundred times slower."""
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
    line = 1
    try:
        with warnings.catch_warnings(action="ignore"):
            for event in YAML(typ="safe", pure=True).parse(text):
                line = event.start_mark.line + 1
                if token := _token(event, Place(file, line)):
                    yield token
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), file) from None
    except ReaderError as error:
        place = Place(file, text.count("\n", 0, error.position) + 1)
        raise BadFile(place, f"holds the control character {chr(error.character)!r}. Remove it.") from None
    except (YAMLError, ValueError, OverflowError, AssertionError):  # As for the escape \UFFFFFFFF, or %YAML 1.9.
        raise BadFile(Place(file, line), "is not valid YAML from here on. Check its escapes and directives.") from None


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
    number = min((error.problem_mark or error.context_mark).line + 1, len(lines))
    place, line = Place(file, number), lines[number - 1]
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
