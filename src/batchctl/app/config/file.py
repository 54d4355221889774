"""The configuration file, as TOML with the line of each name."""

import codecs
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from batchctl import units
from batchctl.core.errors import CannotServe

_LARGEST_FILE = 1024 * 1024


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    source: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            source = _text_of(path)
            return cls(path, source, tomllib.loads(source))
        except OSError as error:
            raise CannotServe(f"cannot read {path}: {error.strerror}. Give another --config.") from None
        except (ValueError, RecursionError) as error:  # tomllib's own message ends with the line.
            problem = f"{path} is not TOML: {error}. Text, such as 30d or 4G, goes in double quotes."
            raise CannotServe(problem) from None

    def where(self, name: str) -> str:
        """tomllib keeps no positions."""
        match = re.search(rf"""^[ \t\[]*["']?{re.escape(name)}["']?[ \t]*[=.\]]""", self.source, re.MULTILINE)
        line = self.source.count("\n", 0, match.start()) + 1 if match else 1
        return f"{self.path}, line {line}"


def _text_of(path: Path) -> str:
    with open(path, "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise CannotServe(f"{path} is larger than {units.size(_LARGEST_FILE)}, so it is no configuration file.")
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
