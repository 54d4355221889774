"""Writes docs/reference/api.md from the protos' comments, and commands.md beside it from the commands' help.

With --check, it only fails if they are stale. It needs buf, which scripts/install_peers.sh installs.
"""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorSet

from batchctl.api.auth import role_needed
from batchctl.cli.main import app

ROOT = Path(__file__).parent.parent
NOTICE = "<!-- scripts/gen_references.py writes this page. Edit {}, and run it. -->"
API_OPENING = """\
[gRPC conventions](grpc.md) has the rules of all calls, and [the guide](../guides/grpc.md) a grpcurl line for each.
*Needs* is the lowest [role](../guides/access.md#create-a-token) that may call. `Timestamp` and `Duration` are those of
`google.protobuf`."""
CLI_OPENING = """\
[Command-line conventions](cli.md) explains ids, durations, sizes and exit codes. An option with `...` can be repeated.
`batchctl COMMAND --help` prints the same as this page."""
# An RPC's heading says as much as these openings of its messages' comments.
BOILERPLATE = re.compile(r"(The request|The reply|One message) of \w+\. ?")


def table(header, rows):
    lines = ["| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def link(text, heading):
    return f"[{text}](#{re.sub(r'[^a-z0-9_-]', '', heading.lower().replace(' ', '-'))})"


def page(paragraphs):
    return "\n\n".join(filter(None, paragraphs)) + "\n"


class Protos:
    """Our services, messages and enums, with their comments."""

    def __init__(self):
        buf = shutil.which("buf", path=ROOT / ".tools/conda/bin") or shutil.which("buf")
        if not buf:
            sys.exit("error: this needs buf. Run scripts/install_peers.sh.")
        image = subprocess.check_output([buf, "build", "--exclude-imports", "--output", "-"], cwd=ROOT)
        self.services, self.types, self._comments = {}, {}, {}
        for file in FileDescriptorSet.FromString(image).file:
            by_path = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}
            self._walk(file, f".{file.package}", (), by_path)
        self.rpc_of = {
            name: method.name
            for service in self.services.values()
            for method in service.method
            for name in (method.input_type, method.output_type)
        }

    def comment(self, *names):
        return inspect.cleandoc("\n" + self._comments[".".join(names)])

    def _walk(self, parent, name, path, by_path):
        """A comment is filed under the field numbers and positions that lead to what it is about."""
        for field, children in parent.ListFields():
            if field.name not in ("service", "method", "message_type", "nested_type", "field", "enum_type", "value"):
                continue
            for position, child in enumerate(children):
                child_name, child_path = f"{name}.{child.name}", (*path, field.number, position)
                self._comments[child_name] = by_path.get(child_path, "")
                if field.name == "service":
                    self.services[child_name] = child
                elif field.name.endswith("_type"):
                    self.types[child_name] = child
                self._walk(child, child_name, child_path, by_path)


def short(name):
    return re.sub(r"^(\.[a-z]\w*)+\.", "", name)


def is_map(described):
    return isinstance(described, DescriptorProto) and described.options.map_entry


def type_of(protos, field):
    if not field.type_name:
        return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.type_name not in protos.types:
        return short(field.type_name)
    if is_map(entry := protos.types[field.type_name]):
        return "map of {} to {}".format(*(type_of(protos, part) for part in entry.field))
    return link(short(field.type_name), protos.rpc_of.get(field.type_name, short(field.type_name)))


def fields_of(protos, name):
    message = protos.types[name]
    for field in message.field:
        kind = type_of(protos, field)
        if field.proto3_optional:
            kind = f"optional {kind}"
        elif field.HasField("oneof_index"):
            kind += f", one of `{message.oneof_decl[field.oneof_index].name}`"
        elif field.label == field.LABEL_REPEATED and not is_map(protos.types.get(field.type_name)):
            kind = f"repeated {kind}"
        yield f"`{field.name}`", kind, protos.comment(name, field.name)


