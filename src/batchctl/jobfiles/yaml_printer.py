"""Prints plain values as YAML that versions 1.1 and 1.2 read alike.

libyaml would put a whole script on one quoted line for a tab or a trailing space, and the emitters that are written in
Python take seconds over a long list.
"""

import re
from collections.abc import Iterator

_PLAIN = re.compile(r"(?:-{0,2}[A-Za-z_/$]|[\d.]+(?:[KMGT]iB|[Bdhms]))(?:[^:#]|:(?=\S)|(?<=\S)#)*(?<! )")
_NOT_TEXT = re.compile(r"y|n|yes|no|on|off|true|false|null|[-_\d]*|0b.*", re.IGNORECASE)
_LONGEST_SIMPLE_KEY = 1000


def document(mapping: dict[str, object]) -> str:
    return "".join(f"{line}\n" for line in _lines(mapping, ""))


def _lines(value: object, indent: str) -> Iterator[str]:
    """The first is without its indent, as it may follow a dash."""
    deeper = f"{indent}  "
    if isinstance(value, dict) and value:
        for position, (key, entry) in enumerate(value.items()):
            name = _on_one_line(key)
            lead = (indent if position else "") + (name if len(name) < _LONGEST_SIMPLE_KEY else f"? {name}\n{indent}")
            is_nested = isinstance(entry, dict | list) and entry
            lines = _lines(entry, deeper)
            yield f"{lead}:\n{deeper}{next(lines)}" if is_nested else f"{lead}: {next(lines)}"
            yield from lines
    elif isinstance(value, list) and value:
        for position, item in enumerate(value):
            lines = _lines(item, deeper)
            yield f"{indent if position else ''}- {next(lines)}"
            yield from lines
    elif isinstance(value, str) and _fits_a_block(value):
        yield "|" if value.endswith("\n") else "|-"
        yield from (line and indent + line for line in value.removesuffix("\n").split("\n"))
    else:
        yield _on_one_line(value) if isinstance(value, str) else str(value).lower()


def _fits_a_block(text: str) -> bool:
    is_printable = "\n" in text and re.sub("[\n\t]", "", text).isprintable()
    return is_printable and not text[0].isspace() and not text.endswith("\n\n")


def _on_one_line(text: str) -> str:
    if not text.isprintable():
        return '"' + "".join(map(_escaped, text)) + '"'
    if _PLAIN.fullmatch(text) and not _NOT_TEXT.fullmatch(text):
        return text
    return "'" + text.replace("'", "''") + "'"


def _escaped(char: str) -> str:
    if char == '"':
        return '\\"'
    return char if char.isprintable() and char != "\\" else char.encode("unicode_escape").decode()
