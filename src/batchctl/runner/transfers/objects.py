"""Buckets as the source of inputs and the sink of outputs.

A bucket can only make one object appear at once. So an output of several has a marker beside it until the last is
stored, which `skip_existing` heeds, and they are deleted again if one fails.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from batchctl import buckets, provenance
from batchctl.buckets import BucketError
from batchctl.buckets.bucket import REQUESTS_AT_ONCE, Buckets, Exists
from batchctl.errors import quoted
from batchctl.runner.outputs.fencing import Fence
from batchctl.runner.protocol import Launch
from batchctl.runner.transfers.remotes import Contents, Operation, TransferError


class Objects:
    def __init__(self, launch: Launch, storage: Buckets, is_remote: bool) -> None:
        self._storage = storage
        self._output_dir = launch["output_dir"].removesuffix("/")
        self._input_root = launch["input_root"].removesuffix("/")
        self._run = launch["run"]
        self._fence = Fence() if is_remote else None
        self._asking = threading.Lock()

    def fetch(self, operation: Operation, input_path: str, place: str) -> bool:
        self._storage.download(input_path, place, operation.check)
        return True

    def is_reachable(self, operation: Operation) -> bool:
        return False

    def store(self, operation: Operation, directory: str, contents: Contents) -> None:
        own = operation.assignment["output"]
        # The output's own name comes last, so that whoever sees it finds the rest there too.
        names = sorted(self._files_among(contents, directory), key=lambda name: name == own)
        if len(names) <= 1:
            for name in names:
                self._upload(operation, directory, name)
            return
        from concurrent.futures import ThreadPoolExecutor  # Slow to load.

        marker = f"{self._output_dir}/{provenance.UNFINISHED_PREFIX}{provenance.source_of(own)}"
        created: list[str] = []

        def upload(name: str) -> None:
            if self._upload(operation, directory, name):
                created.append(f"{self._output_dir}/{name}")

        self._storage.create_empty(marker)
        try:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
                list(threads.map(upload, names[:-1]))
            upload(names[-1])
        except Exception:
            with suppress(BucketError):  # The marker stays in any case: an earlier run's objects may be among them.
                for url in created:
                    self._storage.delete(url)
            raise
        self._storage.delete(marker)

    def _files_among(self, contents: Contents, directory: str) -> Iterator[str]:
        """A bucket has no links, so a link to a file is stored as that file."""
        for name, status in contents.items():
            if status and stat.S_ISDIR(status.st_mode):
                continue
            if not (status and (stat.S_ISREG(status.st_mode) or os.path.isfile(f"{directory}/{name}"))):
                raise TransferError(f"{quoted(name)} is not a file that can be read, and a bucket holds nothing else")
            if problem := buckets.problem_with(f"{self._output_dir}/{name}"):
                raise TransferError(problem)
            yield name

    def _upload(self, operation: Operation, directory: str, name: str) -> bool:
        """Returns whether the object is new. It may replace an earlier run's, but no input and no other task's."""
        self._check(operation)
        check = partial(self._check, operation)
        path, url = f"{directory}/{name}", f"{self._output_dir}/{name}"
        task = operation.assignment["id"].split(".")[1]
        source = provenance.source_of(operation.assignment["output"])
        origin = f"{self._run} {task} {source}"
        with suppress(Exists):
            self._storage.upload(path, url, origin, check, may_replace=False)
            return True
        its_origin = (self._storage.origin_of(url) or "").split()
        its_run, its_task, its_source = [*its_origin, "", "", ""][:3]  # An object from elsewhere has no origin.
        if its_source != source and self._may_be_input(url):
            problem = f"it would overwrite {quoted(url)}, which is among the inputs"
            raise TransferError(f"{problem}. Choose another output directory")
        if its_run != self._run or its_task == task:
            self._storage.upload(path, url, origin, check, may_replace=True)
        elif not self._is_same(path, url):
            problem = f"task {its_task} has published {quoted(url)} too"
            raise TransferError(f'{problem}. Give each its own name, such as "$BATCH_OUTPUT.EXT"')
        return False

    def _check(self, operation: Operation) -> None:
        """Raises if the attempt was stopped or given up. A node that has lost the server may still reach the bucket."""
        operation.check()
        if self._fence:
            with self._fence.expecting(attempt_id := operation.assignment["id"]), self._asking:
                self._fence.check(attempt_id)

    def _may_be_input(self, url: str) -> bool:
        root = self._input_root
        return bool(root) and buckets.lies_below(root, url) and not buckets.lies_below(root, self._output_dir)

    def _is_same(self, path: str, url: str) -> bool:
        with open(path, "rb") as file:
            return all(file.read(len(piece)) == piece for piece in self._storage.read(url)) and not file.read(1)
