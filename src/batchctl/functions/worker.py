"""The program of an executor's workers. A task's input is the reference of a function, and that of its arguments."""

import copy
import ctypes
import hashlib
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from batchctl import worker
from batchctl.functions import NOT_INITIALIZED, RAISED, RETURNED, SETUP_VARIABLE, pickles
from batchctl.runner import protocol
from batchctl.runner.ipc import gateway


class _Blobs:
    """Reaches the server as the runner's transfers do, since a node may have no other way to it."""

    def __init__(self) -> None:
        self._path = self._attempt_id = ""

    def read(self, digest: str, size: int) -> list[bytes]:
        data = self._ask({"type": "read", "ranges": [(digest, 0, size)]})
        if hashlib.sha256(data).hexdigest() != digest:
            raise OSError(f"the blob {digest} does not match its checksum, so it is damaged on the server")
        return [data]

    def store(self, data: bytes) -> str:
        """Sends a pickle to the server if it is large, and returns its reference."""
        salt = os.urandom(pickles.SALT_SIZE) if len(data) > pickles.LARGEST_INLINE else b""
        reference, pieces = pickles.pack(data, salt)
        for piece in pieces:
            self._ask({"type": "store", "sha256": piece.sha256}, piece.content())
        return reference

    def _ask(self, request: dict[str, object], data: bytes = b"") -> bytes:
        if not self._path:
            with socket.socket(fileno=os.dup(protocol.WORKER_FD)) as runner:
                runner.setblocking(True)
                runner.sendall(b"transfers\n")
                attempt_id, [directory], _, _ = socket.recv_fds(runner, 1024, 1)
            os.set_inheritable(directory, False)
            self._path, self._attempt_id = f"/proc/self/fd/{directory}/{protocol.TRANSFERS}", attempt_id.decode()
        while True:
            try:
                reply, answer = gateway.exchange({**request, "id": self._attempt_id}, data, path=self._path)
            except OSError:  # The server may be restarting.
                time.sleep(gateway.RETRY_DELAY)
                continue
            if "error" in reply:
                raise OSError(f"cannot move a large argument or result: {reply['error']}")
            return answer


class _Worker:
    def __init__(self) -> None:
        self._blobs = _Blobs()
        self._own_globals: dict[str, Any] = {}
        self._cached = lru_cache(maxsize=8)(self._load)
        self._pid = os.getpid()

    def run(self) -> None:
        failure = None
        try:
            self._set_up()
        except BaseException as error:
            failure = self._blobs.store(_pickled(error))
        for task in worker.tasks():
            if failure:
                task.result = {NOT_INITIALIZED: failure}
                task.fail("its worker's initializer has failed")
                continue
            try:
                task.result = {RETURNED: self._blobs.store(pickles.dumps(self._call(*task.input.split())))}
            except BaseException as error:
                if os.getpid() != self._pid:  # A fork would answer for the call, and take the next ones.
                    raise
                task.fail(traceback.format_exception_only(error)[0])
                with suppress(OSError, ValueError):  # Then the client gets the message alone.
                    task.result = {RAISED: self._blobs.store(_pickled(error))}

    def _set_up(self) -> None:
        paths, modules, initializer = self._load(os.environ.pop(SETUP_VARIABLE))
        archive = ctypes.CDLL(None).memfd_create(b"modules", 1)  # conda's builds lack os.memfd_create. 1: MFD_CLOEXEC
        os.write(archive, modules)
        sys.path[:] = [*paths, *sys.path, f"/proc/{os.getpid()}/fd/{archive}"]
        (function, arguments), namespace = pickles.loads_in_worker(initializer)
        if function:
            function(*arguments)
        self._own_globals = namespace

    def _call(self, function_reference: str, arguments_reference: str) -> Any:
        function, arguments = self._function(function_reference), self._load(arguments_reference)
        if isinstance(arguments, list):  # a chunk of `map`
            result = [function(*one) for one in arguments]
        else:
            result = function(*arguments[0], **arguments[1])
        if os.getpid() != self._pid:
            sys.exit()
        return result

    def _function(self, reference: str) -> Any:
        """A function is reused, so what it puts in its globals lasts.

        The object of a method and the arguments of a `partial` are new for each call, as in a ProcessPoolExecutor.
        """
        if isinstance(function := self._cached(reference), FunctionType):
            return function
        try:
            return copy.deepcopy(function)
        except Exception:  # It holds something, such as a module, that only cloudpickle can copy.
            return self._load(reference)

    def _load(self, reference: str) -> Any:
        value, namespace = pickles.loads_in_worker(pickles.unpack(reference, self._blobs.read))
        namespace.update(self._own_globals)  # The client's `MODEL = None` must not replace what the initializer loaded.
        return value


def _pickled(error: BaseException) -> bytes:
    """Logs it, and pickles its traceback with two forms of it: whole, and as its class, arguments and attributes."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    with suppress(OSError, ValueError):
        print(text, end="", file=sys.stderr)
    arguments = tuple(one if _dumps_or_none(one) else repr(one) for one in error.args)
    attributes = {name: value for name, value in vars(error).items() if _dumps_or_none(value)}
    return pickle.dumps((text, _dumps_or_none(error), _dumps_or_none((type(error), arguments, attributes))))


def _dumps_or_none(value: object) -> bytes | None:
    with suppress(Exception):
        return pickles.dumps(value)
    return None


def main() -> None:
    # The client's copy of these modules is only a part of the package. A call that imports it must get the whole.
    del sys.path[0]
    for name in [name for name in sys.modules if name.partition(".")[0] == "batchctl"]:
        del sys.modules[name]
    _Worker().run()
