"""Reads Cloud Batch's job: its one task group, its runnables, which become steps, and its retries."""

import re
from collections.abc import Mapping

from google.protobuf.duration_pb2 import Duration

from batchctl.compat.cloudbatch import allocation
from batchctl.jobfiles.job import After, FileJob
from batchctl.jobfiles.nodes import Fields, Node, required, snake_case
from batchctl.spec import limits
from batchctl.spec.spec import CLOUD_BATCH_HOSTS_FILE
from batchctl.v1.spec_pb2 import JobSpec, Step, TaskEnv

# Cloud Batch's own codes for a machine that was preempted, stopped reporting, rebooted or was replaced.
_LOST = {50001, 50002, 50003, 50004, 50006}
_LISTABLE = {*range(1, 256), *limits.RESERVED_CODES}
_RETRIES_THESE = {"RETRY_TASK": True, "FAIL_TASK": False, "1": True, "2": False}
_KINDS = ("script", "container", "barrier")
_FLAGS = ("ignore_exit_status", "background", "always_run")
_KEYS = (*_KINDS, *_FLAGS, "environment", "timeout", "display_name", "labels")
_CONTAINER_KEYS = (
    *("image_uri", "commands", "entrypoint", "volumes", "options", "block_external_network"),
    *("username", "password", "enable_image_streaming"),
)
_SECRET_NAME = re.compile(r"projects/[^/]+/secrets/[^/]+/versions/[^/]+")
_SHELL = "/bin/sh"
_OUTPUT_ONLY = ("uid", "status", "create_time", "update_time")
_CLOUD = ("logs_policy", "notification", "notifications")
KEYS = (
    *("name", "priority", "task_groups", "labels", "allocation_policy", "dependencies", "scheduling_policy"),
    *_OUTPUT_ONLY,
    *_CLOUD,
)
_REQUEST_KEYS = ("job", "job_id", "parent", "request_id")
_GROUP_CLOUD = ("task_count_per_node", "permissive_ssh", "run_as_non_root", "service_account")
_GROUP_KEYS = (
    *("name", "task_spec", "task_count", "parallelism", "scheduling_policy", "task_environments"),
    *("require_hosts_file", "allocation_policy", "labels", *_GROUP_CLOUD),
)
_TASK_KEYS = (
    *("runnables", "compute_resource", "max_run_duration", "max_retry_count", "lifecycle_policies"),
    *("environment", "environments", "volumes"),
)
_AT_ONCE = {"AS_SOON_AS_POSSIBLE": False, "SCHEDULING_POLICY_UNSPECIFIED": False, "0": False, "1": False}
_CONDITIONS = {
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "FINISHED": "finished",
    "1": "succeeded",
    "2": "failed",
    "3": "finished",
}
_UNSET_VARIABLES = re.compile(r"\bBATCH_(?:JOB_UID|NODE_INDEX|NODE_COUNT|MAIN_NODE_HOSTNAME)\b")


def read(document: Node) -> FileJob:
    if is_request(document):
        request = document.fields(_REQUEST_KEYS)
        job = _job(required(document, request, "job"))
        job.ignore(request.get("parent"), request.get("request_id"))
        if node := request.get("job_id"):
            job.ignored += filter(None, [job.origins.get("name")])
            job.spec.name = job.record_origin("name", node).text()
        return job
    return _job(document)


def translate(job: Mapping[str, object]) -> FileJob:
    """Reads the proto3 JSON of a Job message. A BadFile then has a path, but no file or line."""
    return read(Node.from_python(job))


def is_request(document: Node) -> bool:
    """Whether it is a CreateJobRequest, which holds the job."""
    keys = set(map(snake_case, document.entries()))
    return "job" in keys and keys <= set(_REQUEST_KEYS)


def _job(document: Node) -> FileJob:
    job, fields = FileJob(document.place), document.fields(KEYS)
    groups = fields["task_groups"].items() if "task_groups" in fields else []
    if not groups:
        raise document.error("has no taskGroups, so there is nothing to run. Add one, with a taskSpec.")
    if len(groups) > 1:
        raise groups[1].error("a job has one task group, as in Cloud Batch. Make a job of each.")
    if node := fields.get("name"):
        job.spec.name = job.record_origin("name", node).text().rpartition("/")[2]
    # Left at our default, a job with no priority would outrank those with 1 to 49.
    job.spec.priority = fields.get("priority", Node("0")).integer(most=limits.HIGHEST_PRIORITY)
    if node := fields.get("scheduling_policy"):
        node.choice(_AT_ONCE)
    if node := fields.get("dependencies"):
        job.after = [after for one in job.record_origin("after", node).items() for after in _dependencies(one)]
    job.ignore(*map(fields.get, _OUTPUT_ONLY))
    for name in _CLOUD:
        allocation.ignore(job, fields, name)
    _read_group(job, groups[0], fields)
    return job


