"""Who has which blob, what holds it, and the outputs that are stored as blobs. Each write is one short transaction.

A blob stays while a job names it in `list_uses`, or something holds it in `blob_holds`: a tree holds its files, and a
job its outputs and its artifacts. Whoever lets go of a blob sets its `check_at`, so finding unused ones needs no scan.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Insert,
    bindparam,
    delete,
    exists,
    func,
    insert,
    literal_column,
    select,
    update,
)
from sqlalchemy.dialects import sqlite

from batchctl.core.model.records import AttemptId
from batchctl.store import prepared
from batchctl.store.connections import ReadConnections
from batchctl.store.prepared import Query
from batchctl.store.tables import blob_holds, blobs, jobs, list_uses, outputs
from batchctl.trees import LARGE_FILE

_Item = TypeVar("_Item")
_ARTIFACTS = "artifacts "
STEP = 2000  # rows in one transaction, or in one page

_OWNER_OF_JOB = jobs.c.user + func.coalesce(":" + jobs.c.os_user, "")
_IS_USED = exists().where(blob_holds.c.hash == blobs.c.hash, blob_holds.c.owner == blobs.c.owner) | exists().where(
    list_uses.c.hash == blobs.c.hash, list_uses.c.job_id == jobs.c.id, blobs.c.owner == _OWNER_OF_JOB
)


def owner_key(user: str, os_user: str | None) -> str:
    """Both names identify an owner, since a token may have the name of an OS user."""
    return user if os_user is None else f"{user}:{os_user}"


def artifacts_of(job_id: int) -> str:
    """The name of the holder of a job's artifacts. A tree's name as a holder is its hash."""
    return f"{_ARTIFACTS}{job_id}"


def outputs_of(job_id: int) -> str:
    """The name of the holder of a job's outputs."""
    return f"outputs {job_id}"


def calls_of(job_id: int) -> str:
    """The name of the holder of an executor's arguments and results. The job is that of its workers."""
    return f"calls {job_id}"


