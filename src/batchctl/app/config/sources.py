"""Gathers a server's settings: flags win over the environment, then the file, then what is detected."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from batchctl import durable
from batchctl.app.config.file import TABLES, ConfigFile
from batchctl.app.config.settings import Settings
from batchctl.engines.local import machine
from batchctl.errors import CannotServe, quoted
from batchctl.home import Home

READERS = {setting.name: setting.metadata["read"] for setting in dataclasses.fields(Settings) if setting.metadata}
_FILES = ("tls_cert", "tls_key", "tls_client_ca", "ray_token_file")


class Invocation(msgspec.Struct, frozen=True):
    """The settings that `serve` was given and that it detected, as text. A server that starts on demand reuses them."""

    file: str | None = None  # None is the home's, if it has one
    # "told" and "found" are the names in the stored file.
    given: dict[str, str] = msgspec.field(default_factory=dict, name="told")
    detected: dict[str, str] = msgspec.field(default_factory=dict, name="found")

    @classmethod
    def of_serve(cls, file: str | None, flags: Mapping[str, str]) -> Self:
        """That of this `serve`: its flags and its BATCHCTL_… variables."""
        given = {}
        for name in READERS:
            variable = f"BATCHCTL_{name.upper()}"
            if text := os.getenv(variable):
                given[name] = _checked(variable, name, text)
        for name, text in flags.items():
            given[name] = _checked("a flag", name, text)
        file = file or os.getenv("BATCHCTL_CONFIG")
        detected = {"task_path": os.getenv("PATH", Settings.task_path)}
        return cls(os.path.abspath(file) if file else None, given, detected)

    @classmethod
    def of_last_serve(cls, home: Home) -> Self:
        try:
            return msgspec.json.decode(home.last_settings.read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except msgspec.DecodeError as error:
            raise CannotServe(
                f"{home.last_settings} is damaged ({error}). Delete it, or run `batchctl serve` to write it anew."
            ) from error

    def settings(self, home: Home) -> Settings:
        file = Path(self.file or home.configuration)
        in_file = _read_file(file) if self.file or file.exists() else {}
        texts = {
            name: _checked(str(home.last_settings), name, text) for name, text in (self.detected | self.given).items()
        }
        texts |= {name: text for name, text in in_file.items() if name not in self.given}
        if READERS["ray_address"](texts.get("ray_address", "off")):  # Then this machine offers nothing.
            texts = {name: text for name, text in texts.items() if name in ("task_path", *self.given, *in_file)}
        settings = Settings(file=file, **{name: READERS[name](text) for name, text in texts.items()})
        settings.check()
        return settings

    def remember(self, home: Home) -> None:
        """Saves it with this server's CPU, memory and GPU limits, which one that starts on demand would not inherit."""
        detected = dict(self.detected)
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            detected["gpu_ids"] = ",".join(machine.visible_gpus(detected["task_path"]))
        if machine.usable_cpus() < (os.cpu_count() or 1):
            detected["cpus"] = str(max(machine.usable_cpus(), 1))
        if machine.usable_memory() < machine.installed_memory():
            detected["memory"] = f"{machine.usable_memory()}B"
        unfinished = home.last_settings.with_suffix(".new")
        durable.write(unfinished, msgspec.json.encode(replace(self, detected=detected)))
        durable.rename(unfinished, home.last_settings)


def _checked(where: str, name: str, text: str) -> str:
    """Returns the text, with a path made absolute."""
    if name not in READERS:
        near = difflib.get_close_matches(name[:100].replace("-", "_"), READERS, n=1)
        remedy = f"Did you mean {near[0]}?" if near else "docs/reference/settings.md lists them."
        raise CannotServe(f"{where}: there is no setting {quoted(name)}. {remedy}")
    try:
        value = READERS[name](text)
    except ValueError as error:
        raise CannotServe(f"{where}: {name}: {quoted(text)} {error}") from None
    return str(value) if value and name in _FILES else text


def _read_file(path: Path) -> dict[str, str]:
    config = ConfigFile.read(path)
    texts = {}
    for name, value in config.values.items():
        if name in TABLES:
            _check_holds_no_setting(config, name)
            continue
        where = config.where(name)
        text = _as_typed(name, value)
        if isinstance(value, dict):
            raise CannotServe(f"{where}: {quoted(name)} starts a section, and there are only [volumes] and [secrets].")
        if name in _FILES and text.lower() not in ("", "off", "false"):
            text = os.path.join(path.parent, os.path.expanduser(text))
        texts[name] = _checked(where, name, text)
    return texts


def _check_holds_no_setting(config: ConfigFile, table: str) -> None:
    """In TOML, a line that is added at the end of a file belongs to the last table."""
    entries = config.values[table]
    if not isinstance(entries, dict):
        return
    for name, value in entries.items():
        is_like_a_setting = name.replace("-", "_") in READERS and not isinstance(value, dict)
        if is_like_a_setting and (where := config.where_unquoted(table, name)):
            if_meant = " For a secret of that name, put the name in quotes." if table == "secrets" else ""
            raise CannotServe(
                f"{where}: the setting {name} has no effect below [{table}]. Move it above the first table.{if_meant}"
            )


def _as_typed(name: str, value: object) -> str:
    """A value of TOML as it would be given to a flag."""
    if not isinstance(value, list):
        return str(value)
    separator = ":" if name == "task_path" else ","
    return separator.join(map(str, value))
