"""Reads a native job file: the message JobSpec, with values as people type them. The proto gives the keys."""

import re
from functools import partial
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from batchctl.errors import Invalid
from batchctl.jobfiles.job import After, FileJob
from batchctl.jobfiles.nodes import Fields, Node, required, snake_case
from batchctl.spec import parameters
from batchctl.spec.fields import Kind, short_names
from batchctl.spec.limits import LARGEST_INT32
from batchctl.spec.options import FIELDS, INDEX_FIELDS, INPUT_SOURCES
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import Condition, JobSpec, Parameter, Resources, TaskEnv
from batchctl.wire_text import from_wire, to_wire

SIZES = {Resources.DESCRIPTOR.fields_by_name[name].full_name for name in ("memory", "gpu_memory")}
# The client reads these, as it reads the flags of the same names.
OPTIONS = ("array", "each_line", "each_file", "each_row", "skip_existing", "upload", "output_dir", "start_after")
# What a document with `kind: service` has beside the keys of its replica.
SERVICE_KEYS = tuple(name for name in ServiceSpec.DESCRIPTOR.fields_by_name if name not in ("name", "replica"))
KEYS = tuple(dict.fromkeys((*JobSpec.DESCRIPTOR.fields_by_name, *OPTIONS, "kind", *SERVICE_KEYS)))
_MOST_ENTRIES = 10_000


def read(document: Node) -> FileJob:
    """A key that has no case here is set by the type of the proto's field of that name."""
    job = FileJob(document.place)
    own = {key: node for key, node in document.entries().items() if not is_extension(key)}
    fields = Node(own).fields(KEYS)
    _check_one_source_of_tasks(fields)
    _check_has_tasks(own, fields)
    _read_service(job, fields)
    for name, node in fields.items():
        job.record_origin(name, node)
        if name in ("after", "steps") and isinstance(node.value, list) and len(node.value) > _MOST_ENTRIES:
            raise node.error(f"has {len(node.value):,} entries, and the limit is {_MOST_ENTRIES:,}. Give fewer.")
        if name in OPTIONS:
            job.options[name] = node.flag() if name == "skip_existing" else from_wire(node.text())
        elif name == "after":
            job.after = list(map(_after, node.items()))
        elif name == "grid" and node.is_mapping:
            job.spec.grid.extend(_parameter(key, entry) for key, entry in node.entries().items())
        elif name == "secrets":
            _read_secrets(job, node)
        else:
            _set(job, job.spec, name, node, name)
    return job


def _read_service(job: FileJob, fields: Fields) -> None:
    """Reads `kind` and the keys that only a service has, and removes them from `fields`."""
    if "kind" in fields and fields.pop("kind").choice({"job": False, "service": True}):
        job.service = ServiceSpec()
    for name in filter(fields.__contains__, SERVICE_KEYS):
        node = job.record_origin(name, fields.pop(name))
        if not job.service:
            raise node.error("is a key of a service. Add `kind: service`, or remove it.")
        probe = job.service.WhichOneof("probe")
        _set(job, job.service, name, node, name)
        if probe and probe != job.service.WhichOneof("probe"):
            raise node.error(f"is a probe, and so is {probe}. Give only one.")


def _check_one_source_of_tasks(fields: Fields) -> None:
    for names in (INPUT_SOURCES, *(("array", field) for field in INDEX_FIELDS)):
        given = [fields[name] for name in names if name in fields]
        if len(given) > 1:
            raise given[1].error(f"says which tasks there are, and so does {given[0].path}. Give only one.")


def _check_has_tasks(own: Fields, fields: Fields) -> None:
    """A generated file whose list came out empty would otherwise run one task, with no input."""
    names = (*INPUT_SOURCES, "array", "task_env", "grid", "each_row")
    lists = [node for key, node in own.items() if snake_case(key) in names]
    if lists and not any(node.value for node in lists) and "task_count" not in fields:
        raise lists[0].error("is empty, so there would be no task. Give it a value, or remove it to run one task.")


def is_extension(key: str) -> bool:
    """Editors read `$schema`, and a key that starts with `x-` can hold anchors."""
    return key == "$schema" or key.startswith("x-")


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def is_list(field: Any) -> bool:
    # Protobuf 7 has dropped `label`, and 5 has no `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == FieldDescriptor.LABEL_REPEATED)


def words_of(enum: Any) -> dict[int, str]:
    """How a file spells the values of an enum: `pack` for PLACEMENT_PACK."""
    return {number: name.lower() for number, name in short_names(enum).items()}


