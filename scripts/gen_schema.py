"""Writes the JSON Schema of the native job file, from the proto and its comments. With --print, only prints it."""

import json
import re
import sys
from pathlib import Path

from google.protobuf.descriptor import FieldDescriptor

from batchctl.jobfiles import native
from batchctl.spec.limits import LARGEST_INT32
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import JobSpec

ROOT = Path(__file__).parent.parent
TEXT = {"type": ["string", "number", "boolean"]}
WHOLE = {"type": ["integer", "string"], "minimum": 0, "pattern": r"^\d+$"}
SCALARS = {
    FieldDescriptor.TYPE_STRING: TEXT,
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_DOUBLE: {"type": ["number", "string"], "minimum": 0, "pattern": r"^[\d.]+$"},
    FieldDescriptor.TYPE_INT32: WHOLE,
    FieldDescriptor.TYPE_INT64: WHOLE,
}
DURATION = {"type": ["string", "number"], "minimum": 0, "pattern": r"^([\d.]+ ?(ms|[dhms])? ?)+$"}
SIZE = {"type": ["string", "integer"], "minimum": 0, "pattern": r"^[\d.]+ ?([KMGTkmgt][Ii]?)?[Bb]?$"}
# The keys that the client expands, which the proto lacks or reads otherwise.
OPTIONS = {
    "array": {"description": "One task for each index: N is 0 to N-1, and A-B is A to B.", **WHOLE}
    | {"pattern": r"^\d+(-\d+)?$"},
    "each_line": {"description": "One task for each line of this file, as BATCH_INPUT.", "type": "string"},
    "each_file": {"description": "One task for each file that matches this glob, as BATCH_INPUT.", "type": "string"},
    "each_row": {"description": "One task for each row of this table, with its cells as variables.", "type": "string"},
    "skip_existing": {"description": "Leave out the files whose output exists.", "type": "boolean"},
    "upload": {"description": "Send this directory as it is now, and start the tasks in a copy.", "type": "string"},
    "output_dir": {"description": "Where BATCH_OUTPUT moves when its task succeeds.", "type": "string"},
    "start_after": {"description": "Start nothing before then: 2h, 23:30 or 2030-01-31T23:30.", **TEXT},
}


def comments():
    """By `Message` and `Message.field`."""
    found, message = {}, ""
    proto = "".join((ROOT / f"proto/batchctl/v1/{name}.proto").read_text() for name in ("spec", "service_service"))
    for comment, line in re.findall(r"((?:^ *//.*\n)+)(.*)", proto, re.MULTILINE):
        if opening := re.match(r"(?:message|enum) (\w+)", line):
            name = message = opening[1]
        else:
            name = f"{message}.{line.partition(' = ')[0].split()[-1]}"
        found[name] = " ".join(comment.replace("// ", "").partition("//\n")[0].split())
    return found


def of_message(message, words):
    properties = {
        field.name: {"description": words[f"{message.name}.{field.name}"], **of_field(field, words)}
        for field in message.fields
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def of_field(field, words):
    if native.is_map(field):
        return {"type": "object", "additionalProperties": of_value(field.message_type.fields_by_name["value"], words)}
    one = of_value(field, words)
    return {"type": "array", "items": one} if native.is_list(field) else one


def of_value(field, words):
    if field.full_name in native.SIZES:
        return SIZE
    if field.enum_type:
        return {"enum": list(native.words_of(field.enum_type).values())}
    if not field.message_type:
        return SCALARS[field.type]
    known = {"Duration": DURATION, "Timestamp": TEXT}
    return known.get(field.message_type.name) or of_message(field.message_type, words)


def schema():
    words = comments()
    job = of_message(JobSpec.DESCRIPTOR, words)
    keys = job["properties"]
    keys |= {name: OPTIONS[name] for name in native.OPTIONS}
    del keys["lists_omitted"]
    keys["kind"] = {"description": "What the document describes. Default: a job.", "enum": ["job", "service"]}
    of_services = of_message(ServiceSpec.DESCRIPTOR, words)["properties"]
    keys |= {name: of_services[name] for name in native.SERVICE_KEYS}
    for name, key in keys.items():
        if (most := native.most_of(name)) < LARGEST_INT32:
            key["maximum"] = most
    keys["workdir"]["description"] = "The directory in which the task starts. Default: the submitter's."
    keys["after"]["description"] += " Each is a job's id, `last` or a name, maybe with a condition, as in :failed."
    keys["after"]["items"] = {"anyOf": [{"type": ["string", "integer"]}, keys["after"]["items"]]}
    keys["task_env"]["items"] = {"anyOf": [keys["task_env"]["items"], {"type": "object", "additionalProperties": TEXT}]}
    keys["grid"] |= {"type": ["array", "object"], "additionalProperties": {"type": [*TEXT["type"], "array"]}}
    keys["secrets"] = {
        "description": "Variables that are never shown. One with no value here has that of the submitter's variable.",
        "type": ["array", "object"],
        "items": {"type": "string"},
        "additionalProperties": {"type": [*TEXT["type"], "null"]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A native job file of batchctl",
        "description": words["JobSpec"],
        **job,
        "patternProperties": {r"^(x-.*|\$schema)$": {}},
    }


if __name__ == "__main__":
    text = json.dumps(schema(), indent=2) + "\n"
    if sys.argv[1:] == ["--print"]:
        sys.stdout.write(text)
    else:
        (ROOT / "docs/job.schema.json").write_text(text)
