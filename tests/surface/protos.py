"""The protos, as a descriptor set. buf knows which changes to one are breaks."""

import subprocess

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from .facts import Changes

_FOUND_BREAKS = 100  # buf's exit code


def read(buf, root):
    """Without comments, so that they can change freely."""
    command = [buf, "build", "--as-file-descriptor-set", "--exclude-source-info", "--output", "-"]
    return subprocess.check_output(command, cwd=root)


def compare(buf, root, recorded):
    command = [buf, "breaking", "--against", recorded]
    result = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != _FOUND_BREAKS:
        result.check_returncode()
    old, new = _our_files(recorded.read_bytes()), _our_files(read(buf, root))
    changed = [f"proto/{name} has changed" for name in new if new[name] != old.get(name)]
    return Changes(breaks=result.stdout.splitlines(), additions=[] if result.returncode else changed)


def _our_files(data):
    """Protobuf's own differ between versions of buf."""
    return {file.name: file for file in FileDescriptorSet.FromString(data).file if not file.name.startswith("google/")}
