"""Rewords an error of the SDK or the server, which names fields, for somebody who typed options."""

import re

from batchctl.cli.display.output import say

_SAME_NAME = (
    *("name", "setup", "image", "env", "workdir", "array", "each_line", "each_file", "output_dir", "skip_existing"),
    *("max_parallel", "in_order", "max_failures", "cpus", "gpus", "memory", "retries", "lost_retries"),
    *("retry_delay", "retry_on", "fail_on", "timeout", "job_timeout", "grace", "priority", "after", "start_after"),
    *("gang", "require", "placement", "max_per_node", "size", "recycle_after", "idle_timeout", "start_timeout"),
)
_OPTIONS = {
    **{field: f"--{field.replace('_', '-')}" for field in _SAME_NAME},
    "run": "-c",
    "artifacts": "--artifact",
    "labels": "--label",
    "secrets": "--secret",
    "named": "--resource",
    "task_count": "--array",
    "first_task_index": "--array",
}
_FIELD = re.compile(r"(?:[a-z_]+\.)*([a-z_]+)(\[.*?\])?(?:\.[a-z_]+)?: (.*)", re.DOTALL)
# These say which thing a command is about, which the sentence after them does too.
_SUBJECTS = ("job_id", "job_ids", "task_index", "attempt", "resources", "name", "signal")
_OF_A_MISFIT = ("job needs ", "the pool needs ")  # These go on to name the option.
_NEEDS_A_SUBJECT = ("are ", "has ", "holds ", "is ", "means ", "must ")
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
        if problem.startswith(_OF_A_MISFIT) or (field in _SUBJECTS and not problem.startswith(_NEEDS_A_SUBJECT)):
            message = problem
        elif field in _OPTIONS:
            lead, message = f"{_OPTIONS[field]}{f' {key[1:-1]}' if key else ''}: ", problem
    return lead + _MENTION.sub(lambda mention: _OPTIONS.get(mention[1], mention[0]), message)
