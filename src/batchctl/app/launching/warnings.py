"""Finds the parts of a valid spec that will have no effect, or probably not the one that its user meant."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from batchctl import patterns
from batchctl.app.launching import environment
from batchctl.core.model.cluster import Cluster
from batchctl.core.scheduler import gpus, wait_reasons
from batchctl.errors import Invalid, quoted
from batchctl.runner.launch_options import OWN_NETWORK
from batchctl.spec import docker_options, job_checks
from batchctl.spec.spec import Container, JobSpec, Policy


def about_job(spec: JobSpec, cluster: Cluster, is_worker: bool) -> list[str]:
    found = (
        *_about_variables(spec, cluster, is_worker),
        *_about_shared_artifacts(spec, has_several_nodes=len(cluster.nodes) > 1),
        *gpus.warnings(cluster, spec.policy),
        *job_checks.warnings_of(spec),
        *about_sandboxes(spec),
    )
    return [*map(str, found), *wait_reasons.warnings(cluster, spec.policy)]


def _about_variables(spec: JobSpec, cluster: Cluster, is_worker: bool) -> Iterator[Invalid]:
    given = {
        "env": {*spec.env, *(name for step in spec.steps for name in step.env)},
        "secrets": {*spec.secrets},
        "secret_refs": {*spec.secret_refs, *(name for step in spec.steps for name in step.secret_refs)},
    }
    if not any(given.values()):
        return
    has_gpus = any(node.capacity.gpus for node in cluster.nodes.values())
    reserved = environment.reserved(spec, is_worker=is_worker, has_gpus=has_gpus)
    noun = "worker" if is_worker else "task"
    for field, names in given.items():
        for name in sorted(reserved & names):
            yield Invalid(field, f"{name} has no effect, as batchctl sets it for each {noun}")
    if empty := [name for name, value in spec.secrets.items() if not value]:  # as in a spec from GetJob
        yield Invalid("secrets", f"{quoted(empty[0])} is empty")


def _about_shared_artifacts(spec: JobSpec, has_several_nodes: bool) -> list[Invalid]:
    """The first pattern that could match the files of another task of the array."""
    policy = spec.policy
    if policy.task_count < 2 or policy.is_gang or policy.in_order or policy.max_parallel == 1:
        return []
    advice = "Put $BATCH_TASK_INDEX in the file's name and in the pattern"
    for text in (text for text in spec.artifacts if "$" not in text):
        if os.path.splitext(text)[1] and "{" not in text and patterns.literal(text):
            problem = "is one file for all tasks, so those that write it at once fail"
        elif has_several_nodes:  # A node knows when its own tasks ran, and not those of another.
            problem = "may match the files of tasks on other nodes"
        else:
            continue
        return [Invalid("artifacts", f"{quoted(text)} {problem}. {advice}")]
    return []


def about_sandboxes(spec: JobSpec) -> Iterator[Invalid]:
    for index, step in enumerate(spec.steps):
        if step.container:
            yield from _about_container(f"steps[{index}].container", step.container, spec.policy)
    if spec.artifacts:
        yield from _about_hidden_artifacts(spec)


def _about_container(field: str, container: Container, policy: Policy) -> Iterator[Invalid]:
    options = docker_options.parse(container.options)
    of_options = f"{field}.options"
    if options.name and not container.internal_network:
        yield Invalid(of_options, "--name has no effect, as tasks share a node and their names would clash")
    elif options.name != options.host_name:
        yield Invalid(of_options, f"--name has no effect, as {quoted(options.name)} is no host name")
    if options.wants_gpus and not policy.shape.gpu_milli:
        yield Invalid(of_options, "--gpus gives only the task's own GPUs, and it asks for none")
    apart = [name for name, _ in options.others if name in OWN_NETWORK]
    if apart and policy.is_gang and policy.task_count > 1 and ("network", "host") not in options.others:
        problem = "gives a container of Docker or Podman a network of its own, where its gang cannot reach it"
        yield Invalid(of_options, f"--{apart[0]} {problem}. Give --network host")
    if container.internal_network and policy.is_gang and policy.task_count > 1:
        yield Invalid(f"{field}.internal_network", "joins the containers of one task, so its gang cannot reach it")
    has_password = bool(container.password or container.password_ref)  # A spec from GetJob has lost its own.
    if has_password != bool(container.username or container.username_ref):
        yield Invalid(f"{field}.{'username' if has_password else 'password'}", "is empty, so there is no login")


def _about_hidden_artifacts(spec: JobSpec) -> Iterator[Invalid]:
    """Artifacts are collected from the working directory as the node has it, once containers and volumes are gone."""
    workdir = PurePosixPath(spec.workdir)
    for volume in spec.volumes:
        target = os.path.normpath(workdir / volume.mount_path)
        is_elsewhere = volume.copy or not volume.source or os.path.normpath(workdir / volume.source) != target
        if is_elsewhere and any((workdir / pattern).is_relative_to(target) for pattern in spec.artifacts):
            yield Invalid("artifacts", f"none is collected from the volume at {quoted(volume.mount_path)}")
    containers = [step.container for step in spec.steps if step.barrier is None]
    if not spec.volumes and all(one and _sees_no_files_of_the_node(one, spec) for one in containers):
        problem = "they are collected from the job's working directory, which no container sees"
        yield Invalid("artifacts", f"{problem}. Give the job a workdir, and its containers the workdir .")


def _sees_no_files_of_the_node(container: Container, spec: JobSpec) -> bool:
    options = docker_options.parse(container.options)
    workdir = options.workdir or container.workdir
    shares_workdir = spec.workdir and workdir and not workdir.startswith(("/", "~"))
    return not (shares_workdir or container.volumes or options.bindings or "mount" in dict(options.others))
