"""The tables [volumes] and [secrets] of the configuration file.

The file is read again when it has changed, so a new entry needs no restart.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchctl import buckets, os_users
from batchctl.app.config.file import ConfigFile
from batchctl.errors import CannotServe, Invalid, quoted
from batchctl.spec import limits
from batchctl.spec.spec import JobSpec, Volume

_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^/].*")
_IN_SECRET_MANAGER = re.compile(r"(projects/[^/]+/secrets/([^/]+))/versions/[^/]+")
_LONGEST_NAME_SHOWN = 300
_LARGEST_SECRET = limits.ARGUMENT_BYTES - 1024  # The rest is for its variable's name.


class _Secret(NamedTuple):
    held: str | Path  # its value, or the file that has it
    users: tuple[str, ...]  # the OS users and @groups whose jobs may have it, beside the server's own user


class VolumesAndSecrets:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._version: object = None
        self._directories: dict[str, str] = {}
        self._secrets: dict[str, _Secret] = {}

    def load(self) -> None:
        """Reads the file if it has changed. Raises CannotServe."""
        try:
            status = self._file.stat()
        except OSError:
            self._version = None
            self._directories = {}
            self._secrets = {}
            return
        if (version := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._version:
            config = ConfigFile.read(self._file)
            directories = dict(_directories_in(config))
            self._secrets = dict(_secrets_in(config))
            self._directories = directories
            self._version = version

    def unmet_requirements(self, spec: JobSpec) -> Iterator[Invalid]:
        """An error for each volume and each secret that the spec names and the file does not provide."""
        for index, volume in enumerate(spec.volumes):
            if volume.is_remote and not self.is_downloaded(volume):
                try:
                    self.place_of(f"volumes[{index}]", volume.source)
                except Invalid as error:
                    yield error
        for field, name in _secret_refs_in(spec):
            try:
                self.secret(field, name)
            except Invalid as error:
                yield error

    def place_of(self, field: str, url: str) -> tuple[str, str]:
        """The directory that stands for the longest mapped part of `url`, and the rest. Raises Invalid."""
        self._refresh(field)
        scheme, _, rest = url.partition("://")
        parts = [part for part in rest.split("/") if part]
        for count in range(len(parts), 0, -1):
            if directory := self._directories.get(f"{scheme}://{'/'.join(parts[:count])}"):
                return directory, "/".join(parts[count:])
        raise Invalid(field, f"{quoted(url)} is mapped to no directory. {self.how_to_map(url)}")

    def is_downloaded(self, volume: Volume) -> bool:
        """A copy of a bucket comes from the bucket itself, unless a directory stands for that."""
        if volume.copy and buckets.is_url(volume.source):
            try:
                self.place_of("volumes", volume.source)
            except Invalid:
                return True
        return False

    def how_to_map(self, url: str) -> str:
        """A sentence for an error, with the line to add to the file."""
        scheme, _, rest = url.partition("://")
        parts = [part for part in rest.split("/") if part]
        # A bucket is mounted as a whole. A share is named by its path, and so is a disk of Compute Engine.
        is_path = scheme == "nfs" or (scheme == "disk" and parts[0] in ("projects", "zones", "regions", "global"))
        whole = f"{scheme}://{'/'.join(parts if is_path else parts[:1])}"
        return self._advice("volumes", whole, '"/path/to/directory"')

    def secret(self, field: str, name: str) -> str:
        """The secret's value. Raises Invalid."""
        if secret := self._find_secret(field, name):
            return secret.held if isinstance(secret.held, str) else _read_secret(field, name, secret.held)
        advice = self._advice("secrets", name, '{ file = "/path/to/file" }')
        raise Invalid(field, f"the server holds no secret {quoted(name)}. {advice}")

    def check_grants(self, spec: JobSpec, os_user: str | None) -> None:
        """Refuses a secret that is not for that OS user exactly as it does one that does not exist."""
        if os_user is None or os_user == "root":
            return
        for field, name in _secret_refs_in(spec):
            secret = self._find_secret(field, name)
            if not (secret and os_users.is_listed(os_user, secret.users)):
                advice = self._advice("secrets", name, f'{{ file = "/path/to/file", users = ["{os_user}"] }}')
                raise Invalid(field, f"the server holds no secret {quoted(name)} for {os_user}. {advice}")

    def _find_secret(self, field: str, name: str) -> _Secret | None:
        self._refresh(field)
        names = [name]
        if match := _IN_SECRET_MANAGER.fullmatch(name):  # It may be listed without its version, or by its last part.
            names += match.groups()
        return next((self._secrets[one] for one in names if one in self._secrets), None)

    def _refresh(self, field: str) -> None:
        try:
            self.load()
        except CannotServe as error:
            raise Invalid(field, f"needs the server's configuration, which has an error: {error}") from None

    def _advice(self, table: str, name: str, value: str) -> str:
        key = json.dumps(os.fsencode(name[:_LONGEST_NAME_SHOWN]).decode(errors="replace"), ensure_ascii=False)
        return f"Under [{table}] in the server's {self._file}, add the line: {key} = {value}"


