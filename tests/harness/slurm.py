"""Slurm's commands, installed beside a server, and transcripts of what a real Slurm answers to them.

In a transcript, a line with `$ ` is a command for bash. Its stdout follows, then its stderr after `! `, and then its
exit code unless that is 0. To record one, run this file with its path beside a new Slurm whose one node has 4 CPUs:
`python tests/harness/slurm.py tests/slurm/transcripts/jobs.txt`.
"""

import getpass
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_SHOW = r"""show() { sed '$a\' .out; sed 's/^/! /' .err; [ "$1" = 0 ] || echo "[exit $1]"; }"""


class Slurm:
    def __init__(self, server, directory):
        from batchctl.compat.slurm import programs

        programs.install(str(directory / "bin"))
        self.server, self.directory = server, directory
        self.env = server.cli.env | {"PATH": f"{directory}/bin:{server.cli.env['PATH']}"}

    def __call__(self, line, code=0):
        return self.server.cli.shell(line, code, env=self.env, cwd=self.directory)


def commands_in(transcript):
    return re.findall(r"^\$ (.*)$", transcript, re.MULTILINE)


def play(commands, directory, env, pause=""):
    """Returns their transcript, as root would get it on `localhost`."""
    script = [_SHOW]
    for number, command in enumerate(commands):
        script += [
            pause * command.startswith(("sacct", "squeue")),
            f"echo '$ #{number}'",
            f"{{ {command}\n}} >.out 2>.err; show $?",
        ]
    options = {"cwd": directory, "env": env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    output = subprocess.run(["bash", "-c", "\n".join(script)], check=True, timeout=170, **options).stdout
    output = output.replace(os.path.realpath(directory), "/here").replace(os.uname().nodename, "localhost")
    output = output.replace(f" {getpass.getuser():>8.8} ", "     root ").replace(f"by {os.getuid()}", "by 0")
    return re.sub(r"^\$ #(\d+)$", lambda match: f"$ {commands[int(match[1])]}", output, flags=re.MULTILINE)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:  # Slurm's scheduler and accounting lag behind its commands.
        path.write_text(play(commands_in(path.read_text()), scratch, {"PATH": os.environ["PATH"]}, pause="sleep 3"))
