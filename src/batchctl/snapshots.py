"""Takes the snapshot of a directory or of some files, as a tree. Clients do that for uploads, and the server for Ray.

Beside the tree it writes stamps: each record again, after the file's inode, size and times. With the stamps of an
earlier snapshot, it reads only the files that have changed since.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from batchctl import trees, units
from batchctl.errors import quoted
from batchctl.provenance import SCRATCH_PREFIX
from batchctl.trees import Found

# A file that changes twice within a step of its file system's clock looks unchanged. In nanoseconds:
_CLOCK_STEP, _CLOCK_STEP_OF_WHOLE_SECONDS = 20_000_000, 2_000_000_000
_NO_HASH = "-" * 64
_RULE_FILES = (".gitignore", ".batchignore")  # The later one overrides the earlier.
_LARGEST_RULES = 1024 * 1024
# In pathspec, a pattern for a directory also decides on all that is in it, so `!*/` would bring back every secret that
# a file further up ignores. In Git it does not. With one of these after every path and pattern, only the path matches.
_FILE, _DIRECTORY = "\x01", "\x02"
_OPENING_BRACKET = re.compile(r"(?<!\\)\[")
# In pathspec's regexes: a `*` with the text up to the name's next `*`, and a `**` with the names up to the next `**`.
_STAR_BEFORE_STAR = re.compile(r"\[\^/\]\*((?:\[\^/\]|[^/])*?)(?=\[\^/\]\*)")
_ANY_DEPTH_BEFORE_ANOTHER = re.compile(r"\(\?:/\.\+\)\?(.*?)(?=\(\?:/\.\+\)\?)", re.DOTALL)
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?P<ps_d>")  # pathspec has it in each pattern, and one regex cannot have it twice
_NEVER_KEPT = re.compile(rb"(?:^|/)(?:\.git/?|%b[^/]*/)\Z" % re.escape(SCRATCH_PREFIX).encode())


class Unhashed(NamedTuple):
    """A large file that `write` has left for its caller to read."""

    path: str
    status: os.stat_result
    places: list[tuple[IO[bytes], int]]  # of its hash, in the tree and in the stamps

    @property
    def has_changed(self) -> bool:
        return _stamp(os.stat(self.path)) != _stamp(self.status)

    def set_hash(self, sha256: str) -> None:
        for file, offset in self.places:
            file.seek(offset)
            file.write(sha256.encode())


def write(
    root: str, found: Iterable[Found], earlier: IO[bytes], stamps: IO[bytes], tree: IO[bytes], most_unhashed: int = 0
) -> list[Unhashed]:
    """Writes the tree and the stamps of what was `found`, which is sorted as a tree is.

    It leaves up to `most_unhashed` large files unread, and returns them. The caller must set their hashes.
    """
    known = _stamped(earlier)
    now = time.time_ns()
    unhashed: list[Unhashed] = []
    known_path = known_stamp = known_record = b""
    for path, status in found:
        stamp = _stamp(status)
        changed_at = status.st_ctime_ns
        is_settled = now - changed_at > (_CLOCK_STEP if changed_at % 10**9 else _CLOCK_STEP_OF_WHOLE_SECONDS)
        while known_path < path:
            known_path, known_stamp, known_record = next(known, (path, b"", b""))
        if known_stamp == stamp and known_path == path:
            record = known_record
        elif status.st_size >= trees.LARGE_FILE and stat.S_ISREG(status.st_mode) and len(unhashed) < most_unhashed:
            record = trees.Entry(path, stat.S_IFREG | status.st_mode & 0o777, status.st_size, _NO_HASH).record()
            start = record.index(_NO_HASH.encode())
            in_stamps = [(stamps, stamps.tell() + len(stamp) + 1 + start)] if is_settled else []
            places = [(tree, tree.tell() + start), *in_stamps]
            unhashed.append(Unhashed(os.path.join(root, os.fsdecode(path)), status, places))
        else:
            record = trees.entry_of(root, path, status).record()
        tree.write(record)
        if is_settled:
            stamps.write(b"%b %b" % (stamp, record))
    return unhashed


def _stamp(status: os.stat_result) -> bytes:
    return b"%x-%x-%x-%x" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _stamped(stamps: IO[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each path, with its stamp and its record. Stamps only save time, so damaged ones are passed over."""
    with suppress(trees.Damaged, ValueError):
        for line in trees.records(stamps):
            stamp, _, _, _, path = line.split(b" ", 4)
            yield path, stamp, line[len(stamp) + 1 :] + b"\0"


def walk_files(paths: Iterable[str]) -> Iterator[Found]:
    """Files by their absolute paths, with the directories above them, for a tree of `/`. Links are followed."""
    directory = b""
    for path in sorted({os.fsencode(path).lstrip(b"/") for path in paths}):
        while not path.startswith(directory):
            directory = directory[: directory.rfind(b"/", 0, -1) + 1]
        while end := path.find(b"/", len(directory)) + 1:
            yield (directory := path[:end]), os.stat(b"/" + directory)
        yield path, os.stat(b"/" + path)


