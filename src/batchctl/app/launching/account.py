"""The OS user as whom the server and its tasks run."""

import os
import pwd
from contextlib import suppress
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    directory: str

    @classmethod
    def current(cls) -> Self:
        name, directory = str(os.geteuid()), os.path.expanduser("~")
        with suppress(KeyError):  # A container may run as a user who has no name.
            name = pwd.getpwuid(os.geteuid()).pw_name
        return cls(name, directory if os.path.isdir(directory) else "/")

    def resolve(self, path: str, start: str | None = None) -> str:
        """Makes a caller's path absolute, as if this user had typed it in `start` or else in their home directory."""
        if path == "~" or path.startswith("~/"):
            start, path = None, path[2:].lstrip("/")
        start = start or self.directory
        return os.path.join(start, path) if path else start
