"""Works out which program a step runs, and with which arguments, as a shell in its working directory would."""

import os
from typing import NamedTuple

from batchctl.errors import quoted
from batchctl.runner.errors import NOT_FOUND, CannotStart, as_start_error
from batchctl.runner.protocol import Step

LONGEST_SHEBANG = 4096


class Command(NamedTuple):
    """What a step runs. It is the same for all tasks of a job."""

    step: Step
    workdir: str
    path: str | None  # the PATH that was searched
    program: str
    argv: list[str]  # for a step with a script's text, what comes before the name of its file

    def argv_with(self, script_file: str) -> list[str]:
        return [*self.argv, script_file, *self.step.get("arguments", ())] if script_file else self.argv


def enter_and_resolve(step: Step, workdir: str, env: dict[str, str]) -> Command:
    """Changes to the working directory, and finds the step's program from there. Raises CannotStart or Shortage.

    A script is passed to its interpreter as a file, so it can have any size and need not be executable.
    """
    with as_start_error(f"cannot enter the working directory {quoted(workdir)}"):
        os.chdir(workdir)
    if step["command"]:
        argv = step["command"]
    elif step["script"]:
        argv = _interpreter(os.fsencode(step["script"][:LONGEST_SHEBANG]), step, env)
    else:
        path = os.path.abspath(step["script_path"])
        argv = [*_interpreter(_start_of(path), step, env), path, *step.get("arguments", ())]
    return Command(step, workdir, env.get("PATH"), _find_program(argv[0], env), argv)


def shebang_of(script: bytes) -> list[str]:
    """The program on the script's `#!` line, and its argument. Empty if there is no such line."""
    first_line = script[:LONGEST_SHEBANG].partition(b"\n")[0].partition(b"\0")[0]
    if not first_line.startswith(b"#!"):
        return []
    return [os.fsdecode(word) for word in first_line[2:].strip().split(None, 1)]


def _start_of(script_path: str) -> bytes:
    with as_start_error(f"cannot read the script {quoted(script_path)}"):
        fd = os.open(script_path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall the runner.
        try:
            return os.read(fd, LONGEST_SHEBANG)
        finally:
            os.close(fd)


def _interpreter(script: bytes, step: Step, env: dict[str, str]) -> list[str]:
    return shebang_of(script) or [step["interpreter"] or _default_shell(env)]


def _default_shell(env: dict[str, str]) -> str:
    return _search("bash", f"{env.get('PATH', os.defpath)}:{os.defpath}") or "/bin/sh"


def _find_program(name: str, env: dict[str, str]) -> str:
    if "/" in name:
        return name
    if found := _search(name, env.get("PATH", os.defpath)):
        return found
    hint = "To run a shell line, use -c." if " " in name else "Check its spelling, or give its path."
    raise CannotStart(f"no program {quoted(name)} in the task's PATH. {hint}", NOT_FOUND)


def _search(name: str, path: str) -> str | None:
    for directory in path.split(":"):
        if os.access(candidate := f"{directory or '.'}/{name}", os.X_OK) and os.path.isfile(candidate):
            return candidate
    return None
