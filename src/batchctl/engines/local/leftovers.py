"""Cleans up the containers and the unfinished outputs that a dead runner has left. It blocks."""

import logging
from pathlib import Path
from typing import NamedTuple

from batchctl.runner import journal, protocol
from batchctl.runner.containers import cleanup
from batchctl.runner.outputs import publisher

logger = logging.getLogger(__name__)

_PUBLISHER_TIMEOUT = 20.0  # The results of the runner's other attempts wait for this long at most.


class _Output(NamedTuple):
    scratch: str  # the directory in which the task wrote
    partial: str  # where that is kept if it is unfinished


def clean_up(runner: str, journal_path: str, reports: list[protocol.Progress]) -> list[protocol.Progress]:
    """Returns the reports, in which the result of each lost attempt now says where its output is.

    An error is only logged, since what one attempt has left must not hold back the results of the others.
    """
    directory = Path(journal_path).parent
    for sandbox in directory.glob(f"{protocol.SANDBOXES}/*"):
        _remove_containers(sandbox)
    outputs = {
        attempt_id: _Output(scratch, entry.began.get("partial", ""))
        for attempt_id, entry in journal.load(journal_path).entries.items()
        if not entry.ended and entry.began and (scratch := entry.began["scratch"])
    }
    if not outputs:
        return reports

    publishers_are_gone = publisher.have_finished(str(directory), _PUBLISHER_TIMEOUT)
    for report in reports:
        if report["type"] == "ended" and report["failure"] and (output := outputs.get(report["id"])):
            note = _recover_output(output) if publishers_are_gone else _may_be_in_scratch(output)
            if note:
                report["failure"]["message"] += f". {note}"
    if publishers_are_gone:
        try:
            publisher.discard_spares(runner, [output.scratch for output in outputs.values()])
        except Exception:
            logger.exception("cannot clean up the scratch directories of runner %s", runner)
    return reports


def _remove_containers(sandbox: Path) -> None:
    try:
        for trouble in cleanup.clean_up(sandbox):
            logger.error("attempt %s may have left a container: %s", sandbox.name, trouble)
    except Exception:
        logger.exception("cannot clean up the containers of attempt %s", sandbox.name)


def _recover_output(output: _Output) -> str:
    """Finishes publishing the output, or sets it aside. Returns a message for the user."""
    try:
        return publisher.recover(output.scratch, output.partial)
    except Exception:
        logger.exception("cannot clean up the output in %r", output.scratch)
        return _may_be_in_scratch(output)


def _may_be_in_scratch(output: _Output) -> str:
    return f"Its output may still be in {output.scratch!r}"
