"""Writes jobs as a native job file, which reads back as the same jobs but for what is write-only."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from batchctl import units
from batchctl.jobfiles import native, yaml_printer
from batchctl.jobfiles.job import Job
from batchctl.ostext import from_wire
from batchctl.v1.spec_pb2 import Container

_PASSWORD = Container.DESCRIPTOR.fields_by_name["password"].full_name


def write(jobs: Sequence[Job]) -> str:
    documents = list(map(_document, jobs))
    if len(jobs) > 1:
        documents[0].setdefault("after", [])  # Or the file might read as SkyPilot's, whose jobs run in turn.
    return "---\n".join(map(yaml_printer.document, documents))


def _document(job: Job) -> dict[str, Any]:
    document = _message(job.spec)
    if job.spec.pool:  # That is only where it was submitted. Its tasks run in their workers' directory.
        document.pop("workdir", None)
    if names := sorted({*job.spec.secrets, *job.secret_names}):
        document["secrets"] = list(map(from_wire, names))
    if dependencies := job.after + job.follows:
        document["after"] = [from_wire(f"{after.job}:{after.condition}") for after in dependencies]
    return document | job.options


def _message(message: Message) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for field, value in message.ListFields():
        if native.is_map(field):
            document[field.name] = {from_wire(key): _value(value[key]) for key in sorted(value)}
        elif native.is_list(field):
            document[field.name] = list(map(_value, value))
        elif field.full_name in native.SIZES:
            document[field.name] = _size(value)
        elif field.enum_type:
            document[field.name] = native.words_of(field.enum_type)[value]
        elif field.full_name != _PASSWORD:
            document[field.name] = _value(value)
    return document


def _value(value: Any) -> Any:
    match value:
        case str():
            return from_wire(value)
        case float() if value.is_integer():
            return int(value)
        case Duration():
            seconds = value.ToMicroseconds() / 1e6
            return units.duration(seconds) if seconds.is_integer() else f"{seconds:.6f}".rstrip("0") + "s"
        case Timestamp():
            return value.ToJsonString()
        case Message():
            return _message(value)
    return value


def _size(count: int) -> str:
    power = max(power for power in range(5) if count % 1024**power == 0)
    return f"{count // 1024**power}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
