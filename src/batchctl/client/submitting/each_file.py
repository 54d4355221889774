"""Finds the inputs of `each_file`.

It walks by itself because `glob` follows links in circles under `**`, and cannot leave a directory out.
"""

import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchctl.client import logger
from batchctl.client.errors import InvalidRequest, NothingToDo, quoted
from batchctl.client.submitting.inheritance import absolute
from batchctl.client.values import MOST_TASKS, too_many_tasks

_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(rf"[*?\[]|{_ALTERNATIVES.pattern}")
_RUNNERS_PREFIX = ".batchctl-"


@dataclass(frozen=True)
class Files:
    root: str
    paths: list[str]  # absolute, below the root, and sorted

    def output_of(self, path: str, output_dir: str) -> str:
        return os.path.join(output_dir, path.removeprefix(self.root).lstrip("/"))


def find(glob: str | os.PathLike[str], output_dir: str | None) -> Files:
    """The regular files that match, but for those in `output_dir`, which is absolute."""
    pattern = os.fspath(glob)
    root, parts = _split(pattern)
    left_out = os.stat(output_dir) if output_dir and os.path.isdir(output_dir) else None
    paths = list(itertools.islice(_walk(root, parts, left_out), MOST_TASKS + 1))
    if len(paths) > MOST_TASKS:
        raise too_many_tasks()
    if not paths:
        raise InvalidRequest(f"no file matches {quoted(pattern)}. {_advice(pattern, root)}")
    files = Files(root, sorted(set(paths)))
    if output_dir:
        _check_inputs_are_safe(files, output_dir)
    return files


def without_existing(files: Files, output_dir: str) -> Files:
    paths = [path for path in files.paths if not os.path.exists(files.output_of(path, output_dir))]
    if not paths:
        raise NothingToDo(f"nothing to do: every input has its output in {output_dir}.")
    return Files(files.root, paths)


def _split(pattern: str) -> tuple[str, list[str]]:
    """The leading directories that have no wildcard, and the parts after them."""
    expanded = os.path.expanduser(pattern)
    root, parts = "/" if os.path.isabs(expanded) else "", [part for part in expanded.split("/") if part] or [""]
    while len(parts) > 1 and _is_literal(root, parts[0]):
        root = os.path.join(root, parts.pop(0))
    return absolute(root), [*parts, "*"] if parts[-1] == "**" else parts


def _is_literal(directory: str, part: str) -> bool:
    """A directory that is really called `scans [2024]` is no pattern."""
    return not _WILDCARD.search(part) or ("*" not in part and os.path.isdir(os.path.join(directory, part)))


def _walk(directory: str, parts: Sequence[str], left_out: os.stat_result | None) -> Iterator[str]:
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _walk(directory, rest, left_out)
    matches = _compiled(part).match
    for entry in _entries(directory):
        if not (matches(entry.name) or entry.name == part) or entry.name.startswith(_RUNNERS_PREFIX):
            continue
        try:
            if not rest:
                if entry.is_file():
                    yield entry.path
            elif entry.is_dir(follow_symlinks=part != "**") and not _is(entry, left_out):
                yield from _walk(entry.path, parts if part == "**" else rest, left_out)
        except OSError as error:
            logger.warning("%s is left out: %s", quoted(entry.path), error.strerror)


def _is(entry: os.DirEntry[str], directory: os.stat_result | None) -> bool:
    return directory is not None and os.path.samestat(entry.stat(), directory)


def _entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        logger.warning("%s is left out: %s", quoted(directory), error.strerror)
        return []


@functools.lru_cache
def _compiled(part: str) -> re.Pattern[str]:
    """As in a shell, a wildcard does not match a leading dot."""
    choices = (("" if one.startswith(".") else r"(?!\.)") + fnmatch.translate(one) for one in _alternatives(part))
    return re.compile("|".join(choices))


def _alternatives(part: str) -> list[str]:
    if not (match := _ALTERNATIVES.search(part)):
        return [part]
    before, after = part[: match.start()], part[match.end() :]
    return [one for choice in match[1].split(",") for one in _alternatives(before + choice + after)]


def _advice(pattern: str, root: str) -> str:
    if not os.path.isdir(root):
        return f"There is no directory {quoted(root)}."
    if os.path.isdir(os.path.expanduser(pattern)):
        return f"It is a directory: {quoted(os.path.join(pattern, '**'))} matches every file below it."
    return f"It was looked for in {quoted(root)}. Case matters, and `**/` reaches into subdirectories."


def _check_inputs_are_safe(files: Files, output_dir: str) -> None:
    real_root, real_output = os.path.realpath(files.root), os.path.realpath(output_dir)
    if os.path.commonpath([real_root, real_output]) == real_output:
        inputs = {files.output_of(path, real_root) for path in files.paths}
        if doomed := inputs.intersection(files.output_of(path, real_output) for path in files.paths):
            raise InvalidRequest(
                f"an output would overwrite the input {quoted(min(doomed))}. Choose another `output_dir`."
            )
