"""Keeps a task to the GPUs that it was granted, which CUDA_VISIBLE_DEVICES names."""

from batchctl.runner.protocol import GPUS_VARIABLE

# HIP prefers the first to CUDA_VISIBLE_DEVICES, the next two renumber the devices that it counts, and NVIDIA's
# container toolkit reads the last.
GPU_SELECTORS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "NVIDIA_VISIBLE_DEVICES")
_ORDER = "CUDA_DEVICE_ORDER"
# On a node with GPUs, a user's value for any of these has no effect.
GPU_VARIABLES = (GPUS_VARIABLE, _ORDER, *GPU_SELECTORS)


def confine_to_gpus(env: dict[str, str], identity: dict[str, str]) -> dict[str, str]:
    """Returns `env` without what would select other GPUs. On a node with none to grant, that is the user's choice."""
    if GPUS_VARIABLE not in identity:
        return env
    confined = {name: value for name, value in env.items() if name not in GPU_SELECTORS}
    if identity[GPUS_VARIABLE]:
        confined[_ORDER] = "PCI_BUS_ID"  # Makes CUDA number them as nvidia-smi does.
    return confined
