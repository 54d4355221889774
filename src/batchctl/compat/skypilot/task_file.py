"""Reads SkyPilot's task file: one task or a pipeline of them, with their variables and scripts."""

import math
import re
from contextlib import suppress

import yaml

from batchctl.compat.skypilot import mounts, resources, serving
from batchctl.jobfiles.job import After, FileJob, GivenFlags
from batchctl.jobfiles.nodes import Fields, Node
from batchctl.v1.spec_pb2 import Container, Step
from batchctl.wire_text import to_wire

SECRET_PREFIX = "secrets:"
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PASSWORD = "SKYPILOT_DOCKER_PASSWORD"
_LOGIN = ("SKYPILOT_DOCKER_USERNAME", _PASSWORD, "SKYPILOT_DOCKER_SERVER")
_SCOPE = re.compile(r"^(personal|workspace|global)\.")
_RESOLVER = yaml.resolver.Resolver()
_LONGEST_TYPED_SCALAR = 200  # A longer number stays as typed, since converting it takes quadratic time.
# These are known only once the task starts.
_IDS = 'SKYPILOT_TASK_ID="sky-batchctl_$BATCH_JOB_ID" SKYPILOT_TASK_IDS="sky-batchctl_$BATCH_JOB_ID"'
_SETUP_NODES = 'SKYPILOT_SETUP_NODE_RANK="$SKYPILOT_NODE_RANK" SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"'
_GPUS, _SETUP_GPUS = "SKYPILOT_NUM_GPUS_PER_NODE", "SKYPILOT_SETUP_NUM_GPUS_PER_NODE"
_ONE_NODE = {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "127.0.0.1", "SKYPILOT_NUM_NODES": "1"}
# All that a task gets from this format.
VARIABLES = (*_ONE_NODE, *re.findall(r"(\w+)=", f"{_IDS} {_SETUP_NODES}"), _GPUS, _SETUP_GPUS)
# `conda activate` is a shell function, which a shell that is not interactive lacks.
_CONDA = 'set -a; { . "$(conda info --base)/etc/profile.d/conda.sh"; } 2>/dev/null; set +a'
# The prelude is passed in this variable, so that `batchctl ls` shows the user's own script.
_PRELUDE = "SKY_PRELUDE"
_CLOUD = ("inputs", "outputs", "api_server_access", "file_mounts_mapping", "_metadata")
_REFUSED = {
    "pool": "batchctl keeps no pool of SkyPilot's workers. Remove this to run the task once.",
    "event_callback": "batchctl runs no callback. Remove it, and follow the job with `batchctl events -f`.",
    "volume_mounts": "is SkyPilot's inner form of `volumes`. Write that instead.",
}
_HEADER_KEYS = ("name", "execution", "primary_tasks", "termination_delay")
_TASK_KEYS = (
    *("name", "workdir", "setup", "run", "envs", "secrets", "managed_secrets", "num_nodes", "resources"),
    *("service", "file_mounts", "volumes", "config", "experimental", *_CLOUD, *_REFUSED),
)
KEYS = (*_TASK_KEYS, *_HEADER_KEYS)


def read(documents: list[Node], given: GivenFlags) -> list[FileJob]:
    """Several documents are a pipeline whose tasks run in turn. The first may be a header that names it."""
    name = None
    if has_header(documents):
        name, documents = _header(documents[0]), documents[1:]
    jobs = [_task(document, given) for document in documents]
    if len(jobs) > 1:
        _chain(jobs, name.text() if name else "task")
    elif name and not jobs[0].spec.name:
        jobs[0].spec.name = jobs[0].record_origin("name", name).text()
    for job in jobs:
        if name and "pipeline" not in job.spec.labels:  # Our pipelines have no name of their own.
            job.spec.labels["pipeline"] = job.record_origin("labels['pipeline']", name).text()
    return jobs


def has_header(documents: list[Node]) -> bool:
    return len(documents) > 1 and documents[0].entries().keys() <= set(_HEADER_KEYS)


