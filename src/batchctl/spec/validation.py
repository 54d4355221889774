"""Refuses a spec that could never run, and warns of fields that have no effect. Errors name the proto's fields."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from string import Template

from batchctl import buckets, patterns
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits, run_options
from batchctl.spec.limits import SpecLimits
from batchctl.spec.spec import Binding, Condition, Container, Inheritance, JobSpec, Policy, Retries, Step, Volume

_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::\d+)?"
_IN_A_REGISTRY = re.compile(
    rf"(?:docker://)?(?:{_REGISTRY}/)?{_WORD}(?:/{_WORD})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)
_ELSEWHERE = re.compile(r"(?:docker-archive:|oci-archive:|oras://|library://|/|\./|\.\./|~/).+|[^-].*\.sif", re.DOTALL)
_POINTER_BYTES = 8
_INPUT_BYTES = limits.ARGUMENT_BYTES - len("BATCH_INPUT=")
_MOST_BYTES_PER_CHARACTER = 4
# The runner takes on a submitter's limits while it starts the task, and needs this much itself.
_LEAST_LIMITS = {
    "as": 64 * 1024 * 1024,
    "data": 64 * 1024 * 1024,
    "stack": 128 * 1024,
    "nofile": 16,
    "nproc": 8,
    "core": 0,
    "cpu": 1,
    "fsize": 0,
    "memlock": 0,
}


def check_image(field: str, image: str) -> None:
    checks.check_text(field, image, limits.PATH_BYTES)
    if not image:
        raise Invalid(field, "has no image. Name one.")
    if not (_ELSEWHERE.fullmatch(image) or _IN_A_REGISTRY.fullmatch(image)):
        forms = "NAME:TAG or HOST/NAME:TAG, with the name in lower case, or as the path of a .sif file"
        raise Invalid(field, f"{quoted(image)} is not an image. Write it as {forms}.")


def check_container(field: str, container: Container, *, runs_a_script: bool, in_background: bool) -> None:
    check_image(field, container.image)
    for name in ("entrypoint", "workdir", "username", "username_ref", "password_ref"):
        checks.check_text(f"{field}.{name}", getattr(container, name), limits.PATH_BYTES)
    checks.check_text(f"{field}.password", container.password, limits.METADATA_BYTES)
    for name in ("username", "password"):
        if getattr(container, name) and getattr(container, f"{name}_ref"):
            raise Invalid(field, f"has both {name} and {name}_ref. Give only one.")
    for name, most in (("volumes", limits.VOLUMES), ("options", limits.CONTAINER_OPTIONS)):
        checks.check_count(f"{field}.{name}", getattr(container, name), most)
        for entry in getattr(container, name):
            checks.check_text(f"{field}.{name}", entry, limits.PATH_BYTES)
    for index, volume in enumerate(container.volumes):
        try:
            Binding.parse(volume)
        except ValueError as error:
            raise Invalid(f"{field}.volumes[{index}]", str(error)) from None
    try:
        options = run_options.parse(container.options)
    except ValueError as error:
        raise Invalid(f"{field}.options", str(error)) from None
    checks.check_env(f"{field}.options", options.env)
    if options.detaches and not in_background:
        raise Invalid(f"{field}.options", "--detach would end the step at once. Put the step in the background.")
    networks = [name for name in ("no_network", "internal_network") if getattr(container, name)]
    if len(networks) > 1:
        raise Invalid(field, "has both no_network and internal_network. Give only one.")
    if networks and any(name == "network" for name, _ in options.others):
        raise Invalid(f"{field}.options", f"--network is at odds with {networks[0]}. Give only one of them.")
    if runs_a_script and (container.entrypoint or options.entrypoint):
        raise Invalid(f"{field}.entrypoint", "a script takes the entrypoint's place. Give a command, or leave it out.")


def check_volumes(volumes: Sequence[Volume]) -> None:
    taken: set[str] = set()
    for index, volume in enumerate(volumes):
        field, path = f"volumes[{index}]", volume.mount_path.rstrip("/")
        checks.check_text(field, volume.source, limits.PATH_BYTES)
        checks.check_text(field, volume.mount_path, limits.PATH_BYTES)
        if not volume.mount_path:
            raise Invalid(field, "has no path to be mounted at. Give one.")
        if not path.strip("/.") and volume.mount_path.startswith("/"):
            raise Invalid(field, "would hide every file of the task. Mount it below /.")
        if path in taken:
            raise Invalid(field, f"another volume is at {quoted(path)} already. Give each a path of its own.")
        if volume.is_remote and (".." in volume.source.split("/") or not volume.source.partition("://")[2].strip("/")):
            raise Invalid(
                field, f"{quoted(volume.source)} names no storage. Write it as gs://BUCKET/PATH, with no '..'."
            )
        taken.add(path)


def check_secret_refs(field: str, references: Mapping[str, str], *with_values: Mapping[str, str]) -> None:
    checks.check_count(field, references, limits.SECRET_REFS)
    checks.check_env(field, references)
    for variable, name in references.items():
        if not name:
            raise Invalid(field, f"{quoted(variable)} names no secret. Give the name under which the server holds it.")
        if any(variable in env for env in with_values):
            raise Invalid(field, f"{quoted(variable)} is given a value too. Remove one of them.")


def check_spec(spec: JobSpec, inheritance: Inheritance | None, allowed: SpecLimits) -> None:
    """Checks fields against each other. Each has passed its own check in `spec.wire`, and so has the inheritance."""
    _check_artifacts(spec.artifacts)
    _check_patterns(spec)
    if unknown := set(spec.policy.notify_on) - {"started", "succeeded", "failed", "cancelled"}:
        raise Invalid("notify_on", f"{quoted(min(unknown))} is no event. Give started, succeeded, failed or cancelled.")
    _check_warning(spec)
    _check_mount_count(spec)
    has_lists = (spec.inputs or spec.task_env) and not spec.sweep
    if spec.policy.task_indexes and (has_lists or spec.policy.is_gang or spec.policy.awaits_inputs):
        raise Invalid("task_indexes", "has gaps, so the job can have no inputs, `task_env` or gang. Leave one out.")
    if spec.input_tree and not spec.inputs:
        raise Invalid("input_tree", "only holds the files of `inputs`. Give those too.", mentions=["inputs"])
    if spec.store_outputs and not spec.output_dir:
        raise Invalid("store_outputs", "needs `output_dir`, which gives tasks an output.", mentions=["output_dir"])
    _check_expansion(spec)
    checks.check_script("on_failure", spec.on_failure)
    checks.check_script("on_success", spec.on_success)
    if spec.unless_running and not spec.name:
        raise Invalid("unless_running", "looks for a job of the same name. Give `name` too.", mentions=["name"])
    _check_buckets(spec)
    if spec.input_root and not (
        (spec.inputs or spec.each_line) and (spec.output_dir or buckets.is_url(spec.input_root))
    ):
        problem = "only says where outputs go. Give inputs and `output_dir` too, or leave it out."
        raise Invalid("input_root", problem, mentions=["output_dir"])
    counted_by = "grid" if spec.sweep and spec.sweep.grid else "task_count"
    checks.check_limit(counted_by, spec.policy.task_count, "tasks", allowed.tasks)
    _check_policy(spec.policy)
    check_dependencies(spec.policy)
    if spec.policy.leader_only and (not spec.policy.is_gang or any(one.barrier is not None for one in spec.steps)):
        raise Invalid("leader_only", "is for a gang with no barrier. Give `gang`, or leave it out.", mentions=["gang"])
    if spec.policy.is_interactive:
        _check_interactive("tty" if spec.tty else "stdin", spec)
    checks.check_needs(spec.policy.needs)
    if twice := spec.secrets.keys() & spec.env.keys():
        raise Invalid(
            "secrets", f"{quoted(min(twice))} is in env too, where its value would be shown. Remove it there."
        )
    job_bytes = env_bytes({**(inheritance.env if inheritance else {}), **spec.env, **spec.secrets})
    for step in spec.steps or [Step()]:
        step_bytes = job_bytes + env_bytes(step.env)
        checks.check_limit("env", step_bytes, "bytes of variables", allowed.env_bytes)
        check_exec_size("command" if step.command else "env", step_bytes + _exec_bytes(step.command + step.arguments))


def check_step(prefix: str, step: Step) -> None:
    """`prefix` is where the request holds the step: `steps[2].`, or nothing."""
    for index, argument in enumerate(step.command):
        checks.check_text(f"{prefix}command[{index}]", argument, limits.ARGUMENT_BYTES)
    for index, argument in enumerate(step.arguments):
        checks.check_text(f"{prefix}arguments[{index}]", argument, limits.ARGUMENT_BYTES)
    if step.arguments and not (step.script or step.script_path):
        raise Invalid(f"{prefix}arguments", "only a script has them. Put them at the end of the command.")
    if step.command and not step.command[0] and not step.container:
        raise Invalid(f"{prefix}command[0]", "the program's name is empty.")
    checks.check_script(f"{prefix}run", step.script)
    checks.check_text(f"{prefix}script_path", step.script_path, limits.PATH_BYTES)
    checks.check_text(f"{prefix}interpreter", step.interpreter, limits.PATH_BYTES)
    if step.command and step.interpreter:
        raise Invalid(f"{prefix}interpreter", "only a script has one. Put it at the start of the command.")
    checks.check_env(f"{prefix}env", step.env)
    check_secret_refs(f"{prefix}secret_refs", step.secret_refs, step.env)


def _check_buckets(spec: JobSpec) -> None:
    for field, trees in (("input_root", "input_tree"), ("each_file", "input_tree"), ("output_dir", "store_outputs")):
        if buckets.is_url(url := getattr(spec, field)):
            if problem := buckets.problem_with(url):
                raise Invalid(field, f"{problem}.")
            if getattr(spec, trees):
                raise Invalid(
                    trees, f"is not for files in a bucket, as `{field}` names. Leave it out.", mentions=[field]
                )
    if buckets.is_url(spec.output_dir) and spec.output_dir.rstrip("/") == spec.input_root.rstrip("/"):
        raise Invalid("output_dir", "holds the inputs, which their outputs would overwrite. Choose another.")


def check_inputs(inputs: Sequence[str], start: int, input_root: str) -> None:
    """`start` is the position of the first in the job's list."""
    root = input_root and f"{input_root.rstrip('/')}/"
    for position, text in enumerate(inputs, start):
        if "\0" in text or len(text) * _MOST_BYTES_PER_CHARACTER > _INPUT_BYTES:
            checks.check_text(f"inputs[{position}]", text, _INPUT_BYTES)
        if root and not _lies_below(root, text):
            problem = f"{quoted(text)} does not lie below `input_root`, so its output would have no place."
            raise Invalid(f"inputs[{position}]", problem, mentions=["input_root"])


