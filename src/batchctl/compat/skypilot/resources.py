"""`resources`: the shape, the image and the retries."""

import re

from msgspec.structs import replace

from batchctl.compat import machine_types
from batchctl.compat.skypilot import mounts
from batchctl.errors import quoted
from batchctl.jobfiles.job import FileJob
from batchctl.jobfiles.nodes import Fields, Node
from batchctl.spec import gpu_types, limits

_CLOUD = (
    *("cloud", "region", "zone", "infra", "instance_type", "use_spot", "disk_size", "disk_tier", "ephemeral_storage"),
    *("network_tier", "local_disk", "max_hourly_cost", "ports", "accelerator_args", "autostop", "priority_class"),
    "spot_recovery",
    *("_no_missing_accel_warnings", "_is_image_managed", "_requires_fuse", "_cluster_config_overrides"),
)
_ONE_CHOICE = (
    *("cpus", "memory", "accelerators", "gpus", "image_id", "labels", "job_recovery", "priority", "volumes"),
    *_CLOUD,
)
KEYS = (*_ONE_CHOICE, "any_of", "ordered")
_MEMORY = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(?:([KMGT])I?B?|(X))?(\+?)", re.ASCII | re.IGNORECASE)
_COUNT = re.compile(r"\d{1,2}|\d?\.\d+", re.ASCII)  # Longer numbers are models, such as 4090.
_GPU_MEMORY = re.compile(r"(\w+:)?[\d.]+ ?[MGT]B\+?", re.ASCII | re.IGNORECASE)
_DOCKER = "docker:"
_PRIORITIES = 1000


def read(job: FileJob, node: Node) -> None:
    spec = job.spec
    fields = _choose_alternative(job, _fields(node, KEYS))
    # By itself, `use_spot` only asks for a cheaper machine. With a recovery, the task may be evicted and run again.
    recovers = "job_recovery" in fields or "spot_recovery" in fields
    if recovers and (spot := fields.get("use_spot")) and spot.flag():
        job.record_origin("preemptible", fields.pop("use_spot"))
        spec.preemptible = True
    job.ignore(*map(fields.get, _CLOUD))
    if cpus := fields.get("cpus"):
        spec.resources.cpus = _cpus(job.record_origin("resources.cpus", cpus))
    if memory := fields.get("memory"):
        _read_memory(job, job.record_origin("resources.memory", memory))
    if (accelerators := fields.get("accelerators")) and accelerators.value:
        _read_gpus(job, job.record_origin("resources.gpus", accelerators))
    elif (machine := fields.get("instance_type")) and (gpus := machine_types.gpus_of(job, machine)):
        spec.resources.gpus = gpus
    if image := fields.get("image_id"):
        _read_image(job, image)
    if labels := fields.get("labels"):
        spec.labels.update(job.record_origin("labels", labels).texts())
    if priority := fields.get("priority"):
        scaled = 50 + round(priority.integer(-_PRIORITIES, _PRIORITIES) * 50 / _PRIORITIES)
        spec.priority = min(scaled, limits.HIGHEST_PRIORITY)
    if recovery := fields.get("job_recovery"):
        _read_recovery(job, recovery)
    for disk in fields.get("volumes", Node([])).items():
        mounts.read_disk(job, disk)


def _choose_alternative(job: FileJob, fields: Fields) -> Fields:
    """Merges in the first entry of `ordered`, or the entry of `any_of` that asks for least."""
    if "any_of" in fields and "ordered" in fields:
        raise fields["ordered"].error("cannot stand beside any_of. Give only one of them.")
    nodes = (fields.get("any_of") or fields.get("ordered", Node([]))).items()
    choices = [_fields(node, _ONE_CHOICE) for node in nodes]
    if not choices:
        return fields
    best = 0
    if "any_of" in fields:
        shared = _demand(fields, (0, 0))
        best = min(range(len(choices)), key=lambda index: _demand(choices[index], shared))
    job.ignore(*nodes[:best], *nodes[best + 1 :])
    return fields | choices[best]


def _fields(node: Node, known: tuple[str, ...]) -> Fields:
    """`gpus` is another name for `accelerators`."""
    fields = node.fields(known)
    if (gpus := fields.pop("gpus", None)) and fields.setdefault("accelerators", gpus) is not gpus:
        raise gpus.error("is another name for accelerators, which is given too. Remove one.")
    return fields