def servicer_of(name):
    native = re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    module = "compat.skypilot.service" if name == "JobsService" else f"api.services.{native}"
    return getattr(importlib.import_module(f"batchctl.{module}"), name)


def about_rpc(protos, service, method):
    role = role_needed(getattr(servicer_of(short(service)), method.name)).name.lower().replace("_", "-")
    yield f"### {method.name}"
    yield f"{protos.comment(service, method.name)} *Needs:* {role}."
    rows = []
    for side, name, is_stream in (
        ("Request", method.input_type, method.client_streaming),
        ("Reply", method.output_type, method.server_streaming),
    ):
        if remark := BOILERPLATE.sub("", protos.comment(name)):
            yield f"*{side}:* {remark}"
        rows += [(f"{side} stream" if is_stream else side, *row) for row in fields_of(protos, name)]
    yield table(["In", "Field", "Type", "Meaning"], rows)


def about_type(protos, name):
    yield f"### {short(name)}"
    yield protos.comment(name)
    if isinstance(described := protos.types[name], DescriptorProto):
        yield table(["Field", "Type", "Meaning"], fields_of(protos, name))
    else:
        rows = [(f"`{value.name}`", str(value.number), protos.comment(name, value.name)) for value in described.value]
        yield table(["Value", "Number", "Meaning"], rows)


def api_reference():
    protos = Protos()
    services = sorted(protos.services.items(), key=lambda item: (item[1].name != "JobService", item[0]))
    yield from ("# API reference", NOTICE.format("the comments in proto/"), API_OPENING)
    index = [(link(name[1:], name), ", ".join(link(m.name, m.name) for m in each.method)) for name, each in services]
    yield table(["Service", "RPCs"], index)
    for name, service in services:
        yield from (f"## {name[1:]}", protos.comment(name))
        for method in service.method:
            yield from about_rpc(protos, name, method)
    yield "## Messages and enums"
    for name in sorted(protos.types.keys() - protos.rpc_of.keys(), key=short):
        if not is_map(protos.types[name]):
            yield from about_type(protos, name)


def commands_of(group, words=()):
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, (*words, word))
        else:
            yield " ".join((*words, word)), command


def usage_of(option):
    usage = ", ".join(option.opts) + ("" if option.is_flag else f" {option.metavar}")
    return f"{usage} ..." if option.multiple else usage


def cli_reference():
    commands = dict(commands_of(app))
    yield from ("# Command reference", NOTICE.format("the commands in src/batchctl/cli/commands/"), CLI_OPENING)
    index = [(link(f"`{name}`", name), re.split(r"(?<=\.)\s", each.help)[0]) for name, each in commands.items()]
    yield table(["Command", "What it does"], index)
    first_with = {}
    for name, command in commands.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        options = []
        for heading, listed in command.sections(command.params).items():
            options += [(f"**{heading}**", "")] if options else []
            options += [(f"`{usage_of(each)}`", each.help) for each in listed]
        usage = " ".join(["batchctl", name, *(["[OPTIONS]"] if options else []), *arguments])
        yield from (f"## {name}", f"`{usage}`", command.help)
        meanings = [(f"`{what}`", each.help) for what, each in zip(arguments, command.arguments, strict=True)]
        rows = (*meanings, *options)
        if len(rows) > 2 and (twin := first_with.setdefault(rows, name)) != name:
            yield f"It takes the same as {link(f'`{twin}`', twin)}."
        else:
            yield table(["Argument or option", "Meaning"], rows)


if __name__ == "__main__":
    for name, paragraphs in (
        ("docs/reference/api.md", api_reference()),
        ("docs/reference/commands.md", cli_reference()),
    ):
        text = page(paragraphs)
        if sys.argv[1:] != ["--check"]:
            (ROOT / name).write_text(text)
        elif text != (ROOT / name).read_text():
            sys.exit(f"error: {name} is stale. Run `scripts/dev.sh python scripts/gen_references.py`.")