def _lies_below(root: str, path: str) -> bool:
    parts = path[len(root) :].split("/")
    return path.startswith(root) and ".." not in parts and parts[-1] not in ("", ".")


def check_order(steps: Sequence[Step]) -> None:
    for index in range(1, len(steps)):
        if steps[index].setup and not steps[index - 1].setup:
            raise Invalid(f"steps[{index}].setup", "setup steps come first. Move it up.")
    if all(step.background for step in steps):
        raise Invalid("steps", "all are in the background, so they would be ended at once. Leave one out of it.")


def _check_expansion(spec: JobSpec) -> None:
    field = "each_file" if spec.each_file else "each_line" if spec.each_line else "each_row"
    if spec.skip_existing and not (spec.each_file and spec.output_dir):
        problem = "needs `each_file` and `output_dir`, which determine the name of each output."
        raise Invalid("skip_existing", problem, mentions=["each_file", "output_dir"])
    if spec.is_listed_at_start and not spec.expand_at_start:
        problem = "is listed by the server only with `expand_at_start`. Set that, or give the inputs themselves."
        raise Invalid(field, problem, mentions=["expand_at_start"])
    has_other_tasks = spec.policy.task_count > 1 or spec.policy.is_gang or spec.task_env or spec.inputs
    if (spec.each_file and spec.each_line) or (spec.policy.awaits_inputs and has_other_tasks):
        raise Invalid(field, "says which tasks there are, and so does another option. Give only one of them.")


