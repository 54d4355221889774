"""Writes jobs as a native job file, for `--dry-run`. It leaves out the values of secrets, and passwords.

This module chooses how each value is spelled, and PyYAML's emitter writes the text.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from batchctl import units
from batchctl.jobfiles import native
from batchctl.jobfiles.job import FileJob
from batchctl.v1.spec_pb2 import Container
from batchctl.wire_text import from_wire

_PASSWORD = Container.DESCRIPTOR.fields_by_name["password"].full_name
_LARGEST_PRETTY_JOB = 64 * 1024
_RESOLVER = yaml.resolver.Resolver()
# The resolver knows what is not text in YAML 1.1. These are not text in YAML 1.2, or to some of its readers.
_NEEDS_QUOTES = re.compile(r"[yYnN]|[-+.]?\d[\d._]*+([eE][-+]?\d+)?|0o\d+")


class _PrettyDumper(yaml.SafeDumper):
    """Indents lists, and prints a script as a block even if it has tabs or spaces at the end of a line."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def analyze_scalar(self, scalar: str) -> Any:
        analysis = super().analyze_scalar(scalar)
        analysis.allow_block = bool(scalar[:1].strip()) and re.sub("[\n\t]", "", scalar).isprintable()
        return analysis


def write(jobs: Sequence[FileJob]) -> str:
    documents = list(map(_document, jobs))
    if len(jobs) > 1:
        documents[0].setdefault("after", [])  # Only a native file has this key, so it is read back as one.
    # The emitter that is written in Python would take many seconds over a long list.
    is_small = sum(job.spec.ByteSize() for job in jobs) <= _LARGEST_PRETTY_JOB
    dumper = _PrettyDumper if is_small else getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return str(yaml.emit(_stream(documents), Dumper=dumper, allow_unicode=True, width=2**31 - 1))


def _stream(documents: list[dict[str, Any]]) -> Iterator[yaml.Event]:
    """`yaml.dump` would first build an object for each value, which takes most of the time and memory of a dry run."""
    yield yaml.StreamStartEvent()
    for document in documents:
        yield yaml.DocumentStartEvent()
        yield from _events(document)
        yield yaml.DocumentEndEvent()
    yield yaml.StreamEndEvent()


def _events(value: object) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield _text(value)
    elif isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, implicit=True)
        for key, entry in value.items():
            yield _text(key)
            yield from _events(entry)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, implicit=True)
        for item in value:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        yield yaml.ScalarEvent(None, None, (True, False), str(value).lower())


def _text(text: str) -> yaml.ScalarEvent:
    """A string, in quotes if any YAML reader would take it for something else."""
    if not text.isascii() and re.search("[\udc80-\udcff]", text):  # bytes that are not UTF-8
        encoded = base64.b64encode(text.encode(errors="surrogateescape")).decode()
        return yaml.ScalarEvent(None, "tag:yaml.org,2002:binary", (False, False), encoded)
    tag = _RESOLVER.resolve(yaml.ScalarNode, text, (True, False))
    may_be_plain = tag == _RESOLVER.DEFAULT_SCALAR_TAG and not _NEEDS_QUOTES.fullmatch(text)
    style = None
    if "\n" in text:
        style = "|"
    elif not text.isprintable():
        style = '"'
    return yaml.ScalarEvent(None, None, (may_be_plain, True), text, style=style)


def _document(job: FileJob) -> dict[str, Any]:
    document = _message(job.spec)
    if job.service:
        document = {"kind": "service", **document, **_message(job.service)}
    if job.spec.pool:  # Its `workdir` is only where it was submitted. Its tasks run in their workers' directory.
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
