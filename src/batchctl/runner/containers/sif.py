"""Reads from one of Apptainer's image files what its Docker image said. Apptainer itself ignores `WORKDIR`."""

import json
import struct
from contextlib import suppress

# The magic, then how many descriptors there are and where they start.
_HEADER = struct.Struct("<32x10s46xqq")
# Whether it is used, then the offset, the size and the name of its data.
_DESCRIPTOR = struct.Struct("<4x?12xqq40x128s384x")
_MAGIC, _CONFIG = b"SIF_MAGIC\0", b"oci-config.json"
_MOST_DESCRIPTORS, _LARGEST_CONFIG = 1024, 1024 * 1024


def oci_config(path: str) -> dict[str, object]:
    """Empty for a directory, and for an image that was built from a definition file."""
    with suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        magic, count, start = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(start)
        table = file.read(min(max(count, 0), _MOST_DESCRIPTORS) * _DESCRIPTOR.size) if magic == _MAGIC else b""
        for is_used, offset, size, name in _DESCRIPTOR.iter_unpack(table):
            if is_used and name.rstrip(b"\0") == _CONFIG and 0 < size <= _LARGEST_CONFIG:
                file.seek(offset)
                return config if isinstance(config := json.loads(file.read(size)), dict) else {}
    return {}
