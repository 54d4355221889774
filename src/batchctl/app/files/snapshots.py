"""Prepares the files of a new job: pins the trees that were uploaded, and on Ray snapshots its working directory."""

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

from msgspec.structs import replace

from batchctl import os_users, snapshots, trees, units
from batchctl.app.cancellation import wait_and_postpone_cancellation
from batchctl.app.config.settings import Settings
from batchctl.app.files.blobs import Blobs, owner_of, pieces_of
from batchctl.app.principals import account_of
from batchctl.core.model.principal import Owned
from batchctl.errors import Invalid, quoted
from batchctl.home import Home
from batchctl.runner.files import lies_in
from batchctl.spec.spec import JobSpec, Lists
from batchctl.store.lists import CHUNK_LENGTH, unpack
from batchctl.store.reader import Reader

_ENTRY_SIZE = 512  # Added to each file's size, so that empty files count against the limits too.
# Inputs in the working directory that take more than this together are left out, and go to the nodes one by one.
_MOST_BYTES_OF_INPUTS = 1024 * 1024


class Snapshots:
    def __init__(self, home: Home, settings: Settings, blobs: Blobs, reader: Reader) -> None:
        self._is_on_ray = bool(settings.ray_address)  # The server's own Ray has only this machine.
        if self._is_on_ray:
            import pathspec  # noqa: F401  `_scan` needs it as another user, who may be unable to read Python's files.
        self._reader = reader
        self._home = str(home.path)
        self._blobs = blobs
        # These are never copied. The home is among them because it holds everybody's secrets.
        self._shared_paths = [*settings.shared_paths, self._home]
        self._most_bytes = settings.max_snapshot_size
        # The next job often has the same directory. With its stamps, unchanged files need not be hashed again.
        self._last_directory = ("", "")  # its owner and its path
        self._last_stamps = b""

    async def add_to(self, spec: JobSpec, lists: Lists, owned: Owned, pins: AsyncExitStack) -> JobSpec:
        """Returns the spec with the hash of its snapshot, if it needs one. Its trees are kept until `pins` closes.

        A caller that hangs up during the snapshot is cancelled only when `pins` closes, so its job is still made.
        Otherwise a directory that takes longer to read than the call's deadline could never be submitted.
        """
        if spec.workdir_tree:
            await pins.enter_async_context(self._blobs.pinned(owner_of(owned), spec.workdir_tree, "workdir_tree"))
        if spec.input_tree:
            await pins.enter_async_context(self._blobs.pinned(owner_of(owned), spec.input_tree, "input_tree"))
        if not self._is_needed_by(spec):
            return spec
        taking = asyncio.create_task(self.take(spec, lists, owned, pins))
        await wait_and_postpone_cancellation(taking, until=pins)
        tree_hash = taking.result()
        return replace(spec, snapshot=tree_hash) if tree_hash else spec

    def _is_needed_by(self, spec: JobSpec) -> bool:
        return self._is_on_ray and bool(spec.workdir) and not spec.workdir_tree and not spec.policy.pool

    async def take(self, spec: JobSpec, lists: Lists, owned: Owned, pins: AsyncExitStack) -> str | None:
        """Stores and pins the working directory as a tree, and returns its hash. None if the nodes use their own."""
        if not self._is_needed_by(spec):
            return None
        os_user, owner = owned.os_user, owner_of(owned)
        account = account_of(os_user)
        workdir = account.resolve(spec.workdir)
        root = await os_users.call_as(os_user, _path_to_copy, workdir, self._shared_paths)
        if not root:
            return None
        left_out = [self._home]
        if spec.output_dir:
            left_out.append(account.resolve(spec.output_dir, workdir))
        inputs = await asyncio.to_thread(lambda: [path for path in self._inputs(spec, lists) if lies_in(workdir, path)])
        earlier = self._last_stamps if self._last_directory == (owner, root) else b""
        try:
            stamps, tree = await os_users.call_as(os_user, _scan, workdir, left_out, inputs, earlier, self._most_bytes)
            self._last_directory = owner, root
            self._last_stamps = stamps
            tree_hash = hashlib.sha256(tree).hexdigest()
            # The tree comes first, since the blob store reads it to find which of its files are missing.
            if await self._missing(owner, tree_hash) == {tree_hash}:
                await self._store(owner, {tree_hash: tree})
            if missing := await self._missing(owner, tree_hash):
                await self._store(owner, await os_users.call_as(os_user, _read_files, root, tree, missing))
        except OSError as error:
            raise Invalid("workdir", snapshots.problem_with(error)) from error
        await pins.enter_async_context(self._blobs.pinned(owner, tree_hash, "workdir"))
        return tree_hash

    async def convert(self, owner: str, archive: bytes) -> str:
        """Stores a snapshot of format 1, which is a tar file, as a tree. Returns the tree's hash."""
        tree, contents = await asyncio.to_thread(_from_archive, archive)
        tree_hash = hashlib.sha256(tree).hexdigest()
        await self._store(owner, contents | {tree_hash: tree})
        return tree_hash

    def _inputs(self, spec: JobSpec, lists: Lists) -> Iterator[str]:
        """The job's inputs, from `lists`, or for a retry from the store. Call it off the event loop."""
        if spec.inputs and spec.inputs in lists:
            for packed in lists[spec.inputs]:
                yield from unpack(packed)
        elif spec.inputs:
            length = spec.sweep.entries if spec.sweep else spec.policy.task_count
            for number in range(math.ceil(length / CHUNK_LENGTH)):
                yield from self._reader.list_chunk(spec.inputs, number) or ()

    async def _missing(self, owner: str, tree_hash: str) -> set[str]:
        return {digest async for page in self._blobs.missing(owner, [], [tree_hash]) for digest in page}

    async def _store(self, owner: str, contents: dict[str, bytes]) -> None:
        pieces = (piece for digest, data in contents.items() for piece in pieces_of(digest, len(data), [data]))
        await self._blobs.write_from(owner, pieces)


