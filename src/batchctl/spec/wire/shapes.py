"""Converts between the proto's Resources and our Shape."""

from msgspec.structs import replace

from batchctl import units
from batchctl.errors import Invalid
from batchctl.spec import checks, gpu_types, limits
from batchctl.spec.spec import MILLI, Shape
from batchctl.v1 import spec_pb2

_MOST_CPUS_OR_GPUS = 1_000_000
_LEAST_MEMORY = 1024 * 1024


def shape_from(message: spec_pb2.Resources, shape: Shape) -> Shape:
    """A copy of `shape`, with the fields that the message sets."""
    if message.HasField("cpus"):
        shape = replace(shape, cpu_milli=cpu_milli_from("resources.cpus", message.cpus))
    if message.HasField("gpus"):
        shape = replace(shape, gpu_milli=gpu_milli_from("resources.gpus", message.gpus))
    if message.HasField("memory"):
        shape = replace(shape, memory=_bytes_from("resources.memory", message.memory))
    if message.HasField("whole_node"):
        shape = replace(shape, whole_node=message.whole_node)
    if shape.gpu_memory or shape.gpu_type or message.gpu_memory or message.gpu_type:
        shape = _with_gpu_model(message, shape)
    if not message.named:
        return shape
    checks.check_count("resources.named", message.named, limits.NAMED_RESOURCES)
    for name, amount in message.named.items():
        checks.check_resource_name("resources.named", name)
        checks.check_not_negative(f"resources.named[{name!r}]", amount)
    named = dict(shape.named) | dict(message.named)
    return replace(shape, named=tuple(sorted((name, amount) for name, amount in named.items() if amount)))


def _with_gpu_model(message: spec_pb2.Resources, shape: Shape) -> Shape:
    if message.HasField("gpu_memory"):
        shape = replace(shape, gpu_memory=_bytes_from("resources.gpu_memory", message.gpu_memory))
    if message.HasField("gpu_type"):
        shape = replace(shape, gpu_type=gpu_types.parse("resources.gpu_type", message.gpu_type))
    if shape.gpu_milli:
        return shape
    if not message.HasField("gpus") and (shape.gpu_memory or shape.gpu_type):
        return replace(shape, gpu_milli=MILLI)  # Asking for a kind of GPU implies one.
    if message.gpu_memory or not gpu_types.matches(message.gpu_type, model=""):
        field = "resources.gpu_memory" if message.gpu_memory else "resources.gpu_type"
        raise Invalid(field, "is for a job with GPUs, and `gpus` is 0. Leave one of them out.", mentions=["gpus"])
    return replace(shape, gpu_memory=0, gpu_type="")


def _bytes_from(field: str, count: int) -> int:
    if count and count < _LEAST_MEMORY:
        raise Invalid(field, f"counts bytes, and {count} is below {units.size(_LEAST_MEMORY)}.")
    return count


def shape_to(shape: Shape) -> spec_pb2.Resources:
    return spec_pb2.Resources(
        cpus=shape.cpu_milli / MILLI,
        memory=shape.memory or None,
        gpus=shape.gpu_milli / MILLI or None,
        gpu_memory=shape.gpu_memory or None,
        gpu_type=shape.gpu_type or None,
        whole_node=shape.whole_node or None,
        named=dict(shape.named),
    )


def cpu_milli_from(field: str, cpus: float) -> int:
    if not 1 / MILLI <= cpus <= _MOST_CPUS_OR_GPUS:
        raise Invalid(field, f"CPUs must be from 0.001 to {_MOST_CPUS_OR_GPUS:,}, not {cpus:g}.")
    return round(cpus * MILLI)


def gpu_milli_from(field: str, gpus: float) -> int:
    is_fraction = 1 / MILLI <= gpus < 1
    is_whole = 0 <= gpus <= _MOST_CPUS_OR_GPUS and gpus.is_integer()
    if not (is_fraction or is_whole):
        raise Invalid(field, f"GPUs must be a whole number, or a fraction between 0.001 and 1, not {gpus:g}.")
    return round(gpus * MILLI)