def _header(document: Node) -> Node | None:
    """Returns the pipeline's name."""
    fields = document.fields(_HEADER_KEYS)
    if "execution" in fields and fields["execution"].choice({"serial": False, "parallel": True}):
        problem = "the tasks of a job group find each other by host names, which batchctl does not give them."
        raise fields["execution"].error(f"{problem} Submit each task from a file of its own.")
    if node := fields.get("primary_tasks") or fields.get("termination_delay"):
        raise node.error("applies only to a job group, which batchctl cannot run. Remove it.")
    return fields.get("name")


def _chain(jobs: list[FileJob], pipeline_name: str) -> None:
    """SkyPilot's tasks need no names, nor different ones. Here each must name the one before it."""
    taken: set[str] = set()
    for index, job in enumerate(jobs):
        name = job.spec.name or f"{pipeline_name}-{index}"
        while name in taken:
            name = f"{name}-{index}"
        taken.add(name)
        job.spec.name = name
        job.follows = [After(jobs[index - 1].spec.name)] if index else []


def _task(document: Node, given: GivenFlags) -> FileJob:
    job, fields = FileJob(document.place), document.fields(_TASK_KEYS)
    for key, node in fields.items():
        if key in _REFUSED:
            raise node.error(_REFUSED[key])
    for node in filter(None, map(fields.get, ("inputs", "outputs"))):
        if not node.is_mapping:
            problem = "in a SkyPilot task this only maps a bucket to its size, and no task would get these."
            raise node.error(f"{problem} Write a native file, or use --each-line and --output-dir.")
    job.ignore(*map(fields.get, _CLOUD))
    if name := fields.get("name"):
        job.spec.name = job.record_origin("name", name).text()
    _read_variables(job, fields, given)
    if "num_nodes" in fields and (count := job.record_origin("gang", fields["num_nodes"]).integer(least=1)) > 1:
        job.spec.gang = count
    if "resources" in fields:
        resources.read(job, fields["resources"])
    mounts.read(job, fields, given)
    _read_scripts(job, fields, given)
    _read_container(job, fields, given)
    if "service" in fields:
        serving.read(job, fields, _loaded)
    return job


def _read_variables(job: FileJob, fields: Fields, given: GivenFlags) -> None:
    if envs := fields.get("envs"):
        for name, node in job.record_origin("env", envs).entries().items():
            if (value := _value(name, node, given, f"--env {name}=VALUE")) is not None:
                variables = job.spec.secrets if name == _PASSWORD else job.spec.env
                variables[name] = value
    if secrets := fields.get("secrets"):
        _read_secrets(job, job.record_origin("secrets", secrets), given)
    for node in fields.get("managed_secrets", Node([])).items():
        if node.is_mapping:
            raise node.error("a secret can be a variable, but not a file. Give only its name.")
        _add_secret_ref(job, node.text(), node)


def _read_secrets(job: FileJob, secrets: Node, given: GivenFlags) -> None:
    if not secrets.is_mapping:
        for node in secrets.items():
            _add_secret_ref(job, node.text(), node)
        return
    for name, node in secrets.entries().items():
        if name.startswith(SECRET_PREFIX):
            if node.value is not None:
                raise node.error(f"names a secret that the server holds. Remove its value, or {SECRET_PREFIX}")
            _add_secret_ref(job, name, node)
        elif (value := _value(name, node, given, f"--secret {name}, or write {SECRET_PREFIX}{name}")) is not None:
            job.spec.secrets[name] = value
            job.spec.env.pop(name, None)


def _value(name: str, node: Node, given: GivenFlags, flag: str) -> str | None:
    """Returns None if a flag overrides the variable."""
    if not _NAME.fullmatch(name):
        raise node.error("cannot name a variable. Use letters, digits and _, and start with no digit.")
    if name in given.env or name in given.secrets:
        return None
    if node.value is None:
        raise node.error(f"has no value, so it must be given at submission. Add {flag}.")
    return value_of(node)


def value_of(node: Node) -> str:
    """SkyPilot loads a value with PyYAML and calls `str` on it, so `true` gives `True`, and `010` gives `8`."""
    return to_wire(str(_loaded(node)))


def _loaded(node: Node) -> object:
    if isinstance(node.value, list):
        return list(map(_loaded, node.value))
    if isinstance(node.value, dict):
        return {_loaded(Node(key, is_plain=True)): _loaded(one) for key, one in node.value.items()}
    if node.value and node.is_plain and len(node.value) <= _LONGEST_TYPED_SCALAR:
        with suppress(ValueError, yaml.YAMLError):  # such as the date 2030-13-01
            tag = _RESOLVER.resolve(yaml.ScalarNode, node.value, (True, False))
            return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, node.value))
    return node.value


