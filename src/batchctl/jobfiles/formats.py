"""Tells the formats apart by their content, and hands a file to its reader."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from enum import StrEnum

from batchctl.jobfiles import loader, native, pipelines
from batchctl.jobfiles.cloudbatch import job as cloudbatch
from batchctl.jobfiles.errors import BadFile, Place
from batchctl.jobfiles.job import Given, Job
from batchctl.jobfiles.nodes import Fields, Node, nearest, snake_case
from batchctl.jobfiles.skypilot import resources, task, variables
from batchctl.v1.spec_pb2 import Resources

_NEAR = 0.8
_NATIVE_RESOURCES = tuple(Resources.DESCRIPTOR.fields_by_name)


class Format(StrEnum):
    NATIVE = "native"
    CLOUD_BATCH = "cloud-batch"
    SKYPILOT = "skypilot"


def read(data: bytes, file: str, given: Given, form: Format | None = None) -> list[Job]:
    """More than one job is a pipeline. `file` is what messages call the file."""
    # JSON has no documents, so a list stands for them.
    documents = [replace(one, path="") for document in loader.load(data, file) for one in document.items()]
    if not documents:
        raise BadFile(Place(file, 1), "holds no job. The smallest is the line `run: echo hello`.")
    for document in documents:
        if not document.is_mapping:
            raise document.refusal("is not a job file, which is a mapping of keys such as `run: echo hello`.")
    match form or _detect(documents):
        case Format.CLOUD_BATCH:
            jobs = list(map(cloudbatch.read, documents))
        case Format.SKYPILOT:
            jobs = task.read(documents, given)
        case _:
            jobs = list(map(native.read, documents))
    if len(jobs) > 1:
        pipelines.link(jobs)
    return jobs


def _detect(documents: list[Node]) -> Format:
    """The format with the most keys of its own wins, so that a stray key is reported as that."""
    tops = [document.entries() for document in documents]
    known = {*native.KEYS, *task.KEYS, *cloudbatch.KEYS}
    if cloudbatch.is_request(documents[0]):
        return Format.CLOUD_BATCH
    given = [key for top in tops for key in top if not native.is_extension(key)]
    if given and known.isdisjoint(map(snake_case, given)):
        node = next(top[given[0]] for top in tops if given[0] in top)
        advice = f"Did you mean {close}?" if (close := nearest(given[0], known)) else "Check that it is the right file."
        formats = "a native job file, a Cloud Batch job or a SkyPilot task"
        raise node.refusal(f"neither this key nor any other is one of {formats}. {advice}")
    keys = _as_meant(given, known)
    if keys & {"task_groups", "allocation_policy", "logs_policy"}:
        return Format.CLOUD_BATCH
    shapes = [top["resources"].entries() for top in tops if "resources" in top and top["resources"].is_mapping]
    needs = _as_meant((key for shape in shapes for key in shape), {*_NATIVE_RESOURCES, *resources.KEYS})
    for_native = len(keys & set(native.KEYS) - set(task.KEYS)) + len(needs - set(resources.KEYS))
    for_skypilot = len(keys & set(task.KEYS) - set(native.KEYS)) + len(needs - set(_NATIVE_RESOURCES))
    if for_native or for_skypilot:
        return Format.SKYPILOT if for_skypilot > for_native else Format.NATIVE
    # Several jobs with no `after` may count on running in turn, and come to no harm if they do not.
    is_skypilot = len(tops) > 1 or any(map(_reads_like_skypilot, tops)) or any(map(_has_skypilots_amounts, shapes))
    return Format.SKYPILOT if is_skypilot else Format.NATIVE


def _as_meant(keys: Iterable[str], known: Collection[str]) -> set[str]:
    """A misspelt key counts as the one that it is near."""
    names = list(dict.fromkeys(map(snake_case, keys)))[: len(known)]
    return {meant for name in names if (meant := name if name in known else nearest(name, known, _NEAR))}


def _reads_like_skypilot(top: Fields) -> bool:
    values = {key: node.value for key, node in top.items()}
    scripts = "".join(value for key in ("setup", "run") if isinstance(value := values.get(key), str))
    volumes, secrets = values.get("volumes"), values.get("secrets")
    return (
        ("setup" in values and not values.get("run"))
        or values.keys() == {"name"}
        or bool(re.search(r"SKYPILOT_|\.bashrc|conda activate", scripts))
        or isinstance(values.get("workdir"), dict)
        or (isinstance(volumes, dict) and any("/" in path for path in volumes))
        or (isinstance(secrets, list) and any(str(one.value).startswith(variables.SECRET_PREFIX) for one in secrets))
    )


def _has_skypilots_amounts(shape: Fields) -> bool:
    """`4+`, `A100:2`, or memory in GB with no unit."""
    cpus, gpus, memory = (str(shape[key].value) if key in shape else "" for key in ("cpus", "gpus", "memory"))
    in_gigabytes = memory != "0" and re.fullmatch(r"\d{1,4}(\.\d+)?|.*[+x]", memory)
    return bool(cpus.endswith("+") or re.match(r"[A-Za-z]+\d", gpus) or in_gigabytes)
