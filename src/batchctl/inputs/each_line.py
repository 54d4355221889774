"""Reads the inputs of `each_line`."""

import codecs
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl.errors import Invalid, quoted
from batchctl.inputs import list_too_large, raise_if_shortage, too_many_tasks
from batchctl.spec.limits import LIST_BYTES, MOST_TASKS

_MOST_LINE_BYTES = 128 * 1024
_BLOCK = 1024 * 1024
_MOST_IN_MEMORY = 32 * _BLOCK
_BOM = "\ufeff"
_STDIN = 0


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines that are not blank, as they are. `-` is stdin."""
    return itertools.chain.from_iterable(_within_limits(path))


def _within_limits(path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """A long list waits in a temporary file until its end is seen, so that an endless one cannot fill the memory."""
    with tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as spool:
        try:
            sizes = [spool.write("\n".join(lines).encode(errors="surrogateescape")) for lines in _blocks(path)]
            spool.seek(0)
        except OSError as error:
            raise_if_shortage(error)
            problem = f"cannot keep the list in {quoted(tempfile.gettempdir())}: {error.strerror}."
            raise Invalid("", f"{problem} Set TMPDIR to a directory with more space.") from None
        for size in filter(None, sizes):
            yield spool.read(size).decode(errors="surrogateescape").split("\n")


def _blocks(path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """Yields many lines at a time, since a Python loop over ten million is slow."""
    name = name_of(path)
    line_count = input_count = size = 0
    with opened(path, "a file with one input a line") as file:
        if os.fstat(file.fileno()).st_size > LIST_BYTES:
            raise list_too_large()
        text = decoded(file)
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            # Files that were joined with `cat` have a BOM each.
            lines = block.removeprefix(_BOM).replace(f"\n{_BOM}", "\n").removesuffix("\n").split("\n")
            if "\0" in block or max(map(len, lines)) > _MOST_LINE_BYTES:
                raise _bad_line(lines, line_count + 1, name)
            inputs = list(filter(str.strip, lines))
            line_count += len(lines)
            input_count += len(inputs)
            size += len(block)
            if input_count > MOST_TASKS:
                raise too_many_tasks()
            if line_count - input_count > MOST_TASKS:
                raise Invalid("", f"{name} has over {MOST_TASKS:,} blank lines, the limit. Remove them.")
            if size > LIST_BYTES:
                raise list_too_large()
            yield inputs
    if not input_count:
        raise Invalid("", f"{name} is empty or blank, so there would be no task. Put one input on each line.")


def _bad_line(lines: list[str], first_number: int, name: str) -> Invalid:
    is_bad = ("\0" in line or len(line) > _MOST_LINE_BYTES for line in lines)
    number, line = next(itertools.compress(enumerate(lines, first_number), is_bad))
    if "\0" in line:
        problem = "holds a NUL character, which no program can be given. Save it as UTF-8 text, with one input a line."
    else:
        problem = "is longer than 128KiB, the most that a program can be given. Put long data in a file."
    return Invalid("", f"line {number} of {name} {problem}")


def name_of(path: str | os.PathLike[str]) -> str:
    return "stdin" if path == "-" else quoted(os.fspath(path))


@contextmanager
def opened(path: str | os.PathLike[str], wanted: str) -> Iterator[io.BufferedReader]:
    """`-` is stdin. An error in reading or decoding becomes an `Invalid`, which asks for the `wanted` kind of file."""
    try:
        with open(_STDIN if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-") as file:
            yield file
    except OSError as error:
        raise_if_shortage(error)
        raise Invalid("", f"cannot read {name_of(path)}: {error.strerror}. Name {wanted}.") from None
    except UnicodeError:
        raise Invalid("", f"{name_of(path)} starts as UTF-16, but is not that throughout. Save it as UTF-8.") from None


def decoded(file: io.BufferedReader) -> io.TextIOWrapper:
    """The file as text. Windows PowerShell's `>` writes UTF-16."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")