def _dependencies(node: Node) -> list[After]:
    items = required(node, node.fields(("items",)), "items")
    return [After(name.rpartition("/")[2], how.choice(_CONDITIONS)) for name, how in items.entries().items()]


def _read_group(job: FileJob, node: Node, of_job: Fields) -> None:
    group = node.fields(_GROUP_KEYS)
    task_node = required(node, group, "task_spec")
    task = task_node.fields(_TASK_KEYS)
    for labels in filter(None, (of_job.get("labels"), group.get("labels"))):
        job.spec.labels.update(job.record_origin("labels", labels).texts())
    for name in _GROUP_CLOUD:
        allocation.ignore(job, group, name)
    job.ignore(group.get("name"))
    count = _read_tasks(job, group)
    if variables := task.get("environments"):
        job.spec.env.update(job.record_origin("env", variables).texts())
    if environment := task.get("environment"):
        _read_environment(job, job.spec, environment, "")
    barrier = _read_runnables(job, required(task_node, task, "runnables"))
    _read_gang(job, group, count, barrier)
    _check_variables(job)
    if limit := task.get("max_run_duration"):
        job.spec.timeout.CopyFrom(_duration(limit))
    _read_retries(job, task)
    policy = group.get("allocation_policy") or of_job.get("allocation_policy")
    job.ignore(of_job.get("allocation_policy") if "allocation_policy" in group else None)
    allocation.read_machines(job, policy, task, group.get("task_count_per_node"))


def _read_tasks(job: FileJob, group: Fields) -> int:
    """Returns how many there are."""
    spec = job.spec
    if environments := group.get("task_environments"):
        for index, node in enumerate(job.record_origin("task_env", environments).items()):
            _read_environment(job, spec.task_env.add(), node, f"task_env[{index}].")
    if "task_count" in group and (count := job.record_origin("task_count", group["task_count"]).integer()):
        if not spec.task_env:
            spec.task_count = count
        elif count != len(spec.task_env):
            job.warn(group["task_count"], "has no effect: there is a task for each of the taskEnvironments.")
    if "parallelism" in group:
        spec.max_parallel = job.record_origin("max_parallel", group["parallelism"]).integer()
    if policy := group.get("scheduling_policy"):
        spec.in_order = job.record_origin("in_order", policy).choice({**_AT_ONCE, "IN_ORDER": True, "2": True})
        if spec.in_order and spec.max_parallel > 1:
            raise policy.error("IN_ORDER runs one task at a time, but parallelism allows more. Set that to 1.")
    return len(spec.task_env) or spec.task_count or 1


def _read_gang(job: FileJob, group: Fields, count: int, barrier: Node | None) -> None:
    hosts = group.get("require_hosts_file")
    if hosts and not hosts.flag():
        hosts = None
    if cause := barrier or hosts:
        at_once = 1 if job.spec.in_order else job.spec.max_parallel
        if 0 < at_once < count:
            raise cause.error(f"needs all {count} tasks to run at once. Set parallelism to that, and drop IN_ORDER.")
        job.record_origin("gang", cause)
        job.spec.gang = count
        for name in ("task_count", "max_parallel", "in_order"):
            job.spec.ClearField(name)


def _read_runnables(job: FileJob, runnables: Node) -> Node | None:
    """Returns the first barrier."""
    barriers = []
    for node in job.record_origin("steps", runnables).items():
        fields = node.fields(_KEYS)
        step, path = Step(), f"steps[{len(job.spec.steps)}]"
        kinds = [kind for kind in _KINDS if kind in fields]
        if len(kinds) != 1:
            found = f"both {kinds[0]} and {kinds[1]}" if kinds else "nothing to run"
            raise node.error(f"has {found}. Give one of script, container and barrier.")
        job.ignore(fields.get("display_name"), fields.get("labels"))
        body = job.record_origin(path, fields[kinds[0]])
        if "barrier" in fields:
            step.barrier.name = body.fields(("name",)).get("name", Node("")).text()
            barriers.append(body)
        elif "script" in fields:
            _read_script(step, body)
        else:
            _read_container(job, step, body, f"{path}.container")
        for flag in fields.keys() & _FLAGS:
            setattr(step, flag, fields[flag].flag())
        if "timeout" in fields:
            step.timeout.CopyFrom(_duration(fields["timeout"]))
        if "environment" in fields:
            _read_environment(job, step, fields["environment"], f"{path}.")
        job.spec.steps.append(step)
    if len(barriers) == len(job.spec.steps):
        raise runnables.error("has nothing to run. Add a script or a container.")
    return barriers[0] if barriers else None