def in_steps(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """As many at a time as one transaction should take."""
    rest = iter(items)
    while step := list(islice(rest, STEP)):
        yield step


class TreeState(IntEnum):
    UNREAD = 0  # as is every blob that is no tree
    HOLDS_ITS_FILES = 1
    COMPLETE = 2  # Its owner has all of them.


class Blob(NamedTuple):
    owner: str
    hash: str
    size: int
    tree_state: int


class Output(NamedTuple):
    """One entry of the tree that an attempt has written. `path` lies below the job's output directory."""

    job_id: int
    task_index: int
    attempt: int
    task_output: bytes  # the path that the task had as BATCH_OUTPUT, below the output directory
    part_count: int  # how many entries the task has in the directory of that path
    path: bytes
    mode: int
    size: int
    content: str  # as in `trees.Entry`

    @property
    def attempt_id(self) -> AttemptId:
        return AttemptId(self.job_id, self.task_index, self.attempt)


# These run for each file that is sent or read. A statement that is built anew keeps its values in reference cycles, so
# those of a large upload would pile up until the garbage collector runs.
_A_BLOB = Query(
    select(*blobs.c[Blob._fields]).where(blobs.c.owner == bindparam("owner"), blobs.c.hash == bindparam("hash"))
)
_IS_ITS_HOLD = blob_holds.c.holder == bindparam("holder")
_ITS_OWNER = select(blob_holds.c.owner).where(_IS_ITS_HOLD).limit(literal_column("1")).correlate(None).scalar_subquery()
_A_HOLD = Query(
    select(blob_holds.c.hash).where(
        _IS_ITS_HOLD, blob_holds.c.owner == _ITS_OWNER, blob_holds.c.hash == bindparam("hash")
    )
)
_ADD = sqlite.insert(blobs).on_conflict_do_update(
    index_elements=["hash", "owner"], set_={"check_at": literal_column("excluded.check_at")}
)
_HOLD = insert(blob_holds).prefix_with("OR IGNORE")
_ADD_OUTPUT = insert(outputs).prefix_with("OR IGNORE")
_OUTPUTS_AFTER = Query(
    select(outputs.c.id, *outputs.c[Output._fields])
    .where(outputs.c.job_id == bindparam("job_id"), outputs.c.id > bindparam("id"))
    .order_by(outputs.c.id)
    .limit(literal_column("200"))  # A path can take 4 KiB, and a page is one message.
)


class BlobTables:
    def __init__(self, connection: Connection, connections: ReadConnections) -> None:
        self._begin = connection.begin
        self._run = connection.execute
        self._driver = prepared.driver_of(connection)
        self._all = connections.all
        self._number = connections.number

    def find(self, owner: str, hashes: Collection[str]) -> dict[str, Blob]:
        return {row.hash: Blob(*row) for digest in hashes for row in self._all(_A_BLOB, owner=owner, hash=digest)}

    def bytes_of(self, owner: str) -> int:
        return self._number(select(func.sum(blobs.c.size)).where(blobs.c.owner == owner))

    def of_sizes(self, owner: str, sizes: Collection[int]) -> dict[str, int]:
        """The owner's large blobs that have one of those sizes, by hash."""
        is_large = blobs.c.size >= literal_column(str(LARGE_FILE))  # SQLite uses a partial index only for a literal.
        query = select(*blobs.c["hash", "size"]).where(is_large, blobs.c.size.in_(sizes), blobs.c.owner == owner)
        return {row.hash: row.size for row in self._all(query)}

    def unowned(self, hashes: Collection[str]) -> set[str]:
        """Those of the hashes that have no row."""
        return {*hashes} - {row.hash for row in self._all(select(blobs.c.hash).where(blobs.c.hash.in_(hashes)))}

    def hashes_after(self, after: str) -> list[str]:
        page = select(blobs.c.hash).where(blobs.c.hash > after).order_by(blobs.c.hash).limit(STEP)
        return [row.hash for row in self._all(page)]

    def only_artifacts(self, hashes: Collection[str]) -> set[str]:
        """Those of the hashes that are held as artifacts, and that nothing else uses."""
        is_artifact = blob_holds.c.holder.startswith(_ARTIFACTS)
        held = select(blob_holds.c.hash).where(blob_holds.c.hash.in_(hashes)).group_by(blob_holds.c.hash)
        is_named = exists().where(list_uses.c.hash == blob_holds.c.hash)
        return {row.hash for row in self._all(held.where(~is_named).having(func.min(is_artifact) == 1))}

    def missing_files(self, owner: str, tree: str, after: str) -> list[str]:
        """A page of those that the tree holds and its owner lacks."""
        page = _missing(owner, tree).where(blob_holds.c.hash > after).order_by(blob_holds.c.hash).limit(STEP)
        return [row.hash for row in self._all(page)]

    def missing_bytes(self, owner: str, tree: str) -> int:
        return self._number(_missing(owner, tree).with_only_columns(func.total(blob_holds.c.size)))

    def holds(self, holder: str, digest: str) -> bool:
        """The holder must be one of a job's, as all its blobs then have one owner."""
        return bool(self._all(_A_HOLD, holder=holder, hash=digest))

    def holding(self, holders: Collection[str]) -> list[str]:
        """Those of the holders that hold anything."""
        query = select(blob_holds.c.holder).where(blob_holds.c.holder.in_(holders)).distinct()
        return [row.holder for row in self._all(query)]

    def bytes_held(self, holder: str) -> int:
        return self._number(select(func.sum(blob_holds.c.size)).where(blob_holds.c.holder == holder))

    def next_check(self) -> float | None:
        first: float | None = self._all(select(func.min(blobs.c.check_at)).where(blobs.c.check_at.is_not(None)))[0][0]
        return first

    def due(self, now: float) -> list[tuple[Blob, bool]]:
        """A page of the blobs that are due to be checked, each with whether anything uses it."""
        query = select(*blobs.c[Blob._fields], _IS_USED).where(blobs.c.check_at <= now).limit(STEP)
        return [(Blob(*row[:-1]), row[-1]) for row in self._all(query)]

    def outputs_after(self, job_id: int, sequence: int) -> list[tuple[int, Output]]:
        rows = self._all(_OUTPUTS_AFTER, job_id=job_id, id=sequence)
        return [(row.id, Output(*row[1:])) for row in rows]

    def outputs_at(self, job_id: int, paths: Collection[bytes]) -> list[Output]:
        query = select(*outputs.c[Output._fields]).where(outputs.c.job_id == job_id, outputs.c.path.in_(paths))
        return [Output(*row) for row in self._all(query)]

    def with_outputs(self, job_ids: Collection[int]) -> list[int]:
        query = select(outputs.c.job_id).where(outputs.c.job_id.in_(job_ids)).distinct()
        return [row.job_id for row in self._all(query)]

    def add(self, owner: str, sizes: Mapping[str, int], check_at: float, holder: str | None) -> None:
        rows = [(owner, digest, size, check_at) for digest, size in sizes.items()]
        with self._begin():
            self._insert(_ADD, ("owner", "hash", "size", "check_at"), rows)
            if holder:
                self._hold(owner, holder, sizes)

    def hold(self, owner: str, holder: str, sizes: Mapping[str, int]) -> None:
        with self._begin():
            self._hold(owner, holder, sizes)

    def release(self, holder: str, owner: str | None) -> bool:
        """Lets go of some that the holder holds. Returns whether it should be called again."""
        held = blob_holds.c.holder == holder
        if owner is not None:
            held &= blob_holds.c.owner == owner
        with self._begin():
            rows = self._run(select(*blob_holds.c["owner", "hash"]).where(held).limit(STEP)).all()
            hashes = [row.hash for row in rows]
            self._run(delete(blob_holds).where(held, blob_holds.c.hash.in_(hashes)))
            for one in {row.owner for row in rows}:
                self._run(update(blobs).where(_these(one, hashes)).values(check_at=0))
        return len(rows) == STEP

    def let_go(self, owner: str, holder: str, hashes: Collection[str]) -> None:
        with self._begin():
            self._run(delete(blob_holds).where(blob_holds.c.holder == holder, blob_holds.c.hash.in_(hashes)))
            self._run(update(blobs).where(_these(owner, hashes)).values(check_at=0))

    def check_soon(self, hashes: Collection[str]) -> None:
        """Marks them for every owner."""
        with self._begin():
            self._run(update(blobs).where(blobs.c.hash.in_(hashes)).values(check_at=0))

    def change(self, owner: str, hashes: Collection[str], **values: float | None) -> None:
        with self._begin():
            self._run(update(blobs).where(_these(owner, hashes)).values(values))

    def remove(self, owner: str, hashes: Collection[str]) -> None:
        with self._begin():
            self._run(delete(blobs).where(_these(owner, hashes)))

    def forget_damaged(self, hashes: Collection[str]) -> None:
        """They are then missing for everybody, also in their trees, so that the next upload sends them again."""
        is_its_tree = blobs.c.hash.in_(select(blob_holds.c.holder).where(blob_holds.c.hash.in_(hashes)))
        with self._begin():
            self._run(delete(blobs).where(blobs.c.hash.in_(hashes)))
            self._run(update(blobs).where(is_its_tree).values(tree_state=TreeState.UNREAD))

    def add_outputs(self, entries: Sequence[Output]) -> None:
        with self._begin():
            self._insert(_ADD_OUTPUT, Output._fields, entries)

    def remove_outputs(self, job_id: int) -> bool:
        """Returns whether it should be called again."""
        some = select(outputs.c.id).where(outputs.c.job_id == job_id).limit(STEP)
        with self._begin():
            return self._run(delete(outputs).where(outputs.c.id.in_(some))).rowcount == STEP

    def _hold(self, owner: str, holder: str, sizes: Mapping[str, int]) -> None:
        rows = [(owner, holder, digest, size) for digest, size in sizes.items()]
        self._insert(_HOLD, ("owner", "holder", "hash", "size"), rows)

    def _insert(self, statement: Insert, names: tuple[str, ...], rows: Sequence[prepared.Row]) -> None:
        prepared.write(self._driver, statement, names, rows)


def _these(owner: str, hashes: Iterable[str]) -> ColumnElement[bool]:
    return (blobs.c.owner == owner) & blobs.c.hash.in_(list(hashes))


def _missing(owner: str, tree: str) -> Any:
    is_there = exists().where(blobs.c.hash == blob_holds.c.hash, blobs.c.owner == owner)
    return select(blob_holds.c.hash).where(blob_holds.c.holder == tree, blob_holds.c.owner == owner, ~is_there)
