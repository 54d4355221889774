"""The runner's journal: what it began, and the results that no server has stored yet.

It is a header and then one JSON record a line. A record is written before the step that it announces, so
within one boot, an attempt that is not in the journal never started. Records are not synced one by one, as a
killed process loses none. After a reboot, which the header's boot id shows, only a missing mark proves anything: see
`runner.marks`.

A record that lacks a field reads as a torn one. So a field that is added later must be optional to `load`.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from batchctl import durable
from batchctl.runner.ipc import json_lines
from batchctl.runner.ipc.json_lines import encode
from batchctl.runner.processes import proc
from batchctl.runner.protocol import (
    VERSION,
    Acknowledge,
    AtBarrier,
    Ended,
    Printed,
    Probed,
    Progress,
    Pull,
    SetUp,
    Started,
)

_COMPACT_AT = 1024 * 1024
_LONGEST_LINE = 4 * 1024 * 1024  # The longest record, which acknowledges all that a runner can hold, has under half.
_ID = re.compile(r"-?\d{1,19}\.\d{1,19}\.\d{1,19}", re.ASCII)


class _Header(TypedDict):
    version: int
    boot_id: str
    has_marks: NotRequired[bool]


class Marked(TypedDict):
    type: Literal["marked"]
    ids: list[str]


class Unmarked(TypedDict):
    type: Literal["unmarked"]
    ids: list[str]


class Began(TypedDict):
    type: Literal["began"]
    id: str
    stamp: int  # see `proc.stamp_of`
    scratch: str | None  # the directory of its unfinished output
    partial: NotRequired[str]  # where that output is kept if the attempt is lost


class Spawned(TypedDict):
    type: Literal["spawned"]
    id: str
    pid: int
    time: float
    tick: int  # the process started no later than this, in the kernel's ticks since boot


Record = Marked | Unmarked | Began | Spawned | Pull | SetUp | Probed | AtBarrier | Printed | Ended | Acknowledge


@dataclass(slots=True)
class Entry:
    """What the journal holds of one attempt. Each field has the name of a type of record."""

    began: Began | None = None
    spawned: list[Spawned] = field(default_factory=list)
    pull: Pull | None = None
    set_up: SetUp | None = None
    probed: Probed | None = None  # the latest
    at_barrier: AtBarrier | None = None  # the latest that it has reached
    printed: list[Printed] = field(default_factory=list)
    ended: Ended | None = None

    @property
    def started(self) -> Started | None:
        if not self.spawned:
            return None
        first = self.spawned[0]
        return {"type": "started", "id": first["id"], "time": first["time"], "pid": first["pid"]}

    def reports(self) -> list[Progress]:
        candidates: list[Progress | None] = [self.started, *self._later]
        return [report for report in candidates if report]

    def records(self) -> list[Record]:
        candidates: list[Record | None] = [self.began, *self.spawned, *self._later]
        return [record for record in candidates if record]

    @property
    def _later(self) -> list[Pull | SetUp | Probed | AtBarrier | Printed | Ended | None]:
        return [self.pull, self.set_up, self.probed, self.at_barrier, *self.printed, self.ended]


@dataclass(frozen=True, slots=True)
class Contents:
    version: int
    boot_id: str | None
    entries: dict[str, Entry]
    marked: set[str] | None  # The attempts that may have begun without an entry. None if its runner wrote no marks.


def create(path: str) -> None:
    """Writes an empty journal. The caller syncs its directory."""
    os.close(_replace(path, []))


def _replace(path: str, records: list[Record]) -> int:
    """Writes the journal anew, and returns a descriptor to append with. Opening one afterwards could fail."""
    header = _Header(version=VERSION, boot_id=proc.boot_id(), has_marks=True)
    fd = os.open(f"{path}.new", os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        with open(fd, "ab", closefd=False) as file:
            file.writelines(map(encode, [header, *records]))
            durable.flush(file)
        os.replace(f"{path}.new", path)
    except OSError:
        os.close(fd)
        raise
    return fd


def load(path: str) -> Contents:
    """Reads what can be read. A journal that is missing or has no header belongs to no known boot."""
    version, boot_id, has_marks = VERSION, None, False
    entries: dict[str, Entry] = {}
    marked: set[str] = set()
    with suppress(FileNotFoundError), open(path, "rb") as file:
        while line := file.readline(_LONGEST_LINE):
            with suppress(ValueError, RecursionError):  # a record torn by a crash or a full disk
                record = json.loads(line)
                if json_lines.has_type(record, _Header):
                    version, boot_id, has_marks = record["version"], record["boot_id"], record.get("has_marks", False)
                elif json_lines.has_type(record, Record) and ("id" not in record or _ID.fullmatch(record["id"])):
                    _apply(entries, marked, record)
    return Contents(version, boot_id, entries, marked if has_marks else None)


def _apply(entries: dict[str, Entry], marked: set[str], record: Record) -> None:
    if record["type"] == "marked":
        marked.update(record["ids"])
    elif record["type"] == "unmarked":
        marked.difference_update(record["ids"])
    elif record["type"] == "acknowledge":
        marked.difference_update(record["ids"])
        for attempt_id in record["ids"]:
            entries.pop(attempt_id, None)
    else:
        entry = entries.get(record["id"]) or entries.setdefault(record["id"], Entry())
        if record["type"] == "spawned":
            entry.spawned.append(record)
        elif record["type"] == "printed":
            entry.printed.append(record)
        else:
            setattr(entry, record["type"], record)


class Journal:
    """Appends to a journal that `create` has made, and keeps its entries in memory.

    `announce` and `mark` write at once, before what they record may happen. `note` buffers what has happened already.
    """

    def __init__(self, path: str) -> None:
        self.entries: dict[str, Entry] = {}
        self.marked: set[str] = set()
        self.is_syncing = False  # Another thread is in `sync_written`, so the file must not be replaced.
        self._path = path
        self._is_directory_synced = True
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._written = 0
        self._compact_at = _COMPACT_AT
        self._has_acknowledged = False  # whether the file has records of acknowledged attempts
        self._on_erased: Callable[[], None] | None = None
        self._unwritten = bytearray()  # what has been noted since the last write that succeeded

    def announce(self, began: Began, spawned: Spawned | None = None) -> None:
        """Raises OSError unless the records are in the file: what they announce must then not happen."""
        self._write(encode(began) + encode(spawned) if spawned else encode(began))
        self.entries[began["id"]] = Entry(began, [spawned] if spawned else [])

    def mark(self, attempt_ids: list[str]) -> None:
        """Raises OSError unless the mark is in the file."""
        self._write(encode(Marked(type="marked", ids=attempt_ids)))
        self.marked.update(attempt_ids)

    def note(self, record: Record) -> bytes:
        """Records what has happened, and returns its line, which the next `flush` or `announce` writes."""
        _apply(self.entries, self.marked, record)
        self._unwritten += (line := encode(record))
        if record["type"] == "acknowledge" and record["ids"]:
            self._has_acknowledged = True
        return line

    def erase_acknowledged(self, on_erased: Callable[[], None]) -> None:
        """Makes the next `flush` rewrite the file without the acknowledged attempts and what they printed."""
        if self._has_acknowledged:
            self._compact_at, self._on_erased = -1, on_erased
        else:
            on_erased()

    def flush(self) -> None:
        """Writes the noted records. On a full disk they wait in memory, from where a server still gets them."""
        try:
            if self._unwritten:
                self._write(b"")
            if self._written > self._compact_at and not self.is_syncing:
                self._compact()
        except OSError:
            pass

    def sync(self) -> bool:
        """Flushes and syncs. Returns whether the file has all that a server will need."""
        self.flush()
        self.sync_written()
        return not (self._unwritten and self.entries)

    def sync_written(self) -> bool:
        """Syncs what is in the file, and returns whether that has succeeded. The thread of `marks` calls it too."""
        try:
            os.fsync(self._fd)
            if not self._is_directory_synced:
                durable.sync(os.path.dirname(self._path))
                self._is_directory_synced = True
        except OSError:
            return False
        return True

    def _write(self, announced: bytes) -> None:
        lines = b"\n" + self._unwritten + announced
        # The first newline parts them from a torn record. Without the last, they still read as whole.
        if (written := os.write(self._fd, lines)) < len(lines) - 1:
            # The first of them may be whole, and would announce what is now not going to happen.
            os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)
            raise OSError("the journal's disk is full")
        self._written += written
        self._unwritten.clear()

    def _compact(self) -> None:
        records = [record for entry in self.entries.values() for record in entry.records()]
        records.append(Marked(type="marked", ids=list(self.marked)))
        replaced, self._fd = self._fd, _replace(self._path, records)
        self._is_directory_synced = False
        os.close(replaced)
        self._written = os.fstat(self._fd).st_size
        self._compact_at = 2 * self._written + _COMPACT_AT
        self._has_acknowledged = False
        if on_erased := self._on_erased:
            self._on_erased = None
            on_erased()
