"""What a server reads, serves and shows to its tasks. Its variables and metrics are taken from a real one."""

import dataclasses
import http.client
import json
import os
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from batchctl.app.config.file import TABLES
from batchctl.app.config.settings import Settings
from batchctl.spec.options import FIELDS
from batchctl.v1.pool_service_pb2 import CreatePoolRequest
from batchctl.v1.pool_service_pb2_grpc import PoolServiceStub
from batchctl.web.server import ROUTES
from harness.cli import Cli
from harness.outside import ROOT
from harness.server import Server

# Only the dashboard's own scripts call these, as they do all that is posted.
_OWN_ROUTES = re.compile(r"/static/.*|/changes|.*/log/(window|search)")
_OWN_VARIABLES = {"BATCHCTL_ATTEMPT", "BATCHCTL_THREADS"}
_WORKER = 'while echo next >&3 && read -r task <&3; do echo "$task"; echo ${!BATCH_*}; echo done >&3; done'


def read():
    keys = json.loads((ROOT / "docs/job.schema.json").read_text())["properties"]
    paths = [route.path for route in ROUTES if "GET" in route.methods and not _OWN_ROUTES.fullmatch(route.path)]
    surface = dict(_settings()) | {f"setting {name}": [] for name in TABLES}
    surface |= {
        f"default of {name}": [str(field.default)] for name, field in FIELDS.items() if field.default is not None
    }
    surface |= {f"key of a job file {key}": [] for key in keys}
    surface |= {"route GET " + re.sub(r"{.*?}", "*", path): [] for path in paths}
    with tempfile.TemporaryDirectory() as directory:
        cli = Cli(Path(directory))
        try:
            server = Server(cli, "--cpus", "2", "--gpu-ids", "0", "--web", "off", "--metrics", "127.0.0.1:0")
            # In this order: a metric shows its labels only once it has counted something.
            return surface | _of_tasks(server) | _of_workers(server) | dict(_metrics(server))
        finally:
            cli.clean_up()


def _settings():
    for setting in dataclasses.fields(Settings):
        if setting.metadata:
            default = str(setting.default).replace(os.path.dirname(sys.executable), "PYTHON_DIRECTORY")
            yield f"setting {setting.name}", [f"default {default}"]


def _of_tasks(server):
    def variables(**spec):
        entries = server.output_of(command=["env", "-0"], **spec).split("\0")[:-1]
        return {entry.partition("=")[0] for entry in entries} - _OWN_VARIABLES

    usual = variables(inputs=["one"], output_dir="out", workdir=str(server.cli.directory), resources={"gpus": 1})
    of_gangs = variables(gang=2) - usual
    return {f"variable of a {of} {name}": [] for of, names in (("task", usual), ("gang", of_gangs)) for name in names}


def _of_workers(server):
    pool = {"name": "pool", "size": 1, "worker": {"run": _WORKER}}
    PoolServiceStub(server.channel).CreatePool(CreatePoolRequest(spec=pool))
    task, variables = server.output_of(pool="pool").splitlines()
    keys = {f"key of a worker's task {key}": [type(value).__name__] for key, value in json.loads(task).items()}
    return keys | {f"variable of a worker {name}": [] for name in variables.split()}


def _metrics(server):
    with closing(http.client.HTTPConnection(re.search(r"http://(\S+)/metrics", server.output)[1])) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    for family in families:
        if family.name.startswith("batchctl_") and not family.name.endswith("_created"):
            pairs = {pair for sample in family.samples for pair in sample.labels.items() if pair[0] != "le"}
            # A gauge has all its values from the start, and the others only those that have occurred.
            labels = {f"{label}={value}" if family.type == "gauge" else f"by {label}" for label, value in pairs}
            suffix = "_total" if family.type == "counter" else ""
            yield f"metric {family.name}{suffix}", [family.type, *sorted(labels)]
