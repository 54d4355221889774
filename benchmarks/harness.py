"""What the benchmarks share: servers that stop again, and ratios with their spread."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class Server:
    address: str
    channel: grpc.Channel
    home: Path
    pid: int


@contextmanager
def batchctl_server(*options: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory, "home")
        env = {**os.environ, "BATCHCTL_HOME": str(home)}
        env.pop("BATCHCTL_SERVER", None)
        command = [sys.executable, "-m", "batchctl"]
        with subprocess.Popen(
            [*command, "serve", "--listen", "127.0.0.1:0", *options], env=env, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                while " serves " not in (announcement := process.stderr.readline()):
                    if " INFO " not in announcement:
                        sys.exit(announcement or "error: the server did not start.")
                address = announcement.split()[-1]
                with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                    yield Server(address, channel, home, process.pid)
            finally:
                # Also after a failure, as tasks and workers outlive their server.
                subprocess.run([*command, "stop", "--kill"], env=env, check=False)
                process.terminate()


def print_machine() -> None:
    print(f"{len(os.sched_getaffinity(0))} CPUs, Linux {platform.release()}, Python {platform.python_version()}")


def status_megabytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1000


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
