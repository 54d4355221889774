"""The server under test, and the handles by which faults get at it and at its runners."""

import json
import mmap
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from batchctl.home import Home
from batchctl.runner.processes import proc
from harness.cli import Cli
from harness.conditions import is_alive, pids_running, proc_file, until

_INJECTED = Path(__file__).with_name("injected")
_SQL = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
print(*(row[0] for row in database.execute(sys.argv[2])), flush=True)
sys.stdin.read()
"""


class Rig:
    def __init__(self, directory, disk, options=("--cpus", 8, "--gpus", 0), power=None):
        self.directory = directory
        self.disk = disk
        self.power = power
        self.load = None
        self.home = Home(disk.path / "home")
        self.outputs = directory / "outputs"  # for jobs' output directories
        self.disk_lock = threading.Lock()  # A power cut holds it while the home and the outputs are away.
        self.runs = directory / "runs"  # Each run of a task leaves an empty file here.
        self.output = []  # the lines of all servers so far
        self.server_pid = self.address = self._status = None
        self.log_harm = 0  # It rises as a fault that may cost log bytes starts, and again as it ends.
        self.cli = Cli(directory, self.home.path)
        self._control = directory / "control"
        for made in (self.runs, self.outputs, self._control / "armed", self._control / "fired"):
            made.mkdir(parents=True, exist_ok=True)
        with open(self._control / "clock", "w+b") as file:
            file.truncate(8)
            self._clock = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        unsynced = {"FAULTS_UNSYNCED": os.environ.get("FAULTS_UNSYNCED", "")}
        self._forker = self.cli.start(
            *("serve", "--listen", "127.0.0.1:0", "--web", "off", *options),
            under=disk.under,
            env={"PYTHONPATH": str(_INJECTED), "FAULTS_CONTROL": str(self._control), **unsynced},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def launch(self):
        """Starts a server, and does not wait until it serves."""
        self.server_pid = self.address = self._status = None
        os.write(self._forker.stdin.fileno(), b".")
        until(lambda: self.server_pid or self._forker.poll() is not None)
        assert self.server_pid, "the server could not be loaded"

    def wait_until_serving(self):
        until(lambda: self.address or self.has_ended)
        assert not self.has_ended, f"the server has died: {self.output[-2]}"

    def kill_server(self):
        assert self._end_server(signal.SIGKILL) == signal.SIGKILL, "the server had left by itself"

    def stop(self):
        assert self._end_server(signal.SIGTERM) == 0

    @property
    def has_ended(self):
        return self._status is not None

    @property
    def pids(self):
        """The server, and all that it or an earlier one has started."""
        return [process.pid for process in proc.trees([self._forker.pid]) if process.pid != self._forker.pid]

    @property
    def runner_pids(self):
        return self.cli.runner_pids

    @property
    def runner_output(self):
        return "".join(log.read_text(errors="replace") for log in self.home.path.glob(f"{self.home.server_log.name}*"))

    @property
    def own_runner(self):
        """The pid of the server's oldest runner, once there is one. It stays when it is idle, and others do not."""

        def oldest():
            own = [one for one in map(proc.inspect, self.runner_pids) if one and one.parent == self.server_pid]
            return own and min(own, key=lambda one: (one.start_tick, one.pid)).pid

        return until(oldest)

    def task_pids(self, job_id=None):
        wanted = [f"RUNS={self.runs}", *([f"BATCH_JOB_ID={job_id}"] if job_id else [])]
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in pids if set(map(os.fsencode, wanted)) <= set(proc_file(pid, "environ").split(b"\0"))]

    def arm(self, point, number):
        """The next process to get there sends itself that signal."""
        (fired := self._control / "fired" / point).write_text(str(number))
        fired.rename(self._control / "armed" / point)

    def disarm(self, point):
        (self._control / "armed" / point).unlink(missing_ok=True)

    def found_at(self, point):
        """Once it has fired: the pid of that process, and what the point's condition has returned."""
        with suppress(FileNotFoundError):
            return json.loads((self._control / "fired" / point).read_text().partition(" ")[2])

    def step_clock(self, seconds):
        self._clock[0] += seconds

    @contextmanager
    def harming_logs(self):
        self.log_harm += 1
        yield
        self.log_harm += 1

    @contextmanager
    def sql(self, statement):
        """Yields the answer from another program, which keeps its connection meanwhile."""
        command = [*self.disk.under, sys.executable, "-I", "-c", _SQL, self.home.database, statement]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as outsider:
            yield outsider.stdout.readline().strip()

    def close(self):
        until(lambda: not kill(*self.pids, *self.runner_pids))
        self._forker.kill()
        self._listener.join()
        self.cli.clean_up()

    def _end_server(self, number):
        send(number, self.server_pid)
        until(lambda: self.has_ended)
        return self._status

    def _listen(self):
        for line in self._forker.stderr:
            self.output.append(line)
            if began := re.search(r"rig: began (\d+)", line):
                self.server_pid = int(began[1])
            elif ready := re.search(r"serves .* on (\S+:\d+)\D", line):
                self.address = ready[1]
            elif ended := re.search(r"rig: ended (\d+)", line):
                self.address, self._status = None, int(ended[1])


class RayRig(Rig):
    """Its server is on a cluster whose nodes see its files, in that cluster's network."""

    def __init__(self, cluster, *arguments):
        self.cluster = cluster
        super().__init__(*arguments)
        cluster.add_node(cpus=4)
        self.spare_node = cluster.add_node(cpus=4)  # A fault may replace it.

    @property
    def runner_pids(self):
        return pids_running("batchctl.runner", str(self.cluster.node_scratch))

    @property
    def driver_pids(self):
        return pids_running("batchctl.engines.ray.driver", str(self.home.path))


def send(number, *pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def kill(*pids):
    """Returns those that were alive."""
    send(signal.SIGKILL, *(alive := list(filter(is_alive, pids))))
    until(lambda: not any(map(is_alive, alive)))
    return alive
