"""How a fork tells the runner why it failed, which an exit code alone cannot."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Self

from batchctl.runner.errors import RUNTIME_FAILED
from batchctl.runner.protocol import FailureKind


class StepFailure(Exception):
    def __init__(self, kind: FailureKind, message: str, exit_code: int = RUNTIME_FAILED) -> None:
        super().__init__(message)
        self.kind = kind
        self.exit_code = exit_code

    def save(self, path: Path) -> None:
        path.write_text(json.dumps([self.kind, str(self), self.exit_code]))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        with suppress(OSError, ValueError):
            return cls(*json.loads(path.read_text()))
        return None
