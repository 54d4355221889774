"""A batchctl server that stops again."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import grpc

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_pb2 import Job
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from benchmarks import machine

BATCHCTL = str(Path(sys.executable).with_name("batchctl"))


@dataclass(frozen=True)
class Server:
    address: str
    channel: grpc.Channel
    home: Path
    pid: int

    @cached_property
    def jobs(self) -> JobServiceStub:
        return JobServiceStub(self.channel)

    def submit(self, **spec: object) -> int:
        return self.jobs.CreateJob(pb.CreateJobRequest(spec=spec)).job.job_id

    def job(self, job_id: int) -> Job:
        return self.jobs.GetJob(pb.GetJobRequest(job_id=job_id)).job

    def wait(self, job_id: int) -> Job:
        return self.jobs.WaitJob(pb.WaitJobRequest(job_id=job_id)).job

    def cancel(self, job_id: int) -> None:
        self.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id))

    def run(self, **spec: object) -> int:
        """Returns the job's id once all its tasks have succeeded."""
        job = self.wait(self.submit(**spec))
        assert job.tasks.succeeded == spec.get("task_count", 1), job
        return job.job_id

    def command(self, *arguments: str) -> str:
        done = _run(self.home, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def first_log(self, job_id: int) -> Path:
        return self.home / f"logs/{job_id}/run.log"

    def runner_pids(self) -> list[int]:
        return [
            int(pid) for file in Path(f"/proc/{self.pid}/task").glob("*/children") for pid in file.read_text().split()
        ]

    def runner_pid(self) -> int:
        """Of a server that has run no short tasks side by side."""
        [pid] = self.runner_pids()
        return pid

    def peak_megabytes(self) -> float:
        """With its runners."""
        return sum(machine.megabytes(pid, "VmHWM") for pid in (self.pid, *self.runner_pids()))


def channel_to(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@contextmanager
def serving(home: Path, *options: str) -> Iterator[Server]:
    command = [BATCHCTL, "serve", "--listen", "127.0.0.1:0", "--web", "127.0.0.1:0", *options]
    process = subprocess.Popen(command, env=_environment(home), stderr=subprocess.PIPE, text=True)
    try:
        while " serves " not in (announcement := process.stderr.readline()):
            assert " INFO " in announcement, f"the server did not start: {announcement}"
        threading.Thread(target=_pass_on_complaints, args=[process.stderr], daemon=True).start()
        address = announcement.split()[-1]
        with channel_to(address) as channel:
            yield Server(address, channel, home, process.pid)
    finally:
        # Also after a failure, as tasks and workers outlive their server.
        _run(home, "stop", "--kill")
        process.terminate()
        process.wait()


def _run(home: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BATCHCTL, *arguments], env=_environment(home), capture_output=True, text=True, check=False)


def _environment(home: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATCHCTL_")}
    return {**inherited, "BATCHCTL_HOME": str(home)}


def _pass_on_complaints(lines: Iterable[str]) -> None:
    sys.stderr.writelines(line for line in lines if " INFO " not in line)