def _demand(fields: Fields, shared: tuple[float, float]) -> tuple[float, float]:
    """GPUs and CPUs. `shared` is what holds where `fields` name none."""
    gpus, cpus = shared
    if (node := fields.get("accelerators")) and node.value:
        gpus = _gpus(node) if _counts(node) else float("inf")  # A choice of only TPUs comes last.
    elif node:
        gpus = 0
    return gpus, _cpus(fields["cpus"]) if "cpus" in fields else cpus


def _cpus(node: Node) -> float:
    return node.with_text(node.text().strip().removesuffix("+")).number()


def _read_memory(job: FileJob, node: Node) -> None:
    if not (match := _MEMORY.fullmatch(node.filled())):
        raise node.error(f"{quoted(node.text())} is not an amount of memory. Write it in GB, as 16 or 16+.")
    amount, unit, per_cpu, or_more = match.groups()
    factor = (job.spec.resources.cpus or 1) if per_cpu else 1
    job.spec.resources.memory = node.with_text(f"{float(amount) * factor:f}{unit or 'G'}").size()
    job.spec.soft_memory = bool(or_more)


def _read_gpus(job: FileJob, node: Node) -> None:
    """A choice may give an amount of memory in the place of a model, as in 16GB+ or NVIDIA:32GB."""
    job.spec.resources.gpus = count = _gpus(node)
    models = [model for model, needed in _counts(node) if needed == count]
    if any(_GPU_MEMORY.fullmatch(model) for model in models):
        job.ignore(replace(node, path=f"the memory in {node.path}"))
    elif all(map(gpu_types.is_valid, models)):
        job.record_origin("resources.gpu_type", node)
        job.spec.resources.gpu_type = gpu_types.preferring(models)
    elif all(models):
        job.ignore(replace(node, path=f"the model in {node.path}"))


def _gpus(node: Node) -> float:
    """The first of a list, which is in order of preference, or the least of a set."""
    if not (counts := [count for _, count in _counts(node)]):
        raise node.error("asks for a TPU, and batchctl hands out only GPUs. Name a GPU, as in A100:1.")
    return min(counts) if node.is_mapping else counts[0]


def _counts(node: Node) -> list[tuple[str, float]]:
    """The model and the number of GPUs of each choice. The model may be empty."""
    if node.is_mapping:
        choices = [
            one.with_text(key if one.value is None else f"{key}:{one.text()}") for key, one in node.entries().items()
        ]
    else:
        choices = node.items()
    counts = []
    for choice in choices:
        model, colon, count = choice.filled().rpartition(":")
        if not (colon or _COUNT.fullmatch(count)) or count.upper().endswith(("GB", "GB+")):
            model, count = count, "1"
        if not model.lower().startswith("tpu"):
            counts.append((model, choice.with_text(count).number()))
    return counts


def _read_image(job: FileJob, node: Node) -> None:
    """The image of a machine is ignored. There may be one for each region."""
    given = {key: one for key, one in node.entries().items() if one.value} if node.is_mapping else {"": node}
    containers = [one for key, one in given.items() if key == "docker" or one.text().startswith(_DOCKER)]
    images = {one.text().removeprefix(_DOCKER) for one in containers}
    if len(images) > 1 or "" in images:
        raise node.error(f"must name one image for all regions. Write it as {_DOCKER}IMAGE.")
    if images:
        job.record_origin("image", node)
        job.spec.image = images.pop()
        job.ignore(*(one for key, one in given.items() if key != "docker" and not one.text().startswith(_DOCKER)))
    else:
        job.ignore(node)


def _read_recovery(job: FileJob, node: Node) -> None:
    if not node.is_mapping:
        job.ignore(node)
        return
    fields, spec = node.fields(("strategy", "max_restarts_on_errors", "recover_on_exit_codes")), job.spec
    job.ignore(fields.get("strategy"))
    spec.retries = fields.get("max_restarts_on_errors", Node("0")).integer(most=limits.RETRIES)
    codes = fields.get("recover_on_exit_codes", Node([]))
    spec.retry_on.extend(filter(None, (code.integer(most=255) for code in codes.items())))
    if spec.retry_on and spec.retries:
        problem = "retries without counting, beside max_restarts_on_errors, which counts; batchctl keeps one count."
        raise codes.error(f"{problem} Give only one of them.")
    if spec.retry_on:
        spec.retries = limits.RETRIES
