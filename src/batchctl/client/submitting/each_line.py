"""Reads the inputs of `each_line`."""

import codecs
import io
import itertools
import os
from collections.abc import Iterator

from batchctl.client.errors import InvalidRequest, quoted

_BLOCK = 1024 * 1024
_BOM = "\ufeff"
_STDIN = 0


def read(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines that are not blank, as they are. `-` is stdin."""
    return itertools.chain.from_iterable(_blocks(path))


def _blocks(path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """Many lines at a time, since a step of Python for each of ten million is slow."""
    is_stdin = path == "-"
    name = "stdin" if is_stdin else quoted(os.fspath(path))
    lines_before, is_empty = 0, True
    try:
        with open(_STDIN if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            text = _decoded(file)
            while block := text.read(_BLOCK) + text.readline(_BLOCK):
                if "\0" in block:
                    number = lines_before + block.count("\n", 0, block.index("\0")) + 1
                    raise InvalidRequest(
                        f"line {number} of {name} holds a NUL character, which no program can be given. "
                        "Save it as UTF-8 text, with one input a line."
                    )
                lines_before += block.count("\n")
                # Files that were joined with `cat` have a BOM each.
                lines = list(filter(str.strip, block.removeprefix(_BOM).replace(f"\n{_BOM}", "\n").split("\n")))
                is_empty = is_empty and not lines
                yield lines
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}. Name a file with one input a line.") from None
    except UnicodeError:
        raise InvalidRequest(f"{name} starts as UTF-16, but is not that throughout. Save it as UTF-8.") from None
    if is_empty:
        raise InvalidRequest(f"{name} is empty or blank, so there would be no task. Put one input on each line.")


def _decoded(file: io.BufferedReader) -> io.TextIOWrapper:
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")
