"""`skypilot_client.py WHEEL ADDRESS`: calls a server with SkyPilot's own generated client.

It needs a process of its own, since two files cannot define `jobs.v1` in one descriptor pool. Each line of
stdin is `[method, request]`, and each line of stdout is the reply, or the list of replies of a stream.
"""

import importlib
import json
import sys
import types

import grpc
from google.protobuf import json_format

wheel, address = sys.argv[1:]
for package in ("sky", "sky.schemas", "sky.schemas.generated"):  # Their __init__ needs all of SkyPilot.
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [f"{wheel}/{package.replace('.', '/')}"]
messages = importlib.import_module("sky.schemas.generated.jobsv1_pb2")
services = importlib.import_module("sky.schemas.generated.jobsv1_pb2_grpc")
stub = services.JobsServiceStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))


def plain(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


for line in sys.stdin:
    method, fields = json.loads(line)
    try:
        if method == "descriptor":
            answer = messages.DESCRIPTOR.serialized_pb.hex()
        else:
            reply = getattr(stub, method)(getattr(messages, f"{method}Request")(**fields))
            answer = list(map(plain, reply)) if method == "TailLogs" else plain(reply)
    except grpc.RpcError as error:
        answer = error.code().name
    print(json.dumps(answer), flush=True)