def _read_script(step: Step, node: Node) -> None:
    fields = node.fields(("text", "path"))
    step.run = fields.get("text", Node("")).script()
    step.script_path = fields.get("path", Node("")).text()
    step.interpreter = _SHELL
    if bool(step.run.strip()) == bool(step.script_path):
        raise node.error(f"has {'both text and path' if step.script_path else 'nothing to run'}. Give text or path.")


def _read_container(job: FileJob, step: Step, node: Node, path: str) -> None:
    fields, container = node.fields(_CONTAINER_KEYS), step.container
    image = required(node, fields, "image_uri")
    container.image = job.literal(image).strip()
    container.SetInParent()
    if not container.image:  # That is refused later, unless --image gives one.
        job.record_origin(path, image)
    container.entrypoint = fields.get("entrypoint", Node("")).text()
    step.command.extend(item.script() for item in fields.get("commands", Node([])).items())
    container.volumes.extend(map(job.literal, fields.get("volumes", Node([])).items()))
    container.internal_network = fields.get("block_external_network", Node("false")).flag()
    container.options.extend(fields.get("options", Node("")).words())
    for name in fields.keys() & {"username", "password"}:
        text = fields[name].text()
        setattr(container, f"{name}_ref" if _SECRET_NAME.fullmatch(text) else name, text)
    job.ignore(fields.get("enable_image_streaming"))


def _read_environment(job: FileJob, target: JobSpec | Step | TaskEnv, node: Node, prefix: str) -> None:
    fields = node.fields(("variables", "secret_variables", "encrypted_variables"))
    if variables := fields.get("variables"):
        target.env.update(job.record_origin(f"{prefix}env", variables).texts())
    if (secrets := fields.get("secret_variables")) and secrets.entries():
        if isinstance(target, TaskEnv):
            raise secrets.error("a secret cannot differ between tasks. Move it to the taskSpec's environment.")
        target.secret_refs.update(job.record_origin(f"{prefix}secret_refs", secrets).texts())
    if (encrypted := fields.get("encrypted_variables")) and encrypted.entries():
        raise encrypted.error("only Cloud KMS can decrypt these. Remove them, and give each with --secret.")


def _check_variables(job: FileJob) -> None:
    """Warns of Cloud Batch's variables that are not set here, as a script may then skip its work and succeed."""
    spec = job.spec
    for index, step in enumerate(spec.steps):
        place, text = job.origins[f"steps[{index}]"], " ".join([step.run, *step.command])
        given = {*spec.env, *step.env, *(["BATCH_NODE_INDEX"] if spec.gang else [])}
        for name in sorted(set(_UNSET_VARIABLES.findall(text)) - given):
            job.warnings.append(f"{place}: uses {name}, which is not set here. Add it with --env.")
        if CLOUD_BATCH_HOSTS_FILE in step.run:
            job.warnings.append(f"{place}: uses {CLOUD_BATCH_HOSTS_FILE}, which is not made. Write $BATCH_HOSTS_FILE.")


def _read_retries(job: FileJob, task: Fields) -> None:
    spec = job.spec
    if node := task.get("max_retry_count"):
        spec.retries = job.record_origin("retries", node).integer(most=limits.RETRIES)
    policies = task["lifecycle_policies"].items() if "lifecycle_policies" in task else []
    if len(policies) > 1:
        raise policies[1].error("a task has one lifecycle policy, as in Cloud Batch. Put all the codes in the first.")
    if not policies:
        return
    retries_these, codes = _lifecycle_policy(policies[0])
    if not spec.retries:
        job.warn(policies[0], "has no effect, as maxRetryCount allows no retry.")
        return
    if others := sorted(codes - _LISTABLE - _LOST):
        job.warn(policies[0], f"no failure has the code {others[0]}, so listing it has no effect.")
    own = sorted(codes & _LISTABLE)
    spec.lost_retries = spec.retries if bool(codes & _LOST) == retries_these else 0
    if not retries_these:
        spec.fail_on.extend(own)
    elif own:
        spec.retry_on.extend(own)
    else:
        spec.retries = 0


def _lifecycle_policy(node: Node) -> tuple[bool, set[int]]:
    fields = node.fields(("action", "action_condition"))
    condition = required(node, fields, "action_condition")
    codes = required(condition, condition.fields(("exit_codes",)), "exit_codes")
    return required(node, fields, "action").choice(_RETRIES_THESE), {code.integer() for code in codes.items()}


def _duration(node: Node) -> Duration:
    """Reads `3600s`, or `{seconds: 3600}` as Google's client takes it."""
    if node.is_mapping:
        return Duration(**{name: part.integer() for name, part in node.fields(("seconds", "nanos")).items()})
    message = Duration()
    message.FromMicroseconds(round(node.seconds() * 1e6))
    return message