def _check_patterns(spec: JobSpec) -> None:
    checks.format_from("stdout_file", spec.stdout_file)
    checks.format_from("stderr_file", spec.stderr_file)
    checks.check_count("env_patterns", spec.env_patterns, limits.ENV_PATTERNS)
    for name, pattern in spec.env_patterns.items():
        checks.format_from(f"env_patterns[{quoted(name)}]", pattern)
        if name in spec.env or name in spec.secrets or name in spec.secret_refs:
            raise Invalid("env_patterns", f"{quoted(name)} is given a value too. Remove one of them.")
    for cause, pattern in spec.stop_messages.items():
        if cause not in ("timeout", "memory_limit", "stop"):
            raise Invalid("stop_messages", f"{quoted(cause)} is no cause. Give timeout, memory_limit or stop.")
        checks.format_from(f"stop_messages[{quoted(cause)}]", pattern)
    if spec.tty and spec.stderr_file:
        raise Invalid("stderr_file", "would stay empty, as a terminal has only one output. Leave it out.")


def _check_warning(spec: JobSpec) -> None:
    if spec.warning_signal:
        checks.signal_from("warning_signal", spec.warning_signal)
    elif spec.warning_time or spec.warning_target:
        field = "warning_time" if spec.warning_time else "warning_target"
        raise Invalid(field, "needs `warning_signal`. Name one, such as USR1.", mentions=["warning_signal"])
    if spec.warning_time and spec.timeout and spec.warning_time >= spec.timeout:
        problem = (
            "is not shorter than `timeout`, so the signal would come before the program could handle it. Lower it."
        )
        raise Invalid("warning_time", problem, mentions=["timeout"])


