"""Sees to the trees of a new job: those that were uploaded, and on Ray the snapshot of its working directory."""

import asyncio
import hashlib
import io
import math
import os
import stat
import tarfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pathspec  # noqa: F401  `_take` needs it as another user, who may be unable to read Python's files.
from msgspec.structs import replace

from batchctl import os_users, snapshots, trees, units
from batchctl.app.access.principals import account_of
from batchctl.app.config.settings import Settings
from batchctl.app.files.blobs import Blobs, owner_of, pieces_of
from batchctl.core.principal import Owned
from batchctl.errors import Invalid, quoted
from batchctl.home import Home
from batchctl.runner.files import lies_in
from batchctl.spec.spec import JobSpec, Lists
from batchctl.store.lists import CHUNK_LENGTH, unpack
from batchctl.store.reader import Reader

_ENTRY_SIZE = 512  # so that empty files count too
# Inputs in the working directory that take more than this together are left out, and go to the nodes one by one.
_MOST_BYTES_OF_INPUTS = 1024 * 1024


class Snapshots:
    def __init__(self, home: Home, settings: Settings, blobs: Blobs, reader: Reader) -> None:
        self._is_on_ray = bool(settings.ray_address)  # The server's own Ray has only this machine.
        self._reader = reader
        self._home = str(home.path)
        self._blobs = blobs
        self._in_place = [*settings.shared_paths, self._home]  # The home holds everybody's secrets.
        self._most_bytes = settings.max_snapshot_size
        self._last: tuple[object, bytes] = None, b""  # the stamps of a directory, which the next job often has too

    def concerns(self, spec: JobSpec) -> bool:
        return self._is_on_ray or bool(spec.workdir_tree or spec.input_tree)

    async def add_to(self, spec: JobSpec, lists: Lists, owned: Owned, pins: AsyncExitStack) -> JobSpec:
        """The trees are pinned until `pins` closes. A directory that the server lacks is left to the nodes."""
        account, owner = account_of(owned.os_user), owner_of(owned)
        for field, uploaded in (("workdir_tree", spec.workdir_tree), ("input_tree", spec.input_tree)):
            if uploaded:
                await pins.enter_async_context(self._blobs.pinned(owner, uploaded, field))
        if not (self._is_on_ray and spec.workdir) or spec.policy.pool or spec.workdir_tree:
            return spec
        workdir = account.resolve(spec.workdir)
        if not (root := await os_users.call_as(owned.os_user, _unless_in_place, workdir, self._in_place)):
            return spec
        left_out = [self._home, *([account.resolve(spec.output_dir, workdir)] if spec.output_dir else [])]
        below = await asyncio.to_thread(lambda: [one for one in self._inputs(spec, lists) if lies_in(workdir, one)])
        earlier = self._last[1] if self._last[0] == (owner, root) else b""
        try:
            stamps, tree = await os_users.call_as(
                owned.os_user, _take, workdir, left_out, below, earlier, self._most_bytes
            )
            self._last = (owner, root), stamps
            top = hashlib.sha256(tree).hexdigest()
            if await self._missing(owner, top) == {top}:
                await self._blobs.write_from(owner, pieces_of(top, len(tree), [tree]))
            if missing := await self._missing(owner, top):
                await self._store(owner, await os_users.call_as(owned.os_user, _contents, root, tree, missing))
        except OSError as error:
            raise Invalid("workdir", snapshots.problem_with(error)) from error
        await pins.enter_async_context(self._blobs.pinned(owner, top, "workdir"))
        return replace(spec, snapshot=top)

    async def convert(self, owner: str, archive: bytes) -> str:
        """Stores a snapshot of format 1, which is a tar file, as a tree. Returns the tree's hash."""
        tree, contents = await asyncio.to_thread(_from_archive, archive)
        await self._store(owner, contents | {(top := hashlib.sha256(tree).hexdigest()): tree})
        return top

    def _inputs(self, spec: JobSpec, lists: Lists) -> Iterator[str]:
        """Those of a retry are in the store already. Blocks."""
        if spec.inputs and spec.inputs in lists:
            for packed in lists[spec.inputs]:
                yield from unpack(packed)
        elif spec.inputs:
            length = spec.sweep.entries if spec.sweep else spec.policy.task_count
            for number in range(math.ceil(length / CHUNK_LENGTH)):
                yield from self._reader.list_chunk(spec.inputs, number) or ()

    async def _missing(self, owner: str, top: str) -> set[str]:
        return {digest async for page in self._blobs.missing(owner, [], [top]) for digest in page}

    async def _store(self, owner: str, contents: dict[str, bytes]) -> None:
        pieces = (piece for digest, data in contents.items() for piece in pieces_of(digest, len(data), [data]))
        await self._blobs.write_from(owner, pieces)


