"""Checks the fields of a job against each other, and warns of those that have no effect.

`spec.wire` has checked each field by itself before. Errors name the proto's fields.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from string import Template

from batchctl import buckets, patterns
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.spec import Condition, Inheritance, JobSpec, Policy, Retries, Step, service_variable

_POINTER_BYTES = 8
_INPUT_BYTES = limits.ARGUMENT_BYTES - len("BATCH_INPUT=")
_MOST_BYTES_PER_CHARACTER = 4
# The runner applies a submitter's limits to itself while it starts the task, and needs this much.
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


def check_spec(spec: JobSpec, inheritance: Inheritance | None, allowed: SpecLimits) -> None:
    """Raises Invalid for a job that could never run as it is described."""
    _check_artifacts(spec.artifacts)
    _check_variable_patterns(spec)
    _check_warning_signal(spec)
    _check_mount_count(spec)
    _check_listing_at_start(spec)
    _check_inputs_and_outputs(spec)
    _check_buckets(spec)
    _check_notices(spec)
    _check_task_count(spec, allowed)
    _check_gang(spec)
    _check_retries(spec.policy.retries)
    _check_unless_running(spec)
    check_dependencies(spec.policy)
    _check_interactive(spec)
    _check_needed_services(spec.policy.needs)
    _check_variables(spec, inheritance, allowed)


def warnings_of(spec: JobSpec) -> Iterator[Invalid]:
    """Yields one for each field that is set and has no effect. They are not raised."""
    for field in ("append_files", "stop_messages"):
        if getattr(spec, field) and not (spec.stdout_file or spec.stderr_file):
            yield Invalid(field, "has no effect, as there is no stdout_file or stderr_file")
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
                _check_artifact_path(pattern, alternative.split("/"))
        except patterns.PatternError as error:
            raise Invalid("artifacts", f"{quoted(pattern)}: {error}") from None


def _check_artifact_path(pattern: str, parts: Sequence[str]) -> None:
    """Raises PatternError for a part that cannot be compiled."""
    names = list(map(patterns.literal, parts))
    if names[0] == "" or parts[0] == "~" or ".." in names:
        problem = "could leave the task's working directory. Give a path below it, with no '..'."
        raise Invalid("artifacts", f"{quoted(pattern)} {problem}")
    for part, name in zip(parts, names, strict=True):
        if name is None:
            patterns.component_regex(part)


def _check_expanded_size(expanded: Sequence[str]) -> None:
    if len(expanded) > limits.ARTIFACT_EXPANSIONS or sum(map(len, expanded)) > limits.ARTIFACT_EXPANDED_LENGTH:
        limit = f"{limits.ARTIFACT_EXPANSIONS:,} patterns or {limits.ARTIFACT_EXPANDED_LENGTH:,} characters"
        raise Invalid("artifacts", f"stand for more than {limit} together, the limit. Use a wildcard such as `*`.")
    if sum(pattern.count("[:") for pattern in expanded) > limits.ARTIFACT_CLASSES:
        raise Invalid("artifacts", f"have more than {limits.ARTIFACT_CLASSES} classes such as [:alpha:]. Use `?`.")


def _check_variable_patterns(spec: JobSpec) -> None:
    checks.pattern_to_format("stdout_file", spec.stdout_file)
    checks.pattern_to_format("stderr_file", spec.stderr_file)
    checks.check_count("env_patterns", spec.env_patterns, limits.ENV_PATTERNS)
    for name, pattern in spec.env_patterns.items():
        checks.pattern_to_format(f"env_patterns[{quoted(name)}]", pattern)
        if name in spec.env or name in spec.secrets or name in spec.secret_refs:
            raise Invalid("env_patterns", f"{quoted(name)} is given a value too. Remove one of them.")
    for cause, pattern in spec.stop_messages.items():
        if cause not in ("timeout", "memory_limit", "stop"):
            raise Invalid("stop_messages", f"{quoted(cause)} is not a cause. Give timeout, memory_limit or stop.")
        checks.pattern_to_format(f"stop_messages[{quoted(cause)}]", pattern)
    if spec.tty and spec.stderr_file:
        raise Invalid("stderr_file", "would stay empty, as a terminal has only one output. Leave it out.")


def _check_warning_signal(spec: JobSpec) -> None:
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
    """Limits the mounts of a task. Each volume or option of a container may need all of the job's volumes mounted."""
    if not spec.volumes:
        return
    containers = (step.container for step in spec.steps if step.container)
    count = len(spec.volumes) * sum(len(one.volumes + one.options) for one in containers)
    if count > limits.MOUNTS:
        problem = f"times the containers' own volumes and options makes {count:,}, and the limit is {limits.MOUNTS:,}"
        raise Invalid("volumes", f"their number {problem}. Mount one directory that holds several of them.")


