"""What the benchmarks share: servers that stop again, and ratios with their spread."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from batchctl.client.autostart import is_answering
from batchctl.home import Home


@dataclass(frozen=True)
class Server:
    address: str
    home: Path
    pid: int
    env: dict[str, str]


@contextmanager
def batchctl_server(*options: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory, "home")
        env = {**os.environ, "BATCHCTL_HOME": str(home)}
        env.pop("BATCHCTL_SERVER", None)
        command = [sys.executable, "-m", "batchctl"]
        with subprocess.Popen(
            [*command, "serve", "--listen", "127.0.0.1:0", *options], env=env, stderr=subprocess.DEVNULL
        ) as process:
            try:
                while not is_answering(Home(home)):
                    if process.poll() is not None:
                        sys.exit("error: the server did not start.")
                    time.sleep(0.05)
                address = subprocess.check_output([*command, "address"], env=env, text=True).strip()
                yield Server(address, home, process.pid, env)
                subprocess.run([*command, "stop", "--kill"], env=env, check=True)
            finally:
                process.terminate()


def print_machine() -> None:
    print(f"{len(os.sched_getaffinity(0))} CPUs, Linux {platform.release()}, Python {platform.python_version()}")


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
