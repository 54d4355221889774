"""Reads what a Cloud Batch job asks of its machines: their shape, disks and buckets."""

from collections.abc import Mapping
from typing import NamedTuple

from batchctl.compat import machine_types
from batchctl.errors import quoted
from batchctl.jobfiles.job import FileJob
from batchctl.jobfiles.nodes import Fields, Node, required
from batchctl.spec import gpu_types

_DISK = "image snapshot type size_gb disk_interface"
_POLICY = (
    "allowed_machine_types machine_type min_cpu_platform provisioning_model accelerators boot_disk disks reservation"
)
# The keys below each key that holds a message.
_KEYS_OF = {
    "allocation_policy": "location instance instances instance_templates provisioning_models service_account_email "
    "service_account labels network placement tags instance_flexibility_policy",
    "instances": "policy instance_template install_gpu_drivers install_ops_agent block_project_ssh_keys",
    "instance": _POLICY,
    "policy": _POLICY,
    "accelerators": "type count install_gpu_drivers driver_version",
    "disks": "new_disk existing_disk device_name",
    "boot_disk": _DISK,
    "new_disk": _DISK,
    "location": "allowed_locations denied_locations",
    "service_account": "email scopes",
    "network": "network_interfaces",
    "network_interfaces": "network subnetwork no_external_ip_address nic_type",
    "placement": "collocation max_distance",
    "instance_flexibility_policy": "instance_selections",
    "logs_policy": "destination logs_path cloud_logging_option",
    "cloud_logging_option": "use_generic_task_monitored_resource",
    "notification": "pubsub_topic message",
    "notifications": "pubsub_topic message",
    "message": "type new_job_state new_task_state",
}
_SOURCES = ("gcs", "nfs", "pd", "device_name")
_PREEMPTIBLE = ("SPOT", "2", "PREEMPTIBLE", "3")  # by name and by number


class Disk(NamedTuple):
    """The storage behind a volume: a disk, a bucket or an NFS share."""

    source: str  # empty for a new one
    is_existing: bool = False  # Cloud Batch mounts an existing persistent disk read-only, whatever the options say.


def read_machines(job: FileJob, allocation: Node | None, task: Fields, tasks_per_node: Node | None) -> None:
    """Reads the task's shape and volumes, which depend on the machine's GPUs and disks."""
    policy = _instance_policy(job, allocation) if allocation else {}
    if gpus := _gpus_of_machine(job, policy):
        sharers = (tasks_per_node.integer() if tasks_per_node else 0) or 1
        job.spec.resources.gpus = gpus // sharers or max(1000 * gpus // sharers, 1) / 1000
    if compute := task.get("compute_resource"):
        _read_compute(job, compute)
    attached = [(node, *_disk(job, node)) for node in policy.get("disks", Node([])).items()]
    disks = {name: disk for _, name, disk in attached}
    mounted = {_read_volume(job, node, disks) for node in task.get("volumes", Node([])).items()}
    job.ignore(*(node for node, name, _ in attached if name not in mounted))


def _instance_policy(job: FileJob, allocation: Node) -> Fields:
    fields = _ignore_all_but(job, "allocation_policy", allocation, "instances", "instance")
    node = fields.get("instance")
    if instances := fields.get("instances", Node([])).items():
        job.ignore(node, *instances[1:])  # Cloud Batch too reads only the first.
        node = _ignore_all_but(job, "instances", instances[0], "policy").get("policy")
    if not node:
        return {}
    policy = _ignore_all_but(job, "policy", node, "accelerators", "disks", "provisioning_model")
    # Cloud Batch runs a task of a preempted machine again only if its retries allow. Without them it must not go.
    model, spec = policy.get("provisioning_model"), job.spec
    is_retried = spec.lost_retries if spec.HasField("lost_retries") else spec.retries
    if model and is_retried and model.text().upper() in _PREEMPTIBLE:
        job.record_origin("preemptible", model)
        spec.preemptible = True
    else:
        job.ignore(model)
    return policy


def _gpus_of_machine(job: FileJob, policy: Fields) -> int:
    total, models = 0, []
    for node in policy.get("accelerators", Node([])).items():
        accelerator = _ignore_all_but(job, "accelerators", job.record_origin("resources.gpus", node), "count", "type")
        total += accelerator.get("count", Node("1")).integer()
        if (model := accelerator.get("type")) and gpu_types.is_valid(model.text()):
            models.append(job.record_origin("resources.gpu_type", model).text())
        else:
            job.ignore(model)
    if total and models:
        job.spec.resources.gpu_type = gpu_types.preferring(models)
    if total or "machine_type" not in policy:
        return total
    return machine_types.gpus_of(job, policy["machine_type"])