def _check_listing_at_start(spec: JobSpec) -> None:
    field = next((name for name in ("each_file", "each_line") if getattr(spec, name)), "each_row")
    if spec.skip_existing and not (spec.each_file and spec.output_dir):
        problem = "needs `each_file` and `output_dir`, which determine the name of each output."
        raise Invalid("skip_existing", problem, mentions=["each_file", "output_dir"])
    if spec.is_listed_at_start and not spec.expand_at_start:
        problem = "is listed by the server only with `expand_at_start`. Set that, or give the inputs themselves."
        raise Invalid(field, problem, mentions=["expand_at_start"])
    has_other_tasks = spec.policy.task_count > 1 or spec.policy.is_gang or spec.task_env or spec.inputs
    if (spec.each_file and spec.each_line) or (spec.policy.awaits_inputs and has_other_tasks):
        raise Invalid(field, "says which tasks there are, and so does another option. Give only one of them.")


def _check_inputs_and_outputs(spec: JobSpec) -> None:
    has_lists = (spec.inputs or spec.task_env) and not spec.sweep
    if spec.policy.task_indexes and (has_lists or spec.policy.is_gang or spec.policy.awaits_inputs):
        raise Invalid("task_indexes", "has gaps, so the job can have no inputs, `task_env` or gang. Leave one out.")
    if spec.input_tree and not spec.inputs:
        raise Invalid("input_tree", "only holds the files of `inputs`. Give those too.", mentions=["inputs"])
    if spec.store_outputs and not spec.output_dir:
        raise Invalid("store_outputs", "needs `output_dir`, which gives tasks an output.", mentions=["output_dir"])
    uses_root = (spec.inputs or spec.each_line) and (spec.output_dir or buckets.is_url(spec.input_root))
    if spec.input_root and not uses_root:
        problem = "only says where outputs go. Give inputs and `output_dir` too, or leave it out."
        raise Invalid("input_root", problem, mentions=["output_dir"])


def _check_buckets(spec: JobSpec) -> None:
    for field, other in (("input_root", "input_tree"), ("each_file", "input_tree"), ("output_dir", "store_outputs")):
        if not buckets.is_url(url := getattr(spec, field)):
            continue
        if problem := buckets.problem_with(url):
            raise Invalid(field, f"{problem}.")
        if getattr(spec, other):
            raise Invalid(other, f"is not for files in a bucket, as `{field}` names. Leave it out.", mentions=[field])
    if buckets.is_url(spec.output_dir) and spec.output_dir.rstrip("/") == spec.input_root.rstrip("/"):
        raise Invalid("output_dir", "holds the inputs, which their outputs would overwrite. Choose another.")


def _check_notices(spec: JobSpec) -> None:
    if unknown := set(spec.policy.notify_on) - {"started", "succeeded", "failed", "cancelled"}:
        raise Invalid(
            "notify_on", f"{quoted(min(unknown))} is not an event. Give started, succeeded, failed or cancelled."
        )
    checks.check_script("on_failure", spec.on_failure)
    checks.check_script("on_success", spec.on_success)


def _check_task_count(spec: JobSpec, allowed: SpecLimits) -> None:
    policy = spec.policy
    counted_by = "grid" if spec.sweep and spec.sweep.grid else "task_count"
    checks.check_limit(counted_by, policy.task_count, "tasks", allowed.tasks)
    checks.check_range("task_count", policy.task_count, 1, limits.HIGHEST_INDEX + 1)
    checks.check_range("first_task_index", policy.first_index, 0, limits.HIGHEST_INDEX + 1 - policy.task_count)
    if policy.in_order and (policy.max_parallel or 1) > 1:
        problem = "runs one task at a time, but `max_parallel` allows more. Give only one of them."
        raise Invalid("in_order", problem, mentions=["max_parallel"])


def _check_gang(spec: JobSpec) -> None:
    policy = spec.policy
    if policy.leader_only and (not policy.is_gang or any(step.barrier is not None for step in spec.steps)):
        raise Invalid("leader_only", "is for a gang with no barrier. Give `gang`, or leave it out.", mentions=["gang"])
    if not policy.is_gang:
        return
    checks.check_range("gang", policy.task_count, 1, limits.GANG)
    for field, value in (
        ("max_parallel", policy.max_parallel),
        ("in_order", policy.in_order),
        ("max_failures", policy.max_failures),
        ("first_task_index", policy.first_index),
    ):
        if value:
            problem = "means nothing in a gang, whose tasks count from 0, and start and fail together. Leave it out."
            raise Invalid(field, problem)


