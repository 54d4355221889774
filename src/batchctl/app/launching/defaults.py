"""The variables that a task gets unless its user sets them, in a container as on the node."""

from batchctl.core.specs.spec import MILLI, Shape


def variables(shape: Shape) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(max(shape.cpu_milli // MILLI, 1))}
    if shape.gpu_milli:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Makes CUDA number them as nvidia-smi does.
    return env