def _path_to_copy(workdir: str, shared_paths: list[str]) -> str:
    """The directory's real path. Empty if the server has no such directory, or shares it with the nodes."""
    real = Path(os.path.realpath(workdir))
    is_shared = any(real.is_relative_to(os.path.realpath(path)) for path in shared_paths)
    return str(real) if real.is_dir() and not is_shared else ""


def _scan(workdir: str, left_out: list[str], inputs: list[str], earlier: bytes, most: int) -> tuple[bytes, bytes]:
    """Lists and hashes the directory. Returns the new stamps, and the tree."""
    root = os.path.realpath(workdir)
    excluded = [os.path.realpath(path) for path in left_out]
    excluded += [root + path.removeprefix(workdir) for path in _inputs_to_leave_out(inputs)]
    found = _within_limit(root, snapshots.walk_directory(root, excluded), most)
    stamps, tree = io.BytesIO(), io.BytesIO()
    snapshots.write(root, found, io.BytesIO(earlier), stamps, tree)
    return stamps.getvalue(), tree.getvalue()


def _inputs_to_leave_out(inputs: list[str]) -> list[str]:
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


def _read_files(root: str, tree: bytes, digests: Collection[str]) -> dict[str, bytes]:
    """The contents of the tree's files that have these hashes, by hash."""
    contents = {}
    for entry in trees.read(io.BytesIO(tree)):
        if entry.is_file and entry.content in digests and entry.content not in contents:
            contents[entry.content] = b"".join(trees.pieces_of(os.path.join(root, entry.name), 0, entry.size))
    return contents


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
                digest = hashlib.sha256(data).hexdigest()
                contents[digest] = data
                entries.append(trees.Entry(path, stat.S_IFREG | member.mode, member.size, digest))
    return b"".join(entry.record() for entry in sorted(entries)), contents