def _add_secret_ref(job: FileJob, reference: str, node: Node) -> None:
    secret = reference.removeprefix(SECRET_PREFIX)
    if not _NAME.fullmatch(name := _SCOPE.sub("", secret)):
        raise node.error(f"is not the name of a secret. Write it as {SECRET_PREFIX}NAME.")
    job.origins.setdefault("secret_refs", node.place)
    job.spec.secret_refs[name] = secret


def _read_scripts(job: FileJob, fields: Fields, given: GivenFlags) -> None:
    spec = job.spec
    gpus = str(math.ceil(spec.resources.gpus if given.gpus is None else given.gpus))
    spec.env[_SETUP_GPUS] = gpus
    if not (spec.gang if given.gang is None else given.gang):  # The server sets them for a gang.
        spec.env.update(_ONE_NODE | {_GPUS: gpus})
    setup, run = (_script(job, fields, name) for name in ("setup", "run"))
    if setup or run:
        spec.env[_PRELUDE] = _prelude(job, given, uses_conda="conda" in setup + run)
    # On the script's first line, so that bash's errors have the line numbers of the file's script.
    if setup:
        spec.setup = f'eval "${_PRELUDE}"; {setup}'
    if run:
        spec.run = f'eval "${_PRELUDE}"; {run}'
    else:
        spec.command.append("true")


def _script(job: FileJob, fields: Fields, name: str) -> str:
    script = job.record_origin(name, fields[name]).script() if name in fields else ""
    if "sky_workdir" in script:
        job.warn(fields[name], "uses ~/sky_workdir, which batchctl does not make. Scripts start in the workdir.")
    return script if script.strip() else ""


def _prelude(job: FileJob, given: GivenFlags, *, uses_conda: bool) -> str:
    """Loads ~/.bashrc, through which `setup` passes settings to `run`, and then restores the task's own variables."""
    names = {*job.spec.env, *job.spec.secrets, *job.spec.secret_refs, *given.env, *given.secrets}
    kept = " ".join(["PWD", *sorted(filter(_NAME.fullmatch, names))])
    commands = [
        f"_sky=$(declare -p {kept} 2>/dev/null)",
        "[ -f ~/.bashrc ] && . ~/.bashrc",
        'eval "$_sky"; unset _sky; cd "$PWD"',
    ]
    if uses_conda:
        commands.append(_CONDA)
    commands.append(f"export {_IDS} {_SETUP_NODES}")
    return "; ".join(commands)


def _read_container(job: FileJob, fields: Fields, given: GivenFlags) -> None:
    """A login or flags for Docker need the long form of the image."""
    spec, options = job.spec, _run_options(job, fields)
    login = {**spec.env, **spec.secrets, **given.env, **given.secrets}
    user, password, registry = (login.get(name, "") for name in _LOGIN)
    if not spec.image:
        job.ignore(*options)
        return
    if registry and not spec.image.startswith(f"{registry}/"):
        spec.image = f"{registry}/{spec.image}"
    if user or password or options:
        words = [word for option in options for word in option.words()]
        container = Container(image=spec.image, workdir=".", username=user, password=password, options=words)
        if spec.setup:
            spec.steps.add(run=spec.setup, setup=True, container=container)
        spec.steps.append(Step(run=spec.run, command=spec.command, container=container))
        job.origins |= {f"steps[{index}]": job.origins["image"] for index in range(len(spec.steps))}
        for name in ("image", "setup", "run", "command"):
            spec.ClearField(name)


def _run_options(job: FileJob, fields: Fields) -> list[Node]:
    """Docker's `run_options` are the only part of SkyPilot's `config` that applies here."""
    older = fields.get("experimental", Node({})).fields(("config_overrides",)).get("config_overrides", Node({}))
    if older.value and "config" in fields:
        raise older.error("is the older place of config, which is given too. Move these there.")
    config = fields.get("config", older).entries()
    docker = config.pop("docker", Node({})).entries()
    options = docker.pop("run_options", Node([])).items()
    job.ignore(*config.values(), *docker.values())
    return options
