"""Keeps the local node's GPUs up to date: their models from the start, and who uses them with each sample."""

import asyncio
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from batchctl.core.model.cluster import Gpu, GpuProcess
from batchctl.engines import nvml
from batchctl.engines.sampling import GpuUse, Sample, Sampler, Target


class LocalGpus:
    def __init__(self, gpu_ids: Collection[str], ignored_programs: Collection[str]) -> None:
        """Reads the GPUs' models at once, which blocks. The server needs them to check the first job."""
        self.known = {gpu_id: Gpu(device.model, device.memory) for gpu_id, device in nvml.read(gpu_ids).items()}
        self._ignored_programs = ignored_programs
        self._thread = ThreadPoolExecutor(1, "sampling")  # A driver that hangs must not take the threads of queries.
        self._is_watched = False
        self._expire()

    def watch(self, is_watched: bool) -> None:
        self._is_watched = is_watched
        self._expire()

    async def sample(self, targets: Mapping[str, Target], with_processes: bool) -> dict[str, Sample]:
        sampler = Sampler(targets)
        read = partial(sampler.read, with_processes, self.known, self._ignored_programs)
        uses = await asyncio.get_running_loop().run_in_executor(self._thread, read)
        self.known = {gpu_id: _updated(gpu, uses.get(gpu_id)) for gpu_id, gpu in self.known.items()}
        self._expire()
        return sampler.samples

    def _expire(self) -> None:
        """While no samples come, marks what is known as stale, and lets go of the driver."""
        if self.known and not self._is_watched:
            self.known = {gpu_id: replace(gpu, is_stale=True) for gpu_id, gpu in self.known.items()}
            self._thread.submit(nvml.close)


def _updated(gpu: Gpu, use: GpuUse | None) -> Gpu:
    """A GPU of which the driver says nothing is granted as it would be without NVML."""
    if use is None:
        return Gpu(gpu.model, gpu.memory, gpu.memory)
    outside = tuple(GpuProcess(pid, user) for pid, user in sorted(use.outside.items()))
    return Gpu(gpu.model, gpu.memory, use.device.free_memory, use.task_memory, outside)
