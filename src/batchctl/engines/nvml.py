"""What NVIDIA's driver says of GPUs, through NVML. Every call blocks, and one thread at a time may make them.

NVML's indexes are those of nvidia-smi, which are also a task's, as the runner sets CUDA_DEVICE_ORDER. Any query can
be unsupported: a MIG device has no utilisation, a GPU that shares the CPU's memory has no memory, and WSL gives none
for a process.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Device(NamedTuple):
    model: str
    memory: int  # 0 if that is not known
    free_memory: int
    utilization: float | None  # the part of the last second or less in which a kernel ran
    processes: dict[int, int | None]  # those that compute, with the bytes that each holds; not those that only draw


def read(gpu_ids: Iterable[str]) -> dict[str, Device]:
    """Leaves out the GPUs that NVML does not know, which without a driver is all."""
    found = {}
    for gpu_id in gpu_ids:
        if (nvml := _library()) and (handle := _handle_of(nvml, gpu_id)):
            memory, rates = _ask(nvml.nvmlDeviceGetMemoryInfo, handle), _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
            processes = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
            found[gpu_id] = Device(
                _ask(nvml.nvmlDeviceGetName, handle) or "",
                memory.total if memory else 0,
                memory.free if memory else 0,
                rates.gpu / 100 if rates else None,
                {process.pid: process.usedGpuMemory for process in processes},
            )
    return found


def close() -> None:
    """While NVML is open, no GPU can be reset, and the driver cannot be unloaded. The next read opens it again."""
    if _library.cache_info().currsize and (nvml := _library()):
        _ask(nvml.nvmlShutdown)
    _library.cache_clear()


@functools.cache
def _library() -> Any:
    import pynvml  # Slow to load, and a machine without GPUs does without.

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _handle_of(nvml: Any, gpu_id: str) -> Any:
    if gpu_id.isdecimal():
        return _ask(nvml.nvmlDeviceGetHandleByIndex, int(gpu_id))
    return _ask(nvml.nvmlDeviceGetHandleByUUID, gpu_id)


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """None if the driver has no answer."""
    try:
        return query(*arguments)
    except (_library().NVMLError, UnicodeDecodeError):
        return None