def walk_directory(root: str, left_out: Collection[str]) -> Iterator[Found]:
    """Walks `root` without `left_out`, `.git`, and what `.gitignore` and `.batchignore` ignore. Give real paths."""
    top = os.path.join(root, "")
    named = {os.fsencode(path.removeprefix(top)) for path in left_out if path.startswith(top)}
    above = [(b"", [*_rules_above(root), *_rules_in(root)])]  # the directories that are open, with the rules in each

    def keeps(path: bytes) -> bool:
        while not path.startswith(above[-1][0]):
            above.pop()
        rules, name = above[-1][1], path.rstrip(b"/")
        if name in named or ((b".git" in path or b".batch" in path) and _NEVER_KEPT.search(path)):
            return False
        if rules and _is_ignored(top + os.fsdecode(name), name != path, rules):
            return False
        if name != path:
            above.append((path, [*rules, *_rules_in(top + os.fsdecode(name))]))
        return True

    return trees.walk(root, keeps)


class _Rules(NamedTuple):
    """The patterns of one `.gitignore` or `.batchignore`."""

    directory: str
    patterns: list[tuple[re.Pattern[str], bool]]  # each with whether it ignores a path, or brings it back
    any_pattern: re.Pattern[str]  # Most paths match none, and trying each would take longer than all else.

    @classmethod
    def parse(cls, directory: str, text: str) -> Self:
        from pathspec import GitIgnoreSpec  # Slow to load, and many directories have no rules.

        patterns = []
        for line in filter(None, map(_marked, text.split("\n"))):
            with suppress(ValueError, re.error):  # Git skips an invalid line.
                for parsed in GitIgnoreSpec.from_lines([line]).patterns:
                    if parsed.regex:
                        patterns.append((re.compile(_without_backtracking(parsed.regex.pattern)), bool(parsed.include)))
        regexes = (_NAMED_GROUP.sub("(?:", regex.pattern) for regex, _ in patterns)
        return cls(os.path.join(directory, ""), patterns, re.compile("|".join(regexes)))


def _without_backtracking(regex: str) -> str:
    """Makes each wildcard that another of its kind follows stop at its first match. The regex matches the same paths.

    Otherwise a pattern such as `*a*a*a*a*a*a*a*b` takes hours on a long name, and no other thread runs meanwhile.
    """
    regex = _STAR_BEFORE_STAR.sub(r"(?>[^/]*?\1)", regex)
    return _ANY_DEPTH_BEFORE_ANOTHER.sub(r"(?>(?:/.+?)??\1(?=/))", regex)


def _is_ignored(path: str, is_directory: bool, rules: list[_Rules]) -> bool:
    """The last pattern that matches the path decides, in the nearest file of rules that has one."""
    path += _DIRECTORY if is_directory else _FILE
    for directory, patterns, any_pattern in reversed(rules):
        below = path[len(directory) :]
        if any_pattern.search(below):
            for regex, ignores in reversed(patterns):
                if regex.search(below):
                    return ignores
    return False


def _rules_above(root: str) -> list[_Rules]:
    """The rules of the directories above `root` in its Git repository, unless they ignore `root` itself."""
    lineage = [Path(root), *Path(root).parents]
    if (top := next((path for path in lineage if (path / ".git").exists()), None)) is None:
        return []
    rules = _rules_in(str(top), [".git/info/exclude"])
    for path in reversed(lineage[: lineage.index(top)]):
        rules += _rules_in(str(path.parent))
        if _is_ignored(str(path), True, rules):
            return []
    return rules


def _rules_in(directory: str, names: Iterable[str] = _RULE_FILES) -> list[_Rules]:
    rules = []
    for file in filter(os.path.isfile, (os.path.join(directory, name) for name in names)):
        if os.path.getsize(file) > _LARGEST_RULES:  # With only some of its rules, files that it ignores would travel.
            raise OSError(errno.EFBIG, f"it is larger than {units.size(_LARGEST_RULES)}", file)
        with open(file, encoding="utf-8-sig", errors="surrogateescape") as text:
            rules.append(_Rules.parse(directory, text.read(_LARGEST_RULES)))
    return rules


def _marked(line: str) -> str | None:
    """The line's pattern, ending in _FILE or _DIRECTORY. None for a line that Git would skip."""
    stripped = line.rstrip(" ")
    line = line[: len(stripped) + stripped.endswith("\\")]
    pattern = line.removesuffix("/")
    has_unclosed_bracket = _OPENING_BRACKET.search(pattern, pattern.rfind("]") + 1)
    if pattern in ("", "!") or pattern.endswith("\\") or has_unclosed_bracket:
        return None
    if pattern.endswith("/**"):
        pattern += "/*"
    return pattern + (_DIRECTORY if line.endswith("/") else f"[{_FILE}{_DIRECTORY}]")


def problem_with(error: OSError) -> str:
    """Why a snapshot could not be taken, and what to do."""
    advice = "Shorten it." if error.errno == errno.EFBIG else "Add it to .batchignore, or submit again."
    return f"cannot read {quoted(os.fsdecode(error.filename or 'a file'))}: {error.strerror or error}. {advice}"