def _unless_in_place(workdir: str, in_place: list[str]) -> str:
    """Its real path, if it travels."""
    real = Path(os.path.realpath(workdir))
    travels = real.is_dir() and not any(real.is_relative_to(os.path.realpath(path)) for path in in_place)
    return str(real) if travels else ""


def _take(workdir: str, left_out: list[str], inputs: list[str], earlier: bytes, most: int) -> tuple[bytes, bytes]:
    """Returns the stamps and the tree."""
    root, stamps, tree = os.path.realpath(workdir), io.BytesIO(), io.BytesIO()
    paths = [*map(os.path.realpath, left_out), *(root + path.removeprefix(workdir) for path in _if_large(inputs))]
    found = _within_limit(root, snapshots.of_directory(root, paths), most)
    snapshots.write(root, found, io.BytesIO(earlier), stamps, tree)
    return stamps.getvalue(), tree.getvalue()


def _if_large(inputs: list[str]) -> list[str]:
    sizes = {}
    for path in inputs:
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                sizes[path] = _ENTRY_SIZE + status.st_size
    return list(sizes) if sum(sizes.values()) > _MOST_BYTES_OF_INPUTS else []


def _within_limit(root: str, found: Iterable[trees.Found], most: int) -> Iterator[trees.Found]:
    size = 0
    for path, status in found:
        size += _ENTRY_SIZE + (status.st_size if stat.S_ISREG(status.st_mode) else 0)
        if size > most:
            raise Invalid(
                "workdir",
                f"{quoted(root)} travels to the nodes, and passes the limit of {units.size(most)} at "
                f"{quoted(os.fsdecode(path))}. Leave data out with .gitignore or .batchignore, or give a smaller "
                "--workdir. If the nodes share it, name it in the server's setting shared_paths. The setting "
                "max_snapshot_size raises the limit.",
                setting="max_snapshot_size",
            )
        yield path, status


def _contents(root: str, tree: bytes, digests: Collection[str]) -> dict[str, bytes]:
    entries = {one.content: one for one in trees.read(io.BytesIO(tree)) if one.is_file and one.content in digests}
    return {key: b"".join(trees.pieces_of(os.path.join(root, one.name), 0, one.size)) for key, one in entries.items()}


def _from_archive(packed: bytes) -> tuple[bytes, dict[str, bytes]]:
    entries, contents = [], {}
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            path = os.fsencode(member.name)
            if member.isdir():
                entries.append(trees.Entry(path + b"/", stat.S_IFDIR | member.mode, 0, ""))
            elif member.issym():
                entries.append(trees.Entry(path, stat.S_IFLNK | 0o777, 0, os.fsencode(member.linkname).hex()))
            elif file := archive.extractfile(member):
                data = file.read()
                contents[digest := hashlib.sha256(data).hexdigest()] = data
                entries.append(trees.Entry(path, stat.S_IFREG | member.mode, member.size, digest))
    return b"".join(entry.record() for entry in sorted(entries)), contents