def _check_mount_count(spec: JobSpec) -> None:
    """Each volume of a container can bring every volume of the job along."""
    containers = (step.container for step in spec.steps if step.container)
    if (
        spec.volumes
        and (count := len(spec.volumes) * sum(len(one.volumes + one.options) for one in containers)) > limits.MOUNTS
    ):
        problem = f"times the containers' own volumes and options makes {count:,}, and the limit is {limits.MOUNTS:,}"
        raise Invalid("volumes", f"their number {problem}. Mount one directory that holds several of them.")


def _check_artifacts(texts: Sequence[str]) -> None:
    expanded: list[str] = []
    for pattern in texts:
        checks.check_text("artifacts", pattern, limits.PATH_BYTES)
        if not pattern:
            raise Invalid("artifacts", "a pattern is empty. Give '.' for all of the working directory.")
        if not Template(pattern).is_valid():
            problem = "has a $ that names no variable. Write $NAME or ${NAME}, or $$ for the sign itself."
            raise Invalid("artifacts", f"{quoted(pattern)} {problem}")
        try:
            alternatives = patterns.expand_braces(pattern, limits.ARTIFACT_EXPANSIONS)
            expanded += alternatives
            _check_expanded_size(expanded)
            for alternative in filter(None, alternatives):
                parts = alternative.split("/")
                names = list(map(patterns.literal, parts))
                if names[0] == "" or parts[0] == "~" or ".." in names:
                    problem = "could leave the task's working directory. Give a path below it, with no '..'."
                    raise Invalid("artifacts", f"{quoted(pattern)} {problem}")
                for part, name in zip(parts, names, strict=True):
                    if name is None:
                        patterns.component_regex(part)
        except patterns.PatternError as error:
            raise Invalid("artifacts", f"{quoted(pattern)}: {error}") from None


def _check_expanded_size(expanded: Sequence[str]) -> None:
    if len(expanded) > limits.ARTIFACT_EXPANSIONS or sum(map(len, expanded)) > limits.ARTIFACT_EXPANDED_LENGTH:
        limit = f"{limits.ARTIFACT_EXPANSIONS:,} patterns or {limits.ARTIFACT_EXPANDED_LENGTH:,} characters"
        raise Invalid("artifacts", f"stand for more than {limit} together, the limit. Use a wildcard such as `*`.")
    if sum(pattern.count("[:") for pattern in expanded) > limits.ARTIFACT_CLASSES:
        raise Invalid("artifacts", f"have more than {limits.ARTIFACT_CLASSES} classes such as [:alpha:]. Use `?`.")


def _check_interactive(field: str, spec: JobSpec) -> None:
    policy = spec.policy
    if (policy.task_count > 1 or policy.is_gang) and not policy.leader_only:
        raise Invalid(field, "is for a job of one task, and no gang. Put the data in a file that each task reads.")
    if policy.retries.after_failure or policy.retries.after_loss:
        problem = "can be read only once, so `retries` would get no input. Leave them out, or put the data in a file."
        raise Invalid(field, problem, mentions=["retries"])
    if spec.unreadable_stdin:
        raise Invalid(
            field, "is at odds with `unreadable_stdin`. Give only one of them.", mentions=["unreadable_stdin"]
        )