def _check_retries(retries: Retries) -> None:
    if retries.only_on and retries.never_on:
        problem = "rules out every other code, so `fail_on` would mean nothing. Give only one of them."
        raise Invalid("retry_on", problem, mentions=["fail_on"])
    if (retries.only_on or retries.never_on) and not retries.after_failure:
        field = "retry_on" if retries.only_on else "fail_on"
        problem = "says when to retry, but there are no retries. Give `retries` too, or leave it out."
        raise Invalid(field, problem, mentions=["retries"])


def _check_unless_running(spec: JobSpec) -> None:
    if spec.unless_running and not spec.name:
        raise Invalid("unless_running", "looks for a job of the same name. Give `name` too.", mentions=["name"])


def check_dependencies(policy: Policy) -> None:
    if policy.after_same_name and not policy.singleton_name:
        raise Invalid("after_same_name", "waits for jobs of the same name. Give `name` too.", mentions=["name"])
    for dependency in policy.after:
        if dependency.condition is not Condition.SAME_INDEX:
            continue
        if dependency.task_index is not None or dependency.delay:
            raise Invalid("after", "same_index takes neither a task nor a delay. Leave that out.")
        if policy.is_gang or policy.in_order or policy.after_any or policy.awaits_inputs:
            others = ["gang", "in_order", "after_any", "expand_at_start"]
            problem = "same_index starts each task by itself, so it rules out `gang`, `in_order`, `after_any` and "
            raise Invalid("after", f"{problem}`expand_at_start`. Wait for the whole job instead.", mentions=others)


def _check_interactive(spec: JobSpec) -> None:
    policy = spec.policy
    if not policy.is_interactive:
        return
    field = "tty" if spec.tty else "stdin"
    if (policy.task_count > 1 or policy.is_gang) and not policy.leader_only:
        raise Invalid(field, "is for a job of one task, and no gang. Put the data in a file that each task reads.")
    if policy.retries.after_failure or policy.retries.after_loss:
        problem = "can be read only once, so `retries` would get no input. Leave them out, or put the data in a file."
        raise Invalid(field, problem, mentions=["retries"])
    if spec.unreadable_stdin:
        raise Invalid(field, "conflicts with `unreadable_stdin`. Give only one of them.", mentions=["unreadable_stdin"])


def _check_needed_services(names: Sequence[str]) -> None:
    variables = set()
    for name in names:
        checks.check_service_name("needs", name)
        variable = service_variable(name)
        if variable in variables:
            raise Invalid("needs", f"two of them would set {variable}. Name each once, or rename a service.")
        variables.add(variable)


def _check_variables(spec: JobSpec, inheritance: Inheritance | None, allowed: SpecLimits) -> None:
    if twice := spec.secrets.keys() & spec.env.keys():
        problem = "is in env too, where its value would be shown. Remove it there."
        raise Invalid("secrets", f"{quoted(min(twice))} {problem}")
    job_bytes = env_bytes({**(inheritance.env if inheritance else {}), **spec.env, **spec.secrets})
    for step in spec.steps or [Step()]:
        step_bytes = job_bytes + env_bytes(step.env)
        checks.check_limit("env", step_bytes, "bytes of variables", allowed.env_bytes)
        check_exec_size("command" if step.command else "env", step_bytes + _exec_bytes(step.command + step.arguments))


def check_exec_size(field: str, size: int) -> None:
    if size > limits.ARGUMENTS_BYTES:
        raise Invalid(
            field,
            f"arguments and environment take {size:,} bytes together, and Linux allows "
            f"{limits.ARGUMENTS_BYTES:,}. Put long data in a file.",
        )


def env_bytes(env: Mapping[str, str]) -> int:
    """How much of Linux's limit on arguments and variables these take."""
    return _exec_bytes(env) + checks.bytes_in("".join(env.values())) + len(env)  # Each has a `=`.


def _exec_bytes(strings: Collection[str]) -> int:
    return checks.bytes_in("".join(strings)) + len(strings) * (1 + _POINTER_BYTES)


def check_inputs(inputs: Sequence[str], start: int, input_root: str) -> None:
    """Checks a part of the list `inputs`. `start` is the position of the first in the whole list."""
    root = f"{input_root.rstrip('/')}/" if input_root else ""
    for position, text in enumerate(inputs, start):
        if "\0" in text or len(text) * _MOST_BYTES_PER_CHARACTER > _INPUT_BYTES:
            checks.check_text(f"inputs[{position}]", text, _INPUT_BYTES)
        if root and not _lies_below(root, text):
            problem = f"{quoted(text)} does not lie below `input_root`, so its output would have no place."
            raise Invalid(f"inputs[{position}]", problem, mentions=["input_root"])


def _lies_below(root: str, path: str) -> bool:
    parts = path[len(root) :].split("/")
    return path.startswith(root) and ".." not in parts and parts[-1] not in ("", ".")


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
