"""Rewords an error of the SDK or the server, which names fields, for somebody who typed options."""

import re

from batchctl.cli.display.output import say

_SAME_NAME = (
    *("setup", "image", "env", "workdir", "array", "each_line", "each_file", "output_dir", "skip_existing"),
    *("max_parallel", "in_order", "max_failures", "cpus", "gpus", "memory", "retries", "lost_retries"),
    *("retry_delay", "max_retry_delay", "retry_on", "fail_on", "timeout", "job_timeout", "grace", "priority"),
    *("after", "start_after", "request_id"),
    *("gang", "require", "placement", "max_per_node", "recycle_after", "idle_timeout", "start_timeout"),
)
_OPTIONS = {
    **{field: f"--{field.replace('_', '-')}" for field in _SAME_NAME},
    "run": "-c",
    "artifacts": "--artifact",
    "labels": "--label",
    "secrets": "--secret",
    "named": "--resource",
    "named_resources": "--resource",
    "resources": "--cpus, --gpus, --memory or --resource",
    "task_count": "--array",
    "first_task_index": "--array",
}
_FIELD = re.compile(r"(?:[a-z_]+\.)*([a-z_]+)(\[.*?\])?(?:\.[a-z_]+)?: (.*)", re.DOTALL)
# These say which thing a command is about, which the sentence after them does too.
_SUBJECTS = ("job_id", "job_ids", "task_index", "attempt", "name", "signal")
_FLAG = re.compile(r"(?<= )--[a-z-]+")
# Quoted text is the user's, and comes first so that nothing in it is taken for a field.
_MENTION = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|(?<![\w/])`?([a-z]+(?:_[a-z]+)+)`?(?![\w/])""")


def complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        say(f"error: cannot use {error.filename or 'the output'}: {error.strerror}.")
    else:
        say(f"error: {_reworded(str(error))}")


def _reworded(message: str) -> str:
    lead = ""
    if match := _FIELD.fullmatch(message):
        field, key, problem = match.groups()
        option = _OPTIONS.get(field)
        if field in _SUBJECTS or option in _FLAG.findall(problem):  # An option is named once.
            message = problem
        elif option:
            lead, message = f"{option}{f' {key[1:-1]}' if key else ''}: ", problem
    return lead + _MENTION.sub(lambda mention: _OPTIONS.get(mention[1], mention[0]), message)
