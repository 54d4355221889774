"""Reads the configuration file, and finds the line of a name for an error."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from batchctl import units
from batchctl.errors import CannotServe

_LARGEST_FILE = 1024 * 1024
# tomllib takes quadratic time and memory for the parts of a dotted key. None of ours has more than three.
_LONG_DOTTED_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){32}""", re.MULTILINE
)
TABLES = ("volumes", "secrets")


class ConfigFile(Struct, frozen=True):
    path: Path
    source: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            source = _text_of(path)
            if key := _LONG_DOTTED_KEY.search(source):
                raise CannotServe(f"{_place(path, source, key.start())}: a name has over 32 parts. Put it in quotes.")
            return cls(path, source, tomllib.loads(source))
        except OSError as error:
            raise CannotServe(f"cannot read {path}: {error.strerror}. Give another --config.") from None
        except (ValueError, RecursionError) as error:  # tomllib's own message ends with the line.
            problem = f"{path} is not TOML: {error}. Text, such as 30d or 4G, goes in double quotes."
            raise CannotServe(problem) from None

    def where(self, name: str) -> str:
        """The file and the line that has this name. It is searched for, as tomllib keeps no positions."""
        match = re.search(rf"""^[ \t\[]*["']?{re.escape(name)}["']?[ \t]*[=.\]]""", self.source, re.MULTILINE)
        return _place(self.path, self.source, match.start() if match else 0)

    def where_unquoted(self, table: str, name: str) -> str | None:
        """The line below `[table]` that gives this name without quotes, if there is one."""
        header = re.search(rf"""^[ \t]*\[[ \t"']*{table}\b""", self.source, re.MULTILINE)
        line = re.compile(rf"^[ \t]*{re.escape(name)}[ \t]*=", re.MULTILINE)
        match = header and line.search(self.source, header.end())
        return _place(self.path, self.source, match.start()) if match else None


def _place(path: Path, source: str, position: int) -> str:
    line = source.count("\n", 0, position) + 1
    return f"{path}, line {line}"


def _text_of(path: Path) -> str:
    if path.is_fifo():
        raise CannotServe(f"{path} is a pipe, and the server reads its configuration more than once. Give a file.")
    with open(path, "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise CannotServe(f"{path} is larger than {units.size(_LARGEST_FILE)}, so it is no configuration file.")
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
