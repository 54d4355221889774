"""The command `slurm install`. The programs that it installs are in `compat.slurm`."""

import os
import shlex
from typing import Annotated

from batchctl.cli.arguments.signatures import Argument
from batchctl.cli.display.output import say
from batchctl.compat.slurm import programs


def install(
    directory: Annotated[str, Argument("DIR", help="The directory for them, which is created if needed.")],
) -> None:
    """Put sbatch, srun, squeue, sacct, scancel, scontrol and sinfo in DIR, and print their paths.

    They take Slurm's options and print Slurm's output, but run the jobs on batchctl. No other file is replaced.
    """
    directory = os.path.abspath(os.path.expanduser(directory))
    print(*programs.install(directory), sep="\n")
    if not programs.is_on_path("sbatch"):
        say(f'to use them, put the directory first on PATH: export PATH={shlex.quote(directory)}:"$PATH"')
