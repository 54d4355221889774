"""The shape of a task, and the keys that only describe a cloud. Those are still checked for their spelling."""

from batchctl.jobfiles.job import Job
from batchctl.jobfiles.nodes import Fields, Node

_DISK = "image snapshot type size_gb disk_interface"
_POLICY = (
    "allowed_machine_types machine_type min_cpu_platform provisioning_model accelerators boot_disk disks reservation"
)
# The keys below each key that holds a message.
_BELOW = {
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


def read(job: Job, allocation: Node | None, compute: Node | None, tasks_per_node: Node | None) -> dict[str, str]:
    """Returns the source of each attached disk, by its device name."""
    policy = _instance_policy(job, allocation) if allocation else {}
    if gpus := _gpus_of_machine(job, policy):
        sharers = (tasks_per_node.integer() if tasks_per_node else 0) or 1
        job.spec.resources.gpus = gpus // sharers or max(1000 * gpus // sharers, 1) / 1000
    if compute:
        _read_compute(job, compute)
    return dict(_disk(job, node) for node in policy.get("disks", Node([])).items())


def pass_over(job: Job, fields: Fields, name: str) -> None:
    if name in fields:
        _check_spelling(name, fields[name])
        job.ignore(fields[name])


def _check_spelling(name: str, node: Node) -> None:
    for item in node.items() if name in _BELOW else ():
        if item.is_mapping:
            for key, child in _fields(name, item).items():
                _check_spelling(key, child)


def _fields(name: str, node: Node) -> Fields:
    """Google's Python client spells `type` as `type_`."""
    known = _BELOW[name].split()
    return {key.removesuffix("_"): child for key, child in node.fields(known + ["type_"] * ("type" in known)).items()}


def _taking(job: Job, name: str, node: Node, *wanted: str) -> Fields:
    """The fields of a message, with all but the `wanted` passed over."""
    fields = _fields(name, node)
    for key in fields:
        if key not in wanted:
            pass_over(job, fields, key)
    return fields


def _instance_policy(job: Job, allocation: Node) -> Fields:
    fields = _taking(job, "allocation_policy", allocation, "instances", "instance")
    node = fields.get("instance")
    if instances := fields.get("instances", Node([])).items():
        job.ignore(node, *instances[1:])  # Cloud Batch too reads only the first.
        node = _taking(job, "instances", instances[0], "policy").get("policy")
    return _taking(job, "policy", node, "accelerators", "disks") if node else {}


def _gpus_of_machine(job: Job, policy: Fields) -> int:
    total = 0
    for node in policy.get("accelerators", Node([])).items():
        total += (
            _taking(job, "accelerators", job.take("resources.gpus", node), "count").get("count", Node("1")).integer()
        )
    if total or "machine_type" not in policy:
        return total
    return job.gpus_of_machine(policy["machine_type"])


def _read_compute(job: Job, node: Node) -> None:
    fields, shape = node.fields(("cpu_milli", "memory_mib", "gpu_count", "boot_disk_mib")), job.spec.resources
    job.ignore(fields.get("boot_disk_mib"))
    if "cpu_milli" in fields and (milli := job.take("resources.cpus", fields["cpu_milli"]).integer()):
        shape.cpus = milli / 1000
    if "memory_mib" in fields and (mib := job.take("resources.memory", fields["memory_mib"]).integer()):
        shape.memory = mib * 1024**2
        job.spec.soft_memory = True  # It says how many tasks fit a machine, and files give as little as 16.
    if "gpu_count" in fields and (gpus := fields["gpu_count"].integer()):
        job.take("resources.gpus", fields["gpu_count"])
        shape.gpus = gpus


def _disk(job: Job, node: Node) -> tuple[str, str]:
    fields = _taking(job, "disks", node, "device_name", "existing_disk")
    new = _fields("new_disk", fields["new_disk"]) if "new_disk" in fields else {}
    content = fields.get("existing_disk") or new.get("snapshot") or new.get("image")
    return fields.get("device_name", Node("")).text(), f"disk://{job.literal(content)}" if content else ""
