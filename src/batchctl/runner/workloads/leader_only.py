"""What the tasks of a gang with `leader_only` run.

The followers keep an idle process, beside which programs can be started, and wait at a barrier. The server lets them
pass once the leader has succeeded, and stops them as in any gang if it has not.
"""

from batchctl.runner.launch_options import Container
from batchctl.runner.protocol import Launch, Step
from batchctl.runner.slots import Work

# The signals that are meant for the work must not end it, as its container would go with it.
_IDLE = "#!/bin/sh\ntrap '' HUP INT QUIT USR1 USR2 ALRM XCPU\nexec sleep 2147483647\n"


def for_rank(work: Work) -> Work:
    launch = work.launch
    steps, plan = launch["steps"], launch.get("sandbox")
    containers = plan["containers"] if plan else [None] * len(steps)
    parts: list[tuple[Step, Container | None]] = list(zip(steps, containers, strict=True))
    setup, rest = [one for one in parts if one[0]["setup"]], [one for one in parts if not one[0]["setup"]]
    main, container = next((one for one in rest if not one[0]["background"]), parts[-1])
    blank = main | {
        "command": [],
        "script": "",
        "script_path": "",
        "arguments": [],
        "timeout": None,
        "always_run": False,
    }
    barrier = (blank | {"barrier": "", "setup": False, "background": False}, None)
    own: Launch = launch.copy()
    if work.assignment["identity"]["BATCH_TASK_INDEX"] != "0":
        idle = blank | {"script": _IDLE, "setup": False, "background": True, "ignore_exit_status": True}
        rest = [(idle, container and container | {"entrypoint": None, "script_path": ""}), barrier]
        own |= {"stdin": False, "tty": False, "stall_timeout": None}
        own.pop("files", None)
    # The leader starts only when the others have their images and are set up.
    parts = [*setup, *([barrier] if setup or plan else []), *rest]
    own["steps"] = [step for step, _ in parts]
    if plan:
        own["sandbox"] = plan | {"containers": [container for _, container in parts]}
    return work._replace(launch=own)
