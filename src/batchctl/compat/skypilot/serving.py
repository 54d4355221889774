"""`service`: the readiness probe, the replicas and the port of SkyServe."""

import json
import re
from collections.abc import Callable
from pathlib import PurePath
from string import Template

from batchctl.jobfiles.job import FileJob
from batchctl.jobfiles.nodes import Fields, Node, required
from batchctl.v1.service_service_pb2 import ServiceSpec

# SkyPilot's defaults, in seconds. Its initial delay is the time in which failed probes are ignored.
_TIMES = {
    "initial_delay_seconds": ("start_timeout", 1200),
    "timeout_seconds": ("ready_timeout", 15),
    "endpoint_probe_interval_seconds": ("ready_period", None),
}
_DOWNSCALE_DELAY = 1200
_OF_ITS_LOAD_BALANCER = ("load_balancing_policy", "load_balancer", "tls")
_KEYS = ("readiness_probe", "replicas", "replica_policy", "ports", *_OF_ITS_LOAD_BALANCER)


def read(job: FileJob, task: Fields, loaded: Callable[[Node], object]) -> None:
    """Needs the rest of the task to be read first. `loaded` converts a value as SkyPilot's YAML reader does."""
    fields = task["service"].fields(_KEYS)
    service = job.service = ServiceSpec()
    job.ignore(*map(fields.get, _OF_ITS_LOAD_BALANCER))
    job.spec.name = job.spec.name or re.sub(r"\W", "-", PurePath(job.place.file).stem, flags=re.ASCII).strip("-")
    _read_probe(job, service, required(task["service"], fields, "readiness_probe"), loaded)
    if replicas := fields.get("replicas"):
        if "replica_policy" in fields:
            raise replicas.error("cannot stand beside replica_policy. Give only one of them.")
        service.replicas = job.record_origin("replicas", replicas).integer()
    elif policy := fields.get("replica_policy"):
        _read_policy(job, service, policy)
    resources = task["resources"].entries() if "resources" in task else {}
    ports = fields.get("ports") or resources.get("ports")
    run = task.get("run", Node("")).text()
    if ports and ports.value and "BATCH_PORT" not in run:
        _read_port(job, service, ports, run)


def _read_port(job: FileJob, service: ServiceSpec, ports: Node, run: str) -> None:
    """SkyServe gives each replica a machine. Here replicas can share one only if the port is not fixed."""
    first, *others = ports.items()
    if others or "-" in first.text():
        raise ports.error("a service has one port. Name it as `ports` under `service`.")
    job.ignored = [place for place in job.ignored if place != ports.place]
    port = first.integer(1, 65535)
    if service.replicas > 1 and not any(str(port) in text for text in (run, *job.spec.env.values())):
        remedy = f"If the program always listens on {port}, use `batchctl service create NAME -f FILE --port {port}`."
        job.warn(ports, f"`run` does not name this port, so each replica gets its own in $BATCH_PORT. {remedy}")
    else:
        job.record_origin("port", first)
        service.port = port


def _read_probe(job: FileJob, service: ServiceSpec, node: Node, loaded: Callable[[Node], object]) -> None:
    fields = {"path": node}
    if node.is_mapping:
        fields = node.fields(("path", "post_data", "headers", "consecutive_failure_threshold_timeout", *_TIMES))
    path = job.record_origin("ready_http", required(node, fields, "path")).text()
    service.ready_http = Template(path).safe_substitute(job.spec.env)
    for key, (name, default) in _TIMES.items():
        seconds = job.record_origin(name, fields[key]).seconds() if key in fields else default
        if seconds is not None:
            getattr(service, name).FromMicroseconds(round(seconds * 1e6))
    if body := fields.get("post_data"):
        job.record_origin("ready_body", body)
        service.ready_body = json.dumps(loaded(body), default=str) if body.is_mapping else body.text()
    if headers := fields.get("headers"):
        service.ready_headers.update(job.record_origin("ready_headers", headers).texts())
    if threshold := fields.get("consecutive_failure_threshold_timeout"):
        job.warn(threshold, "has no effect, as batchctl counts failed probes. Use --ready-failures.")


def _read_policy(job: FileJob, service: ServiceSpec, node: Node) -> None:
    fields = node.entries()
    least = job.record_origin("replicas", required(node, fields, "min_replicas")).integer()
    service.replicas = max(least, 1)
    del fields["min_replicas"]
    if not least:
        delay = fields.pop("downscale_delay_seconds", None)
        service.idle_timeout.FromMicroseconds(round((delay.seconds() if delay else _DOWNSCALE_DELAY) * 1e6))
    if fields:
        problem = f"batchctl does not scale by load, so it keeps {service.replicas} and ignores {', '.join(fields)}."
        job.warn(node, f"{problem} `batchctl service scale` changes the number.")
