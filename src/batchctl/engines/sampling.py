"""Measures the attempts on this machine from outside their runner: their processes by /proc, their GPUs by NVML.

Ray's agents run this too, so what it takes and returns is plain data.
"""

import os
import pwd
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple, TypedDict

from batchctl.engines import nvml
from batchctl.runner import protocol
from batchctl.runner.processes import proc


class Target(TypedDict):
    pid: int | None  # of its first process
    gpus: list[str]


class Sample(TypedDict, total=False):
    """What could not be measured, or was not asked for, is left out."""

    time: float
    cpu_time: float  # of its living processes, and of those that they have waited for
    memory: int
    gpu_memory: int  # on the GPU where it holds most
    gpu_utilization: float  # the mean over its GPUs


class GpuUse(NamedTuple):
    device: nvml.Device
    task_memory: int
    outside: dict[int, str]  # by pid, the user of each process that is no attempt's


class Sampler:
    """Takes one sample of each target, which blocks. Attempts are named by their markers."""

    def __init__(self, targets: Mapping[str, Target]) -> None:
        self.samples = {marker: Sample(time=time.time()) for marker in targets}
        self._targets = targets
        self._by_session = {target["pid"]: marker for marker, target in targets.items()}
        self._owners: dict[int, str | None] = {}

    def read(
        self, with_processes: bool, other_gpus: Collection[str] = (), ignored_programs: Collection[str] = ()
    ) -> dict[str, GpuUse]:
        """Fills in the samples, and returns who uses the attempts' GPUs and the others."""
        if with_processes:
            self._read_processes()
        holders: dict[str, list[str]] = {gpu_id: [] for gpu_id in other_gpus}
        for marker, target in self._targets.items():
            for gpu_id in target["gpus"]:
                holders.setdefault(gpu_id, []).append(marker)
        devices = nvml.read(holders)
        return {gpu_id: self._divide(device, holders[gpu_id], ignored_programs) for gpu_id, device in devices.items()}

    def _read_processes(self) -> None:
        members = defaultdict(list)
        for process in proc.all_processes():
            if owner := self._owner_of(process.pid):
                members[owner].append(process.pid)
        for marker, pids in members.items():
            # Forks share most of what they seem to have.
            resident = proc.resident_share if len(pids) > 1 else proc.resident
            cpu_time, now = sum(map(proc.cpu_time, pids)), time.time()
            self.samples[marker] = Sample(time=now, cpu_time=cpu_time, memory=sum(map(resident, pids)))

    def _divide(self, device: nvml.Device, holders: list[str], ignored_programs: Collection[str]) -> GpuUse:
        """NVML has one utilisation for a whole GPU, so all who compute on it get equal parts."""
        held: dict[str, int] = defaultdict(int)
        outside = {}
        for pid, memory in device.processes.items():
            if owners := self._owners_among(holders, pid):
                for marker in owners:
                    held[marker] += (memory or 0) // len(owners)
            elif os.path.basename(proc.name_of(pid)) not in ignored_programs:
                outside[pid] = _user_of(pid)
        sharers = list(held) if held or outside else holders  # Under MPS, only its server may be listed.
        for marker in holders:
            sample = self.samples[marker]
            if None not in device.processes.values():
                sample["gpu_memory"] = max(sample.get("gpu_memory", 0), held.get(marker, 0))
            if device.utilization is not None:
                part = device.utilization / (len(sharers) + len(outside)) if marker in sharers else 0
                count = len(self._targets[marker]["gpus"])
                sample["gpu_utilization"] = sample.get("gpu_utilization", 0) + part / count
        return GpuUse(device, sum(held.values()), outside)

    def _owner_of(self, pid: int) -> str | None:
        """A process may have cleared its variables, begun a session or lost its parent, but seldom all three."""
        path, owner = [], None
        while pid not in self._owners and (process := proc.inspect(pid)):
            path.append(pid)
            self._owners[pid] = None
            marker = proc.marker_of(pid)
            owner = marker if marker in self._targets else self._by_session.get(process.session)
            if owner or marker == protocol.NOBODY:
                break
            pid = process.parent
        owner = owner or self._owners.get(pid)
        self._owners.update(dict.fromkeys(path, owner))
        return owner

    def _owners_among(self, holders: list[str], pid: int) -> list[str]:
        """A process that cannot be traced is taken for one of the attempts that were granted its GPU.

        Inside a container, some drivers give the host's pids. And the processes of a task's Docker container descend
        from Docker's daemon, with variables that only root may read.
        """
        if owner := self._owner_of(pid):
            return [owner] if owner in holders else []
        is_hidden = not proc.inspect(pid) or (proc.is_in_container(pid) and proc.marker_of(pid) is None)
        return holders if is_hidden else []


def _user_of(pid: int) -> str:
    with suppress(OSError, KeyError):
        return pwd.getpwuid(os.stat(f"/proc/{pid}").st_uid).pw_name
    return ""
