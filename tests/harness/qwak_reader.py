"""`qwak_reader.py WHEEL`: parses our events with Qwak's own generated classes.

Each line of stdin is the name of one of their messages and our bytes in hex. Each line of stdout is what they read.
"""

import importlib
import json
import sys
import types

from google.protobuf import json_format

for package, path in (("frogml", []), ("frogml._proto", [f"{sys.argv[1]}/_proto"])):  # The SDK itself is not there.
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = path
messages = importlib.import_module("frogml._proto.qwak.batch_job.v1.batch_job_events_pb2")

for line in sys.stdin:
    name, data = line.split()
    message = getattr(messages, name).FromString(bytes.fromhex(data))
    print(json.dumps(json_format.MessageToDict(message, preserving_proto_field_name=True)))
