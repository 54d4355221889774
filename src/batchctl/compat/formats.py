"""Decides a file's format from its keys and values, and hands the file to that format's reader."""

import re
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum

from msgspec.structs import replace

from batchctl.compat.cloudbatch import job_file
from batchctl.compat.skypilot import resources, task_file
from batchctl.compat.slurm import job_file as batch_script
from batchctl.core.controllers import pipelines
from batchctl.errors import Invalid
from batchctl.jobfiles import job, loader, native
from batchctl.jobfiles.job import FileJob, GivenFlags
from batchctl.jobfiles.nodes import BadFile, Fields, Node, Place, Source, UnknownKey, nearest, snake_case
from batchctl.v1.spec_pb2 import Resources


class Format(StrEnum):
    NATIVE = "native"
    CLOUD_BATCH = "cloud-batch"
    SKYPILOT = "skypilot"
    SLURM = "slurm"


_KEYS = {Format.NATIVE: native.KEYS, Format.CLOUD_BATCH: job_file.KEYS, Format.SKYPILOT: task_file.KEYS}
_ALL_KEYS = {key for keys in _KEYS.values() for key in keys}
_NATIVE_RESOURCES = tuple(Resources.DESCRIPTOR.fields_by_name)
_NEAR = 0.8
_NULL_KEYS_SHOWN = 10
_SCRIPT_START = re.compile(rb"#!.*(?:sh|python[\d.]*)\b|#SBATCH")
_SKYPILOT_VARIABLE = re.compile(r"\$({0})\b|\$\{{({0})\}}".format("|".join(task_file.VARIABLES)))
_SKYPILOT_SHELL = re.compile(r"conda activate|>> ?\S{1,10}\.bashrc")


def read(data: bytes, file: str, given: GivenFlags, form: Format | None = None) -> list[FileJob]:
    """More than one job is a pipeline. `file` is what messages call the file."""
    if form is Format.SLURM or (form is None and batch_script.is_script(data, file)):
        return [batch_script.read(data, file)]
    source = Source(file)
    try:
        documents = _documents(data, source)
    except BadFile:
        if _SCRIPT_START.match(data):
            raise BadFile(Place(file, 1), f"is a script, not a job file. Run it without -f: -- bash {file}") from None
        raise
    jobs = _read_as(form or _detect(documents), documents, given)
    if len(jobs) > 1:
        job.link(jobs)
    if nulls := [f"{place.path} (line {place.line})" for place in source.null_keys]:
        more = f" and {len(nulls) - _NULL_KEYS_SHOWN:,} more" if len(nulls) > _NULL_KEYS_SHOWN else ""
        source.warnings.append(f"{file}: left out, as they have no value: {', '.join(nulls[:_NULL_KEYS_SHOWN])}{more}")
    jobs[0].warnings += source.warnings
    return jobs


def _documents(data: bytes, source: Source) -> list[Node]:
    # JSON has no documents, so a list stands for them.
    documents = [replace(one, path="") for document in loader.load(data, source) for one in document.items()]
    if not documents:
        raise BadFile(Place(source.name, 1), "holds no job. The smallest is the line `run: echo hello`.")
    for document in documents:
        if not document.is_mapping:
            raise document.error("is not a job file, which is a mapping of keys such as `run: echo hello`.")
    try:
        pipelines.check_size(len(documents) - task_file.has_header(documents))
    except Invalid as error:
        raise documents[-1].error(error.problem) from None
    _check_has_known_key(documents)
    return documents


def _check_has_known_key(documents: list[Node]) -> None:
    """Refuses a file that is no job file at all, before one format's reader complains of its first key."""
    keys = [(key, node) for one in documents for key, node in one.entries().items() if not native.is_extension(key)]
    distinctive = (snake_case(key) for key, _ in keys if key != "kind")  # Kubernetes' files have that key too.
    if keys and _ALL_KEYS.isdisjoint(distinctive) and keys[0][0] != "kind" and not job_file.is_request(documents[0]):
        key, node = keys[0]
        advice = f"Did you mean {close}?" if (close := nearest(key, _ALL_KEYS)) else "Check that it is the right file."
        formats = "a native job file, a Cloud Batch job or a SkyPilot task"
        raise node.error(f"neither this key nor any other is one of {formats}. {advice}")


def _read_as(form: Format, documents: list[Node], given: GivenFlags) -> list[FileJob]:
    try:
        if form is Format.SKYPILOT:
            return task_file.read(documents, given)
        return list(map(job_file.read if form is Format.CLOUD_BATCH else native.read, documents))
    except UnknownKey as error:
        for other, keys in _KEYS.items():
            if snake_case(error.place.path) in keys and other is not form:
                note = f"It is a key of the {other} format, but the file is read as {form}."
                raise BadFile(error.place, f"{error.problem} {note}") from None
        raise


