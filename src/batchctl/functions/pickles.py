"""Pickles what travels between a client and its workers, and refers to it by a short text.

The reference of a small pickle is that pickle in Base64. A large one is cut into blobs, and its reference is
`@SIZE,HASH,HASH...`. Each blob ends in a salt, so that nobody else has it and its sender alone can release it.
"""

import base64
import functools
import hashlib
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakSet

import cloudpickle

SALT_SIZE = 16
LARGEST_INLINE = 32 * 1024  # A task's result can have 64 KiB.
_PIECE_SIZE = 4 * 1024 * 1024 - SALT_SIZE  # A worker can move 4 MiB in one request.
_LARGEST = 3 * 1024**3  # The reference of a larger one would not fit in a result.
_MARSHAL_VERSION = 2  # With a later one, equal code can give different bytes, and a worker would load it again.
_FROM_CLIENT: WeakSet[type] = WeakSet()  # in a worker: its copies of the classes of the client's script


class Piece(NamedTuple):
    """One blob of a large pickle."""

    sha256: str
    data: memoryview
    salt: bytes

    @property
    def size(self) -> int:
        return len(self.data) + SALT_SIZE

    def content(self) -> bytes:
        return b"".join((self.data, self.salt))


class Packed(NamedTuple):
    """A pickle that is ready to travel: its reference, and the blobs that this names if it is large."""

    reference: str
    pieces: tuple[Piece, ...] = ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    classes: tuple[object, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value, _MARSHAL_VERSION),)
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            # Pickle would send only its name, which a worker does not have.
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        if isinstance(value, type) and value.__module__ == "__main__":
            # Sent back by value, it would replace the methods of the client's own class with copies.
            if value in _FROM_CLIENT:
                return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
            if getattr(sys.modules["__main__"], value.__qualname__, None) is value:
                self.classes += (value,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    """Pickles a value. If it uses the script's globals or classes, a second pickle names them for the worker."""
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dump(value)
    # cloudpickle gives the functions of one module a new dictionary of globals, which is this one.
    namespace = pickler.globals_ref.get(id(vars(sys.modules["__main__"])))
    if namespace is not None or pickler.classes:
        pickler.dump(({} if namespace is None else namespace, pickler.classes))
    return file.getvalue()


def loads_in_worker(data: bytes) -> tuple[Any, dict[str, Any]]:
    """Also returns the globals of the functions in it that come from the client's script."""
    unpickler = pickle.Unpickler(file := io.BytesIO(data))
    value = unpickler.load()
    namespace, classes = unpickler.load() if file.tell() < len(data) else ({}, ())
    _FROM_CLIENT.update(classes)
    return value, namespace


def pack(data: bytes, salt: bytes, largest_inline: int = LARGEST_INLINE) -> Packed:
    if len(data) <= largest_inline:
        return Packed(base64.b64encode(data).decode())
    if len(data) > _LARGEST:
        raise ValueError(f"a pickle of {len(data):,} bytes is above the limit of 3 GiB. Pass a file's path instead.")
    pieces = []
    for start in range(0, len(data), _PIECE_SIZE):
        checksum = hashlib.sha256(part := memoryview(data)[start : start + _PIECE_SIZE])
        checksum.update(salt)
        pieces.append(Piece(checksum.hexdigest(), part, salt))
    return Packed(",".join([f"@{len(data)}", *(piece.sha256 for piece in pieces)]), tuple(pieces))


def blobs_in(reference: str) -> Iterator[tuple[str, int]]:
    """Yields the hash and the size of each blob that the reference names."""
    if reference.startswith("@"):
        size, *digests = reference[1:].split(",")
        for number, digest in enumerate(digests):
            yield digest, min(_PIECE_SIZE, int(size) - number * _PIECE_SIZE) + SALT_SIZE


def unpack(reference: str, read_blob: Callable[[str, int], Iterable[bytes]]) -> bytes:
    if not reference.startswith("@"):
        return base64.b64decode(reference)
    file = io.BytesIO()
    for digest, size in blobs_in(reference):
        file.writelines(read_blob(digest, size))
        file.truncate(file.seek(-SALT_SIZE, io.SEEK_CUR))
    return file.getvalue()
