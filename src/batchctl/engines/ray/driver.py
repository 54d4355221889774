"""`python -m batchctl.engines.ray.driver PIPE_FD HANDOVER_FD DIRECTORY`: how a server talks to Ray.

At any error it reports the cause and exits. The server starts another, which recovers everything.
"""

import asyncio
import fcntl
import logging
import os
import re
import secrets
import shutil
import socket
import sys
import traceback
from collections.abc import AsyncIterator
from importlib import import_module
from pathlib import Path
from typing import Any

import ray

import batchctl
from batchctl import durable
from batchctl.core.model.cluster import Cluster
from batchctl.engines.ray import heads, pipe
from batchctl.engines.ray.coordinator import Coordinator

# With the top-level modules, all that `engines.ray.node` imports.
_SHIPPED_PACKAGES = ("buckets", "data", "runner", "engines")
_CLEANUP_TIMEOUT = 15.0
_JOIN_WARNING_DELAY = 20.0
_LONGEST_CAUSE = 400
_CHECK_ADDRESS = "Is that the address which `ray start --head` printed, and is this machine a node of its cluster?"


async def _run_driver(end: socket.socket, handover: socket.socket, directory: Path) -> None:
    server = await pipe.Pipe.over(end)
    messages = server.messages()
    setup: pipe.Setup = await anext(messages)
    opened: asyncio.Future[Coordinator] = asyncio.get_running_loop().create_future()
    listening = asyncio.create_task(_listen(messages, opened))
    working = asyncio.create_task(_run_coordinator(setup, directory, server, handover, opened))
    await asyncio.wait([listening, working], return_when=asyncio.FIRST_COMPLETED)
    first_to_end = working if working.done() else listening
    if error := first_to_end.exception():
        traceback.print_exception(error)
        server.send(Cluster(is_fixed=False, trouble=_describe(setup.address, error, opened.done())))
        await server.close()
    elif opened.done() or (heads.recorded_agents(directory) and not setup.expected):  # Idle agents must be removed.
        async with asyncio.timeout(_CLEANUP_TIMEOUT):
            either: list[asyncio.Future[Any]] = [opened, working]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if opened.done():
                await opened.result().close()


async def _listen(messages: AsyncIterator[pipe.ToDriver], opened: asyncio.Future[Coordinator]) -> None:
    """Carries out the server's messages, which wait until Ray is reached. Ends when the server does."""
    early: list[pipe.ToDriver] = []

    def catch_up(_: object = None) -> None:
        while early:
            opened.result().execute(early.pop(0))

    opened.add_done_callback(catch_up)
    async for message in messages:
        early.append(message)
        if opened.done():
            catch_up()


async def _run_coordinator(
    setup: pipe.Setup, directory: Path, server: pipe.Pipe, handover: socket.socket, opened: asyncio.Future[Coordinator]
) -> None:
    joining = asyncio.ensure_future(asyncio.to_thread(_connect, setup.address, directory))
    await asyncio.wait([joining], timeout=_JOIN_WARNING_DELAY)
    if not joining.done():  # Ray keeps trying for minutes.
        server.send(Cluster(is_fixed=False, trouble=f"cannot join Ray at {setup.address} so far. {_CHECK_ADDRESS}"))
    coordinator = Coordinator(setup, await joining, server)
    await coordinator.open(handover)
    opened.set_result(coordinator)
    await coordinator.failure


def _connect(address: str, directory: Path) -> str:
    """Returns the namespace in which this home's actors are."""
    # The driver of a server that was killed may still be cleaning up.
    fcntl.flock(os.open(directory / "driver.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    namespace = _namespace(directory / "namespace")
    ray.init(
        address,
        namespace=namespace,
        runtime_env={"py_modules": [_pack(directory / "shipped"), import_module("pynvml").__file__]},
        log_to_driver=False,
        logging_level=logging.WARNING,
    )
    return namespace


def _namespace(file: Path) -> str:
    """Each home has its own, so two servers on one cluster never see each other's actors."""
    if not file.exists():
        unfinished = file.with_suffix(".new")
        durable.write(unfinished, f"batchctl-{secrets.token_hex(6)}".encode())
        durable.rename(unfinished, file)
        durable.sync(file.parent.parent)
    return file.read_text()


def _pack(directory: Path) -> str:
    """Copies the part of batchctl that Ray ships to the nodes, and returns the path of that package."""
    source, package = Path(batchctl.__file__).parent, directory / "batchctl"
    shutil.rmtree(directory, ignore_errors=True)
    package.mkdir(parents=True)
    for module in source.glob("*.py"):
        shutil.copy(module, package)
    for name in _SHIPPED_PACKAGES:
        shutil.copytree(source / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "worker_only/batchctl").mkdir(parents=True)  # see `node.workdirs`
    shutil.copy(source / "worker.py", package / "worker_only/batchctl")
    return str(package)


def _describe(address: str, error: BaseException, was_connected: bool) -> str:
    text = " ".join(str(error).split())
    cause = text[:_LONGEST_CAUSE] or type(error).__name__
    if len(versions := re.findall(r"Ray: (\S+) Python: (\S+)", text)) == 2:
        theirs, ours = (f"Ray {version} on Python {python}" for version, python in versions)
        return f"the cluster at {address} has another version, {theirs}, and the server has {ours}. Make them the same"
    if "InvalidAuthToken" in cause:
        return f"Ray at {address} wants another token. Put what `ray get-auth-token` prints there in ray_token_file"
    return f"{'lost' if was_connected else 'cannot join'} Ray at {address} ({cause})"


async def _main() -> None:
    try:
        end, handover = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:3])
        await _run_driver(end, handover, Path(sys.argv[3]))
    finally:
        sys.stderr.flush()
        os._exit(0)  # Threads may be stuck in calls to a head that is gone.


if __name__ == "__main__":
    asyncio.run(_main())
