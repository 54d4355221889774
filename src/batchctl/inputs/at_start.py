"""Lists the inputs of a job with `expand_at_start`. The server calls this as the job's owner.

The owner may be unable to read Python's files, so what would be loaded on first use is imported here.
"""

import encodings.utf_16  # noqa: F401
import os

import bracex  # noqa: F401
import wcmatch.fnmatch  # noqa: F401

import batchctl.inputs.each_object  # noqa: F401
from batchctl.buckets import bucket, credentials
from batchctl.errors import Invalid, quoted
from batchctl.inputs import each_line, each_row, outputs, selection

bucket.preload()

# The inputs, the `input_root` that they need, and warnings. Only built-in types can leave another user's process.
Listing = tuple[list[str], str, list[str]]


def list_files(
    pattern: str, workdir: str, output_dir: str, command: str, access: credentials.Access | None, *, skip_existing: bool
) -> Listing:
    """Lists `each_file`. With `skip_existing` the job takes whatever is new, so an empty directory is no error.

    With `access` it needs a process of its own, which takes on the job's variables.
    """
    if access:
        credentials.adopt(access)
    warnings: list[str] = []
    access = access or {"env": {}, "scope": "variables"}
    paths, root, _ = selection.select(
        pattern,
        workdir,
        output_dir,
        command,
        access,
        warnings.append,
        skip_existing=skip_existing,
        may_be_none=skip_existing,
    )
    if output_dir:
        outputs.check_inputs_are_safe(paths, root, output_dir, workdir)
    return paths, root, warnings


def list_lines(path: str, workdir: str, output_dir: str, input_root: str) -> Listing:
    _check_is_regular(path)
    lines = list(each_line.read_lines(path))
    if output_dir:
        outputs.check_inputs_are_safe(lines, input_root, output_dir, workdir)
    return lines, input_root, []


def read_table(path: str) -> tuple[list[str], list[each_row.Row], list[str]]:
    """Returns the columns, the rows and warnings."""
    _check_is_regular(path)
    warnings: list[str] = []
    table = each_row.Table(path, warnings.append)
    rows = list(table.rows())
    return list(table.columns), rows, warnings


def _check_is_regular(path: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # Reading a pipe could block for ever.
        raise Invalid("", f"{quoted(path)} is not a regular file. Put the list in one.")