def _detect(documents: list[Node]) -> Format:
    """The format with the most keys of its own wins, so that its reader refuses a stray key by name."""
    tops = [document.entries() for document in documents]
    keys = _spell_corrected((key for top in tops for key in top if not native.is_extension(key)), _ALL_KEYS)
    if job_file.is_request(documents[0]) or keys & {"task_groups", "allocation_policy", "logs_policy"}:
        return Format.CLOUD_BATCH
    shapes = [top["resources"].entries() for top in tops if "resources" in top and top["resources"].is_mapping]
    needs = _spell_corrected((key for shape in shapes for key in shape), {*_NATIVE_RESOURCES, *resources.KEYS})
    for_native = len(keys & set(native.KEYS) - set(task_file.KEYS)) + len(needs - set(resources.KEYS))
    for_skypilot = len(keys & set(task_file.KEYS) - set(native.KEYS)) + len(needs - set(_NATIVE_RESOURCES))
    if for_native or for_skypilot:
        return Format.SKYPILOT if for_skypilot > for_native else Format.NATIVE
    if any(map(_has_native_values, tops)):
        return Format.NATIVE
    if any(map(_has_skypilot_values, tops)) or any(map(_has_skypilot_amounts, shapes)):
        return Format.SKYPILOT
    _check_readings_agree(documents)
    return Format.NATIVE


def _spell_corrected(keys: Iterable[str], known: Collection[str]) -> set[str]:
    """A misspelt key counts as the one that it is near."""
    names = list(dict.fromkeys(map(snake_case, keys)))[: len(known)]
    return {meant for name in names if (meant := name if name in known else nearest(name, known, _NEAR))}


def _has_native_values(top: Fields) -> bool:
    """Whether a key that both formats have holds a value that only a native file may."""
    inputs, pool, volumes = (top.get(key, Node(None)).value for key in ("inputs", "pool", "volumes"))
    return (
        isinstance(inputs, str | list)
        or isinstance(pool, str)
        or isinstance(volumes, list)
        or any(not name.startswith(task_file.SECRET_PREFIX) for name in _listed_secrets(top))
    )


def _has_skypilot_values(top: Fields) -> bool:
    values = {key: node.value for key, node in top.items()}
    volumes = values.get("volumes")
    return (
        ("setup" in values and not values.get("run"))
        or values.keys() == {"name"}
        or any(isinstance(values.get(key), dict) for key in ("inputs", "pool", "workdir"))
        or (isinstance(volumes, dict) and any("/" in path for path in volumes))
        or any(name.startswith(task_file.SECRET_PREFIX) for name in (*_listed_secrets(top), *_secrets(top)))
    )


def _has_skypilot_amounts(shape: Fields) -> bool:
    """`4+`, `A100:2`, or memory in GB with no unit."""
    cpus, gpus, memory = (shape.get(key, Node(None)).value or "" for key in ("cpus", "gpus", "memory"))
    return bool(
        (isinstance(cpus, str) and cpus.endswith("+"))
        or not isinstance(gpus, str)
        or re.match(r"[A-Za-z]+\d", gpus)
        or (isinstance(memory, str) and memory != "0" and re.fullmatch(r"\d{1,4}(\.\d+)?|.*[+x]", memory))
    )


def _listed_secrets(top: Fields) -> list[str]:
    secrets = top.get("secrets", Node(None)).value
    return [one.value for one in secrets if isinstance(one.value, str)] if isinstance(secrets, list) else []


def _secrets(top: Fields) -> Fields:
    return top["secrets"].entries() if "secrets" in top and top["secrets"].is_mapping else {}


def _check_readings_agree(documents: list[Node]) -> None:
    """For a file that is valid in both formats. Asks for the format if the two would run differently."""

    def ask(node: Node, difference: str) -> BadFile:
        fix = "Add --format native or --format skypilot."
        return node.error(f"the file can be read as a native one or as SkyPilot's, and {difference}. {fix}")

    if len(documents) > 1:
        raise ask(documents[1], "only SkyPilot's jobs run one after another")
    top = documents[0].entries()
    for node in _secrets(top).values():
        if isinstance(node.value, str) and task_file.value_of(node) != node.text():
            raise ask(node, "SkyPilot changes the spelling of this value unless it is in quotes")
    for node, line in _script_lines(top):
        if match := _SKYPILOT_VARIABLE.search(line):
            raise ask(node, f"only SkyPilot's sets {match[1] or match[2]}")
    for node, line in _script_lines(top):
        if _SKYPILOT_SHELL.search(line):
            problem = "is read as a native job, whose shell loads neither ~/.bashrc nor conda's function."
            node.source.warnings.append(f"{node.place}: {problem} For a SkyPilot task, add --format skypilot.")
            break


def _script_lines(top: Fields) -> Iterator[tuple[Node, str]]:
    """The lines of `setup` and `run`, without their comments."""
    for node in filter(None, map(top.get, ("setup", "run"))):
        if isinstance(node.value, str):
            yield from ((node, re.sub(r"(^|\s)#.*", "", line)) for line in node.value.splitlines())
