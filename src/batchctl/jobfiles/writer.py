"""Writes jobs as a native job file, which reads back as the same jobs but for what is write-only."""

import io
import re
from collections.abc import Sequence
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from batchctl import units
from batchctl.jobfiles import native
from batchctl.jobfiles.job import Job
from batchctl.ostext import from_wire
from batchctl.v1.spec_pb2 import Container

_PASSWORD = Container.DESCRIPTOR.fields_by_name["password"].full_name
# Text that a reader of YAML 1.1 would take for something else.
_MISLEADING = re.compile(r"y|n|yes|no|on|off|[-+]?\d[\d_]*(:[\d_.]+)+", re.IGNORECASE)


def write(jobs: Sequence[Job]) -> str:
    yaml, out = YAML(pure=True), io.StringIO()
    yaml.width = 2**31
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump_all(list(map(_document, jobs)), out)
    return out.getvalue()


def _document(job: Job) -> dict[str, Any]:
    document = _message(job.spec)
    if names := sorted({*job.spec.secrets, *job.secret_names}):
        document["secrets"] = list(map(_text, names))
    if job.after:
        document["after"] = [_text(f"{after.job}:{after.condition}") for after in job.after]
    return document | {name: _text(value) if isinstance(value, str) else value for name, value in job.options.items()}


def _message(message: Message) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for field, value in message.ListFields():
        if native.is_map(field):
            document[field.name] = {_text(key): _value(value[key]) for key in sorted(value)}
        elif native.is_list(field):
            document[field.name] = list(map(_value, value))
        elif field.full_name in native.SIZES:
            document[field.name] = _size(value)
        elif field.full_name != _PASSWORD:
            document[field.name] = _value(value)
    return document


def _value(value: Any) -> Any:
    match value:
        case str():
            return _text(value)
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


def _text(wire: str) -> Any:
    text = from_wire(wire)
    if text.isprintable() and not _MISLEADING.fullmatch(text):
        return text
    fits_a_block = "\n" in text and re.sub("[\n\t]", "", text).isprintable() and not text[0].isspace()
    return LiteralScalarString(text) if fits_a_block and not text.endswith("\n\n") else DoubleQuotedScalarString(text)