def most_of(name: str) -> int:
    """The highest number that a key takes."""
    return FIELDS[name].maximum if name in FIELDS and FIELDS[name].kind in (Kind.COUNT, Kind.LIMIT) else LARGEST_INT32


def _set(job: FileJob, message: Message, name: str, node: Node, path: str) -> None:
    """Sets the message's field `name` from the node. `path` is how the server's errors would name that field."""
    field: Any = message.DESCRIPTOR.fields_by_name[name]
    target = getattr(message, name)
    if is_map(field):
        for key, entry in node.entries().items():
            job.record_origin(f"{path}[{key!r}]", entry)
            target[to_wire(key)] = _scalar(field.message_type.fields_by_name["value"], entry)
    elif is_list(field) and field.message_type:
        for index, item in enumerate(node.items()):
            _fill(job, target.add(), item, f"{path}[{index}]")
    elif is_list(field):
        if name in ("command", "options") and isinstance(node.value, str) and len(node.value.split()) > 1:
            advice = ", or give a shell line as `run`" if name == "command" else ""
            raise node.error(f"is a list, with one argument an entry. Write it as [a, b]{advice}.")
        read_item = Node.text if field.type == field.TYPE_STRING else partial(_scalar, field)
        target.extend(map(read_item, node.items()))
    elif isinstance(target, Duration):
        target.FromMicroseconds(round(node.seconds() * 1e6))
    elif field.message_type:
        _fill(job, target, node, path)
    else:
        setattr(message, name, _scalar(field, node))


def _fill(job: FileJob, message: Message, node: Node, path: str) -> None:
    job.record_origin(path, node)
    message.SetInParent()
    if isinstance(message, TaskEnv) and not node.entries().get("env", Node(None)).is_mapping:
        message.env.update(node.texts())
        return
    for name, child in node.fields(list(message.DESCRIPTOR.fields_by_name)).items():
        _set(job, message, name, job.record_origin(f"{path}.{name}", child), f"{path}.{name}")


def _scalar(field: Any, node: Node) -> Any:
    if field.full_name in SIZES:
        return node.size()
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return node.script() if field.name in ("run", "setup") else node.text()
        case FieldDescriptor.TYPE_BOOL:
            return node.flag()
        case FieldDescriptor.TYPE_DOUBLE:
            return node.number()
        case FieldDescriptor.TYPE_ENUM:
            return _enum_value(field.enum_type, node)
    return node.integer(most=most_of(field.name))


def _enum_value(enum: Any, node: Node) -> int:
    """Takes the short name, such as `pack`, or the proto's own, such as PLACEMENT_PACK."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    word = node.with_text(re.sub(f"(?i)^{prefix}", "", node.text()))
    return word.choice({name: number for number, name in words_of(enum).items()})


def _parameter(name: str, node: Node) -> Parameter:
    """Its values are a list, or text as `--grid` takes it."""
    if isinstance(node.value, list):
        return Parameter(name=to_wire(name), values=map(Node.text, node.items()))
    try:
        return Parameter(**parameters.parse(to_wire(name), node.text()))
    except Invalid as error:
        raise node.error(error.problem) from None


def _read_secrets(job: FileJob, node: Node) -> None:
    if not node.is_mapping:
        job.secret_names = [item.text() for item in node.items()]
        return
    for name, entry in node.entries().items():
        if entry.value is None:
            job.secret_names.append(name)
        else:
            job.spec.secrets[to_wire(name)] = entry.text()


def _after(node: Node) -> After:
    if not node.is_mapping:
        job, colon, condition = node.text().rpartition(":")
        if not (job if colon else condition):
            raise node.error("names no job. Give an id, a name or `last`.")
        if not colon:
            return After(node.text())
        condition, plus, delay = condition.partition("+")
        return After(job, _condition(node.with_text(condition)) + (_delay(node.with_text(delay)) if plus else ""))
    fields = node.fields(("job_id", "condition", "task_index", "delay"))
    job = str(required(node, fields, "job_id").integer(1, 10**18 - 1))
    task = f".{fields['task_index'].integer(0, 10**9 - 1)}" if "task_index" in fields else ""
    condition = _condition(fields["condition"]) if "condition" in fields else "succeeded"
    return After(job + task, condition + (_delay(fields["delay"]) if "delay" in fields else ""))


def _delay(node: Node) -> str:
    return f"+{node.seconds():.3f}".rstrip("0").rstrip(".") + "s"


def _condition(node: Node) -> str:
    return words_of(Condition.DESCRIPTOR)[_enum_value(Condition.DESCRIPTOR, node)]
