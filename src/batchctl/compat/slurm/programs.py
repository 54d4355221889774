"""Installs the commands, and is the entry point of each. It turns every exception into a message and an exit code."""

import gc
import importlib
import io
import os
import signal
import sys
from contextlib import suppress

from batchctl.errors import UserError

# Each command, with the module that has a function of the command's name.
PROGRAMS = {
    **{name: name for name in ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")},
    **dict.fromkeys(("sacctmgr", "sshare"), "sacct"),
}
_IMPORT = f"from {__name__} import main\n"
_PROGRAM = """\
try:
    {import_line}except ImportError:
    raise SystemExit("{name}: error: batchctl is not installed on this node. Install it at the same path on each.")
main("{name}")
"""
_LONGEST_SHEBANG = 255


def install(directory: str) -> list[str]:
    """Returns the paths. It replaces its own earlier files, and no others."""
    paths = [os.path.join(directory, name) for name in sorted(PROGRAMS)]
    if foreign := [path for path in paths if os.path.lexists(path) and not _is_ours(path)]:
        raise UserError(f"{foreign[0]} exists, and is not batchctl's. Choose another directory.")
    # With -E, a PYTHONPATH that a job's script has set for its own program does not reach ours.
    shebang = f"#!{sys.executable} -EP\n"
    if len(sys.executable.split()) > 1:
        shebang = f"#!/usr/bin/env -S '{sys.executable}' -EP\n"
    if len(os.fsencode(shebang)) > _LONGEST_SHEBANG:
        raise UserError(f"the path {sys.executable} is too long for a `#!` line. Install batchctl at a shorter one.")
    os.makedirs(directory, exist_ok=True)
    for path in paths:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o777), "wb") as file:
            file.write(os.fsencode(shebang + _PROGRAM.format(import_line=_IMPORT, name=os.path.basename(path))))
    return paths


def is_on_path(name: str, path: str | None = None) -> bool:
    """Whether the command that a shell would find is batchctl's."""
    candidates = (os.path.join(one, name) for one in os.get_exec_path(None if path is None else {"PATH": path}))
    return _is_ours(next((one for one in candidates if os.access(one, os.X_OK)), ""))


def _is_ours(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return _IMPORT.encode() in file.read(1024)
    return False


def main(name: str) -> None:
    if name != "srun":  # The other commands exit at once, and garbage collection would take a tenth of their time.
        gc.disable()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for stream in ("stdout", "stderr"):
        if isinstance(opened := getattr(sys, stream), io.TextIOWrapper):
            opened.reconfigure(errors="surrogateescape")
        else:
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    try:
        module = importlib.import_module(f"{__package__}.{PROGRAMS[name]}")
        code = getattr(module, name)(sys.argv[1:]) or 0
        sys.stdout.flush()
    except Exception as error:
        code = report(name, error)
    os._exit(code)  # Tearing Python down takes as long as the call, and would wait for srun's threads.


def report(program: str, error: Exception) -> int:
    """Prints the error, and returns the exit code for it."""
    from batchctl.compat.slurm.values import SlurmError

    lead = f"{program}: error: "
    code = 1
    if isinstance(error, SlurmError):
        text, code = error.text, error.code
        if error.is_bare:
            lead = ""
    elif isinstance(error, UserError | OSError):
        text = str(error)
    else:
        text = f"unexpected {error!r}. This is a bug in batchctl: please report it."
    with suppress(OSError):
        sys.stdout.flush()
    print("".join(f"{lead}{line}\n" for line in text.split("\n")), end="", file=sys.stderr, flush=True)
    return code
