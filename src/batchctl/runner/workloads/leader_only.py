"""What the tasks of a gang with `leader_only` run.

Rank 0, the leader, runs the job's steps. The other ranks run the setup, keep an idle process beside which programs can
be started, and wait at a barrier. The server lets them pass once the leader has succeeded, and stops them as in any
gang if it has not.
"""

from typing import NamedTuple

from batchctl.runner.launch_options import Container
from batchctl.runner.protocol import Step
from batchctl.runner.slots import Work

# The signals that are meant for the work must not end it, as its container would go with it.
_IDLE_SCRIPT = "#!/bin/sh\ntrap '' HUP INT QUIT USR1 USR2 ALRM XCPU\nexec sleep 2147483647\n"


class _Part(NamedTuple):
    step: Step
    container: Container | None


def work_of_rank(work: Work) -> Work:
    """Returns the work with the steps that this task of the gang runs."""
    launch = work.launch.copy()
    plan = launch.get("sandbox")
    containers = plan["containers"] if plan else [None] * len(launch["steps"])
    parts = [_Part(*pair) for pair in zip(launch["steps"], containers, strict=True)]
    setup = [part for part in parts if part.step["setup"]]
    rest = [part for part in parts if not part.step["setup"]]
    main = next((part for part in rest if not part.step["background"]), parts[-1])
    barrier = _Part(_emptied(main.step) | {"barrier": "", "background": False}, None)

    if work.assignment["identity"]["BATCH_TASK_INDEX"] != "0":
        rest = [_idle_in_place_of(main), barrier]
        launch |= {"stdin": False, "tty": False, "stall_timeout": None}
        launch.pop("files", None)
    if setup or plan:  # The leader starts only when the others have their images and are set up.
        setup.append(barrier)

    launch["steps"] = [part.step for part in setup + rest]
    if plan:
        launch["sandbox"] = plan | {"containers": [part.container for part in setup + rest]}
    return work._replace(launch=launch)


def _idle_in_place_of(main: _Part) -> _Part:
    step = _emptied(main.step) | {"script": _IDLE_SCRIPT, "background": True, "ignore_exit_status": True}
    container = main.container | {"entrypoint": None, "script_path": ""} if main.container else None
    return _Part(step, container)


def _emptied(step: Step) -> Step:
    """The step with its variables, and with nothing to run."""
    return step | {
        "command": [],
        "script": "",
        "script_path": "",
        "arguments": [],
        "timeout": None,
        "always_run": False,
        "setup": False,
    }