def check_dependencies(policy: Policy) -> None:
    if policy.after_same_name and not policy.singleton_name:
        raise Invalid("after_same_name", "waits for jobs of the same name. Give `name` too.", mentions=["name"])
    for one in (one for one in policy.after if one.condition is Condition.SAME_INDEX):
        if one.task_index is not None or one.delay:
            raise Invalid("after", "same_index takes neither a task nor a delay. Leave that out.")
        if policy.is_gang or policy.in_order or policy.after_any or policy.awaits_inputs:
            others = ["gang", "in_order", "after_any", "expand_at_start"]
            problem = "same_index starts each task by itself, so it rules out `gang`, `in_order`, `after_any` and "
            raise Invalid("after", f"{problem}`expand_at_start`. Wait for the whole job instead.", mentions=others)


def _check_policy(policy: Policy) -> None:
    checks.check_range("task_count", policy.task_count, 1, limits.HIGHEST_INDEX + 1)
    checks.check_range("first_task_index", policy.first_index, 0, limits.HIGHEST_INDEX + 1 - policy.task_count)
    if policy.in_order and (policy.max_parallel or 1) > 1:
        problem = "runs one task at a time, but `max_parallel` allows more. Give only one of them."
        raise Invalid("in_order", problem, mentions=["max_parallel"])
    if policy.is_gang:
        checks.check_range("gang", policy.task_count, 1, limits.GANG)
        problem = "means nothing in a gang, whose tasks count from 0, and start and fail together. Leave it out."
        for field in ("max_parallel", "in_order", "max_failures", "first_index"):
            if getattr(policy, field):
                raise Invalid(field.replace("first_", "first_task_"), problem)
    retries = policy.retries
    if retries.only_on and retries.never_on:
        problem = "rules out every other code, so `fail_on` would mean nothing. Give only one of them."
        raise Invalid("retry_on", problem, mentions=["fail_on"])
    if (retries.only_on or retries.never_on) and not retries.after_failure:
        field = "retry_on" if retries.only_on else "fail_on"
        raise Invalid(field, "says when to retry, but there are no retries. Allow some, or leave it out.")


def check_inheritance(inheritance: Inheritance) -> None:
    checks.check_env("inheritance.env", inheritance.env)
    if not 0 <= inheritance.umask <= 0o777:
        raise Invalid("inheritance.umask", f"must be from 0 to 511 (octal 777), not {inheritance.umask}.")
    for name, value in inheritance.limits.items():
        if name not in _LEAST_LIMITS:
            raise Invalid("inheritance.limits", f"{quoted(name)} is not one of {', '.join(sorted(_LEAST_LIMITS))}.")
        if value != -1 and value < _LEAST_LIMITS[name]:
            problem = f"must be -1 or at least {_LEAST_LIMITS[name]:,}, not {value:,}. Raise it with ulimit."
            raise Invalid(f"inheritance.limits[{name!r}]", problem)


def check_exec_size(field: str, size: int) -> None:
    if size > limits.ARGUMENTS_BYTES:
        raise Invalid(
            field,
            f"arguments and environment take {size:,} bytes together, and Linux allows "
            f"{limits.ARGUMENTS_BYTES:,}. Put long data in a file.",
        )


def env_bytes(env: Mapping[str, str]) -> int:
    return _exec_bytes(env) + checks.bytes_in("".join(env.values())) + len(env)  # Each has a `=`.


def _exec_bytes(strings: Collection[str]) -> int:
    return checks.bytes_in("".join(strings)) + len(strings) * (1 + _POINTER_BYTES)


def warnings_of(spec: JobSpec) -> Iterator[Invalid]:
    if spec.append_files and not (spec.stdout_file or spec.stderr_file):
        yield Invalid("append_files", "has no effect, as there is no stdout_file or stderr_file")
    if spec.stop_messages and not (spec.stdout_file or spec.stderr_file):
        yield Invalid("stop_messages", "has no effect, as there is no stdout_file or stderr_file")
    if spec.policy.notify_on and not spec.policy.notify:
        yield Invalid("notify_on", "has no effect, as the job names no notifier")
    if spec.warning_signal and not spec.timeout:
        yield Invalid("warning_signal", "has no effect unless the server imposes a timeout, as the job has none")
    if spec.soft_memory and not spec.policy.shape.memory:
        yield Invalid("soft_memory", "has no effect, as resources.memory asks for none")
    retries, usual = spec.policy.retries, Retries()
    if not (retries.after_failure or retries.after_loss):
        if retries.delay != min(usual.delay, retries.max_delay):
            yield Invalid("retry_delay", "has no effect, as there are no retries")
        if retries.max_delay != max(usual.max_delay, retries.delay):
            yield Invalid("max_retry_delay", "has no effect, as there are no retries")