def _read_compute(job: FileJob, node: Node) -> None:
    fields, shape = node.fields(("cpu_milli", "memory_mib", "gpu_count", "boot_disk_mib")), job.spec.resources
    job.ignore(fields.get("boot_disk_mib"))
    if "cpu_milli" in fields and (milli := job.record_origin("resources.cpus", fields["cpu_milli"]).integer()):
        shape.cpus = milli / 1000
    if "memory_mib" in fields and (mib := job.record_origin("resources.memory", fields["memory_mib"]).integer()):
        shape.memory = mib * 1024**2
        job.spec.soft_memory = True  # It says how many tasks fit a machine, and files give as little as 16.
    if "gpu_count" in fields and (gpus := fields["gpu_count"].integer()):
        job.record_origin("resources.gpus", fields["gpu_count"])
        shape.gpus = gpus


def _disk(job: FileJob, node: Node) -> tuple[str, Disk]:
    fields = _ignore_all_but(job, "disks", node, "device_name", "existing_disk")
    new = _fields_of("new_disk", fields["new_disk"]) if "new_disk" in fields else {}
    content = fields.get("existing_disk") or new.get("snapshot") or new.get("image")
    source = f"disk://{job.literal(content)}" if content else ""
    return fields.get("device_name", Node("")).text(), Disk(source, is_existing="existing_disk" in fields)


def _read_volume(job: FileJob, node: Node, disks: Mapping[str, Disk]) -> str | None:
    """Returns the name of the device that it mounts, if any."""
    fields = node.fields((*_SOURCES, "mount_path", "mount_options"))
    if len(kinds := [kind for kind in _SOURCES if kind in fields]) != 1:
        raise node.error(f"has {len(kinds)} sources. Give one of gcs, nfs and deviceName.")
    job.record_origin(f"volumes[{len(job.spec.volumes)}]", node)
    options = fields.get("mount_options", Node([]))
    words = {word for item in options.items() for word in item.text().replace(",", " ").split()}
    if words - {"ro", "rw", "-o"}:
        job.ignore(options)
    disk = _disk_volume(job, kinds[0], fields[kinds[0]], disks)
    if disk.is_existing and "rw" in words:
        job.warn(options, "rw has no effect, as Cloud Batch mounts an existing disk read-only.")
    job.spec.volumes.add(
        source=disk.source,
        mount_path=job.literal(required(node, fields, "mount_path")),
        read_only=disk.is_existing or "ro" in words,
    )
    return fields["device_name"].text() if "device_name" in fields else None


def _disk_volume(job: FileJob, kind: str, node: Node, disks: Mapping[str, Disk]) -> Disk:
    match kind:
        case "gcs":
            path = job.literal(required(node, node.fields(("remote_path",)), "remote_path"))
            return Disk(f"gs://{path.removeprefix('gs://')}")
        case "nfs":
            fields = node.fields(("server", "remote_path"))
            server, path = (job.literal(required(node, fields, name)) for name in ("server", "remote_path"))
            return Disk(f"nfs://{server}/{path.lstrip('/')}")
        case "pd":
            fields = node.fields(("disk", "device", "existing"))
            exists = fields.get("existing", Node("false")).flag()
            return Disk(f"disk://{job.literal(required(node, fields, 'disk'))}" if exists else "", exists)
    # A device that no policy names is attached by an instance template.
    if not node.text():
        raise node.error(f"is empty. Name one of the disks, such as {quoted(next(iter(disks), 'data'))}.")
    return disks.get(node.text(), Disk(f"disk://{node.text()}"))


def ignore(job: FileJob, fields: Fields, name: str) -> None:
    """Lists the key in the warning about ignored keys. A misspelt key below it is still refused."""
    if name in fields:
        _check_spelling(name, fields[name])
        job.ignore(fields[name])


def _ignore_all_but(job: FileJob, name: str, node: Node, *wanted: str) -> Fields:
    """Returns all the fields of the message under the key `name`."""
    fields = _fields_of(name, node)
    for key in fields:
        if key not in wanted:
            ignore(job, fields, key)
    return fields


def _fields_of(name: str, node: Node) -> Fields:
    """Google's Python client spells `type` as `type_`."""
    known = _KEYS_OF[name].split()
    fields = node.fields(known + ["type_"] * ("type" in known))
    if (other := fields.pop("type_", None)) and fields.setdefault("type", other) is not other:
        raise other.error("is given twice, also as type. Remove one.")
    return fields


def _check_spelling(name: str, node: Node) -> None:
    for item in node.items() if name in _KEYS_OF else ():
        if item.is_mapping:
            for key, child in _fields_of(name, item).items():
                _check_spelling(key, child)
