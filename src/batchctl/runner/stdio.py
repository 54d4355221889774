"""The stdin, stdout and stderr of an attempt's steps.

Usually stdin is /dev/null, and the other two share one pipe into the log. A job can ask for two things more: copies of
its output in files, and a console, through which a caller provides stdin or a terminal.
"""

import re

from batchctl.runner.attempt_log import AttemptLog, OutputPipe
from batchctl.runner.context import Context
from batchctl.runner.output_files import OutputFiles
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import Step
from batchctl.runner.slots import Work
from batchctl.runner.streams.console import Console, ConsoleOwner

# In a slot whose last task ended within this time, output is read only at the end or after this long. Too high stalls a
# task that fills its pipe.
_SHORT_TASK = 0.004
# A failed read leaves no trace in the kernel, so it is recognised by what programs print about it.
_READ_ERROR = rb"(?i)bad file descriptor|EBADF|stdin|standard input|error reading|read error"


class AttemptStdio:
    def __init__(self, context: Context, work: Work, log: AttemptLog, tree: ProcessTree, owner: ConsoleOwner) -> None:
        """Raises OSError, and holds nothing, if there are no descriptors."""
        launch = self._launch = work.launch
        is_short = context.slots.latest_duration(work.assignment["slot"]) < _SHORT_TASK
        self.pipe = OutputPipe(context.reactor, log, watch_after=_SHORT_TASK if is_short else 0)
        self.files: OutputFiles | None = None
        self.console: Console | None = None
        self._stdin = context.spawner.unreadable_stdin if launch.get("unreadable_stdin") else -1
        try:
            if names := launch.get("files"):
                self.files = OutputFiles(context.reactor, self.pipe, names)
            if launch.get("stdin") or launch.get("tty"):
                self.console = Console(context, tree, self.pipe, owner, is_terminal=launch["tty"])
        except OSError:
            self.close()
            raise

    @property
    def awaits_caller(self) -> bool:
        """Whether the first step must wait, because nobody has attached to the console yet."""
        return self.console is not None and not self.console.has_had_caller

    def for_step(self, step: Step) -> Stdio:
        if self.console:
            stdio = self.console.stdio_of(step)
        else:
            stdio = Stdio(self._stdin, self.pipe.write_end, self.pipe.write_end)
        if self.files and not self._launch.get("tty"):
            return stdio._replace(stderr=self.files.stderr)
        return stdio

    def advice_on_stdin(self) -> str:
        """A sentence to append to a failure's message, if the task seems to have failed by reading stdin."""
        if self._launch.get("unreadable_stdin") and re.search(_READ_ERROR, self.pipe.tail):
            return ". If it reads stdin, pass that on with `batchctl run --stdin`"
        return ""

    def close(self) -> None:
        if console := self.console:
            self.console = None
            console.close()
        if self.files:
            self.files.close()  # This closes the pipe too.
        else:
            self.pipe.close()
