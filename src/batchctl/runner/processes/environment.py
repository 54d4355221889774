"""The environment variables of a step, and those among them that keep a task to the GPUs that it was granted."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from batchctl.runner.protocol import GPUS_VARIABLE, MARKER, Assignment, Launch, Step

# HIP prefers the first to CUDA_VISIBLE_DEVICES, the next two renumber the devices that it counts, and NVIDIA's
# container toolkit reads the last.
GPU_SELECTORS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "NVIDIA_VISIBLE_DEVICES")
_GPU_ORDER = "CUDA_DEVICE_ORDER"
# On a node with GPUs, a user's value for any of these has no effect.
GPU_VARIABLES = (GPUS_VARIABLE, _GPU_ORDER, *GPU_SELECTORS)


class Variables(NamedTuple):
    all: dict[str, str]  # what the step gets outside a container
    own: dict[str, str]  # those of the attempt and the step, without the job's


def variables_of(launch: Launch, assignment: Assignment, step: Step) -> Variables:
    """Each overrides those before: the job's, the task's, the step's, and the identity that batchctl gives the task."""
    shared = launch["env"]
    own = {**assignment["env"], **step["env"], **assignment["identity"]}
    if patterns := launch.get("env_patterns"):
        own = _fill_in(patterns, shared | own) | own
        shared = {name: value for name, value in shared.items() if name not in patterns}
    return Variables(confine_to_gpus({**shared, **own}, assignment["identity"]), own)


def confine_to_gpus(env: dict[str, str], identity: dict[str, str]) -> dict[str, str]:
    """Returns `env` without what would select other GPUs. On a node with none to grant, that is the user's choice."""
    if GPUS_VARIABLE not in identity:
        return env
    confined = {name: value for name, value in env.items() if name not in GPU_SELECTORS}
    if identity[GPUS_VARIABLE]:
        confined[_GPU_ORDER] = "PCI_BUS_ID"  # Makes CUDA number them as nvidia-smi does.
    return confined


def granted_gpus(env: Mapping[str, str]) -> list[str]:
    return [gpu for gpu in env.get(GPUS_VARIABLE, "").split(",") if gpu]


def without_identity(env: dict[str, str], identity: dict[str, str]) -> dict[str, str]:
    """Leaves out the variables that say which task this is, for an `env` that comes from another task of the gang."""
    own = {name for name in identity if name.startswith(("BATCH_", MARKER)) or name.endswith("NODE_RANK")}
    if GPUS_VARIABLE in identity:
        own.update(GPU_VARIABLES)
    return {name: value for name, value in env.items() if name not in own}


def _fill_in(patterns: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the patterns that name an unset variable."""
    values = {}
    for name, pattern in patterns.items():
        with suppress(KeyError):
            values[name] = pattern.format_map(env)
    return values
