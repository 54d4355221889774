"""The script that starts a shell step in its container, and gives the step's children their grace period.

When a container's first program exits, Linux kills all its other processes. A shell exits at once on SIGTERM, and
never waits for the `tee` of `> >(tee file)`. So this script sends SIGTERM to every process in the container, and stays
until they have exited. It needs /bin/sh, which only a step that runs a shell is sure to have.
"""

import math
import os
import shlex
import signal
from collections.abc import Mapping

from batchctl.runner.processes.process_tree import RELAYED

# Paths in the container.
PATH = "/.batchctl/init"
STEP_SCRIPT = "/.batchctl/script"
UNFINISHED = "/.batchctl/unfinished"  # The script writes to this file if a process was still writing the output.

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")

# `kill -1` reaches every process in sight, so it is used only right below the init of a PID namespace. The script
# sets no variable of its own before the program has started, as that could change one of the job's. Its own stderr is
# closed off, or the shell would add "Terminated" to the log.
_START = """\
[ "$PPID" = 1 ] || exec "$@"
"""
# For Apptainer, whose processes the node signals itself.
_RUN = """\
exec 9>&2 2>/dev/null
trap warned=1 TERM
(exec "$@" 2>&9 9>&-)
code=$?
"""
# For Docker and Podman, whose signals arrive here. A shell runs traps only while its program is in the background,
# and only bash lets a program that it starts with `&` receive SIGINT and SIGQUIT. In dash and BusyBox, a subshell
# therefore starts the program in a pipeline, and is killed by the pipeline's other command. The program's pid and exit
# code come back through a pipe, which is what those shells make of a here-document.
_RUN_AND_RELAY = f"""\
[ "$BASH_VERSION" ] || ! command -v bash >/dev/null || exec bash --posix "$0" "$@"
exec 9>&2 2>/dev/null
[ "$BASH_VERSION" ] || exec 8<<END
END
if [ -p /proc/self/fd/8 ]; then
    (
        read -r _pid _rest </proc/self/stat
        {{
            trap : TERM
            (read -r _pid _rest </proc/self/stat; echo "$_pid" >&7; exec "$@" >&6 2>&9 6>&- 7>&- 8<&- 9>&-)
            echo "$?" >&7
        }} | kill -KILL "$_pid"
    ) 6>&1 7>/proc/self/fd/8
    read -r program <&8
    code=137
    wait_for_program() {{ read -r line <&8 && code=$line; }}
else
    {{ (trap - INT QUIT; exec "$@" <&5 2>&9 5<&- 8<&- 9>&-) & }} 5<&0
    program=$!
    wait_for_program() {{ wait "$program"; code=$?; }}
fi
warned=
for number in {" ".join(str(int(number)) for number in sorted(RELAYED - {signal.SIGTERM}))}; do
    command trap "interrupted=1; kill -$number $program" "$number"
done
trap 'interrupted=1 warned=1; kill -TERM -1' TERM
while interrupted=; wait_for_program; [ "$interrupted" ]; do :; done
"""
# In a job with an output, the processes that are left get the grace period to exit by themselves. The output then
# counts as unfinished if one has it open or in its arguments, is a subshell of the step, or is busy, and after the last
# step also if nothing has been written.
_END = """\
PATH=$PATH:/usr/bin:/bin
any_process() {{ kill -0 -1; }}
any_writer() {{
    {is_last_step} && [ ! "$(ls -A "${{BATCH_OUTPUT%/*}}")" ] && return
    for process in /proc/[0-9]*; do
        [ "$process" = /proc/1 ] || [ "$process" = /proc/$$ ] ||
            case $(ls -l "$process/fd/"; cat "$process/cmdline" "$process/stat") in
                *{output}* | *{step_script}* | *"$arguments"* | *") R "*) return 0 ;;
            esac
    done
    return 1
}}
wait_for_all() {{
    tenths={tenths}
    while any_process; do
        [ $((tenths -= 1)) -ge 0 ] || return 1
        sleep 0.1
    done
}}
if [ "$warned" != 1 ] && any_process; then
    sleep 0.1
    if [ {output} ] && [ "$code" = 0 ]; then
        arguments=$(printf %s "$@")
        wait_for_all || ! any_writer || echo >{unfinished}
    fi
    [ "$warned" = 1 ] || kill -TERM -1
fi
wait_for_all
exit "$code"
"""


def is_shell(program: str) -> bool:
    return os.path.basename(program) in _SHELLS


def implies_a_shell(shebang: list[str]) -> bool:
    """An image with `env`, as in `#!/usr/bin/env python`, has a shell too."""
    return any(is_shell(program) or os.path.basename(program) == "env" for program in shebang[:1])


def text(
    grace: float, output_directory: str, is_last_step: bool, relays_signals: bool, exports: Mapping[str, str]
) -> str:
    # Only the end of the path is the same through any symbolic link.
    output = "/".join(output_directory.split("/")[-2:]).removeprefix(".")
    end = _END.format(
        output=shlex.quote(output),
        is_last_step="true" if is_last_step else "false",
        step_script=STEP_SCRIPT,
        unfinished=UNFINISHED,
        tenths=math.ceil(grace * 10),
    )
    variables = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in exports.items())
    return variables + _START + (_RUN_AND_RELAY if relays_signals else _RUN) + end


def command(argv: list[str]) -> list[str]:
    """Runs `argv` through the script. Bash is kept where the step names it, as dash drops variables such as `a.b`."""
    shell = [argv[0], "--posix"] if os.path.basename(argv[0]) == "bash" else ["/bin/sh"]
    return [*shell, PATH, *argv]
