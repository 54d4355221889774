"""Prepares the pool of an executor, with the code that its workers need: ours, cloudpickle, and the user's modules."""

import ast
import base64
import io
import os
import shlex
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import cloudpickle

import batchctl
from batchctl.functions import CODE_VARIABLE, pickles

_MOST_MODULES = 300  # of one directory. Too high slows the start of every executor in a large repository.
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Any Python can run this as far as its check. A function is pickled as bytecode, which changes with each minor version.
_BOOTSTRAP = f"""\
import base64, ctypes, os, sys
version = "%d.%d" % sys.version_info[:2]
if version != "{_VERSION}":
    sys.exit("the client has Python {_VERSION} and the worker has Python %s, at %s. Functions need the same on both. "
             "Give the path of a Python {_VERSION} on the worker as `python`." % (version, sys.executable))
code = ctypes.CDLL(None).memfd_create(b"batchctl", 1)  # conda's builds lack os.memfd_create. 1 is MFD_CLOEXEC.
os.write(code, base64.b64decode(os.environ.pop("{CODE_VARIABLE}")))
sys.path.insert(0, "/proc/self/fd/%d" % code)
from batchctl.functions.worker import main
main()
"""


def worker_command(python: str) -> str:
    """The shell line that starts a worker. By default it uses our Python, if the node has that under the same path."""
    choices = [python] if python else [sys.executable, f"python{_VERSION}", "python3"]
    found = " || ".join([*(f"command -v {shlex.quote(one)}" for one in choices), f"echo {shlex.quote(choices[-1])}"])
    return f'exec "$({found})" -c {shlex.quote(_BOOTSTRAP)}'


@cache
def worker_code() -> str:
    """A ZIP file in Base64, with cloudpickle and the part of batchctl that a worker imports."""
    files = {f"cloudpickle/{path.name}": path for path in Path(cloudpickle.__file__).parent.glob("*.py")}
    _add_with_imports("batchctl.functions.worker", files)
    return base64.b64encode(_zipped(files.items())).decode()


def _add_with_imports(module: str, files: dict[str, Path]) -> None:
    top, stem = Path(batchctl.__file__).parent.parent, module.replace(".", "/")
    for name in (f"{stem}.py", f"{stem}/__init__.py"):
        if name not in files and module.partition(".")[0] == "batchctl" and (top / name).exists():
            files[name] = top / name
            _add_with_imports(module.rpartition(".")[0], files)
            for line in ast.parse(files[name].read_bytes()).body:
                if isinstance(line, ast.ImportFrom) and line.module:
                    for imported in (line.module, *(f"{line.module}.{one.name}" for one in line.names)):
                        _add_with_imports(imported, files)


def worker_setup(initializer: object, arguments: tuple[object, ...], *, is_local: bool) -> bytes:
    """Pickles the initializer, with the paths of the user's modules and a copy for workers that cannot see them."""
    own = [path for path in map(Path, map(os.path.abspath, sys.path)) if not _is_installed(path)]
    modules = {name: path for directory in reversed(own) for name, path in _modules_to_send(directory)}
    paths = list(map(str, own)) if is_local else []
    return pickles.dumps((paths, _zipped(modules.items()), pickles.dumps((initializer, arguments))))


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & {*path.parts})


def _modules_to_send(directory: Path) -> list[tuple[str, Path]]:
    """All modules in the directory, or only those that have been imported if there are many."""
    found = list(islice(_modules_in(directory, ""), _MOST_MODULES + 1))
    if len(found) > _MOST_MODULES:
        names = (name.replace(".", "/") for name in list(sys.modules) if name.partition(".")[0] != "batchctl")
        files = (name + ending for name in names for ending in (".py", "/", "/__init__.py"))
        return [(file, directory / file) for file in files if os.path.exists(f"{directory}/{file}")]
    return found


def _modules_in(directory: Path, package: str) -> Iterator[tuple[str, Path]]:
    """A directory with no __init__.py may be a huge one of data, and counts only if it has been imported."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            name = package + entry.name
            if name.endswith(".py") and entry.is_file() and os.access(entry, os.R_OK):
                yield name, Path(entry)
            elif entry.name.isidentifier() and name != "batchctl" and entry.is_dir():
                is_imported = hasattr(sys.modules.get(name.replace("/", ".")), "__path__")
                if is_imported or (os.path.exists(f"{entry.path}/__init__.py") and not entry.is_symlink()):
                    yield f"{name}/", Path(entry)
                    yield from _modules_in(Path(entry), f"{name}/")


def _zipped(files: Iterable[tuple[str, Path]]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in files:
            if name.removesuffix(".py").replace("/", "_").isidentifier():
                archive.write(path, name)
    return data.getvalue()