def _directories_in(config: ConfigFile) -> Iterator[tuple[str, str]]:
    for url, directory in _table(config, "volumes").items():
        if not (_URL.fullmatch(url) and _is_path(directory)):
            example = '"gs://BUCKET" = "/path/to/directory"'
            raise CannotServe(f"{config.where(url)}: {quoted(url)} maps no volume. Write the line as {example}")
        yield url.rstrip("/"), str(_beside(config, directory))


def _secret_refs_in(spec: JobSpec) -> Iterator[tuple[str, str]]:
    """The name of each secret, after the field that has it."""
    yield from (("secret_refs", name) for name in spec.secret_refs.values())
    for index, step in enumerate(spec.steps):
        yield from ((f"steps[{index}].secret_refs", name) for name in step.secret_refs.values())
        for part in ("username_ref", "password_ref"):
            if name := getattr(step.container, part, ""):
                yield f"steps[{index}].container.{part}", name


def _secrets_in(config: ConfigFile) -> Iterator[tuple[str, _Secret]]:
    for name, entry in _table(config, "secrets").items():
        fields = {"users": [], **(entry if isinstance(entry, dict) else {"value": entry})}
        users = fields.pop("users")
        are_names = isinstance(users, list) and all(isinstance(one, str) for one in users)
        match list(fields.items()):
            case [("value", str(value))] if are_names and "\0" not in value and len(value.encode()) <= _LARGEST_SECRET:
                yield name, _Secret(value, tuple(users))
            case [("file", path)] if are_names and _is_path(path):
                yield name, _Secret(_beside(config, path), tuple(users))
            case _:
                forms = '"NAME" = "VALUE" or "NAME" = { file = "PATH" }, with the quotes'
                sharing = 'In the braces, users = ["ann", "@ml"] shares it'
                raise CannotServe(
                    f"{config.where(name)}: {quoted(name)} is no secret. Write the line as {forms}. {sharing}."
                )


def _table(config: ConfigFile, name: str) -> dict[str, object]:
    table = config.values.get(name, {})
    if not isinstance(table, dict):
        raise CannotServe(f"{config.where(name)}: {name} is a table. Write [{name}], with its lines below it.")
    return table


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _beside(config: ConfigFile, path: object) -> Path:
    return config.path.parent / os.path.expanduser(str(path))


def _read_secret(field: str, name: str, path: Path) -> str:
    what = f"the server's secret {quoted(name)}"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # A FIFO must not stall the server.
            data = file.read(_LARGEST_SECRET + 1) or b""
    except OSError as error:
        raise Invalid(field, f"cannot read {what} from {path}: {error.strerror}. Put it there.") from None
    if b"\0" in data or len(data) > _LARGEST_SECRET:
        raise Invalid(field, f"{what} fits in no variable: it has a NUL or is too long. Give its file as a volume.")
    return os.fsdecode(data.removesuffix(b"\n").removesuffix(b"\r"))
