"""Shows the progress of uploads and downloads, and downloads a job's outputs while `run` follows it."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from batchctl import units
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import is_terminal, say
from batchctl.client.requests.submission import PreparedJob
from batchctl.client.wire.transports import iterate_blocking
from batchctl.wire_text import from_wire

if TYPE_CHECKING:
    from batchctl.client.blobs import Progress

_QUIET_SECONDS = 1.0
_PAUSE_ON_A_TERMINAL, _FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0, 60.0
_CLEAR_LINE = "\r\x1b[K"


class TransferProgress:
    """One line that is rewritten on a terminal, and an occasional line elsewhere. A quick transfer shows none."""

    def __init__(self, verb: str, is_shown: bool = True) -> None:
        self.latest: Progress | None = None
        self.is_shown = is_shown
        self._verb = verb
        self._began = self._next_at = 0.0
        self._has_line = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._has_line:
            self._has_line = False
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def __call__(self, progress: "Progress") -> None:
        if not self.latest:
            self._began = time.monotonic()
            self._next_at = self._began + _QUIET_SECONDS
        self.latest = progress
        if not self.is_shown or (now := time.monotonic()) < self._next_at:
            return
        done, total = progress.done_bytes, progress.total_bytes
        elapsed = now - self._began
        amount = f"{units.size(done)} of {units.size(total)} ({done / total:.0%})" if total else units.size(done)
        line = f"{self._verb}: {amount}, {units.size(round(done / elapsed))}/s"
        if is_terminal(sys.stderr):
            self._has_line = True
            self._next_at = now + _PAUSE_ON_A_TERMINAL
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        else:
            self._next_at = now + min(max(elapsed, _FIRST_PAUSE), _LONGEST_PAUSE)
            say(line)

    @property
    def summary(self) -> str:
        files, size = (self.latest.files, self.latest.done_bytes) if self.latest else (0, 0)
        return f"{units.count(files, 'file')} ({units.size(size)})"


@contextmanager
def showing_uploads(client: CommandClient) -> Iterator[None]:
    with TransferProgress("uploading") as progress, TransferProgress("reading") as reading:

        def on_upload(so_far: "Progress") -> None:
            if so_far.is_reading:
                reading(so_far)
            else:
                reading.clear()
                progress(so_far)

        client.connection.on_upload = on_upload
        yield
    if progress.latest and progress.latest.files:
        say(f"uploaded {progress.summary}")


@contextmanager
def downloading_outputs(client: CommandClient, job_id: int) -> Iterator[None]:
    """Saves each output as its task succeeds, if this command has submitted the job with `upload`."""
    if (directory := client.output_directories.get(job_id)) is None:
        yield
        return
    from batchctl.client import outputs  # Slow to load.

    job = client.job(job_id).get()
    errors: list[Exception] = []
    progress = TransferProgress("downloading", is_shown=False)  # The job's own progress has the terminal.

    def save() -> None:
        try:
            saved = outputs.download(
                client.connection, job, Path(directory), follow=True, overwrite="all but inputs", on_progress=progress
            )
            for _ in iterate_blocking(saved):
                pass
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=save, daemon=True)
    thread.start()
    try:
        yield
        with progress:
            progress.is_shown = True
            thread.join()
    except KeyboardInterrupt:
        say(f"`batchctl download {job_id} --outputs` fetches the outputs that are missing.")
        raise
    if errors:
        raise errors[0]
    if progress.latest:
        say(f"downloaded {progress.summary} into {directory}")


def remember_output_directory(client: CommandClient, job_id: int, prepared: PreparedJob) -> None:
    """Remembers the job's output directory, so that a server cannot choose where its outputs are saved."""
    if prepared.spec.store_outputs:
        client.output_directories[job_id] = from_wire(prepared.spec.output_dir)
