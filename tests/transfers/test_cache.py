"""A node's cache of what it has fetched."""

import os

from batchctl.runner.processes import proc
from batchctl.runner.transfers.cache import Cache

KIB = 1024


def test_it_stays_within_its_size_by_removing_what_was_used_longest_ago(tmp_path, monkeypatch):
    cache, file, copy = Cache(str(directory := tmp_path / "cache"), 1000 * KIB), tmp_path / "file", tmp_path / "copy"
    file.write_bytes(bytes(60 * KIB))
    cache.copy_in("popular", str(file), 60 * KIB)

    for number in range(50):
        cache.copy_in(str(number), str(file), 60 * KIB)
        os.utime(next(directory.glob(f"*-{number}")), (number, number))
        assert cache.copy_out("popular", str(copy), 0o600)
        assert sum(path.stat().st_size for path in directory.iterdir()) <= 1000 * KIB

    cache.copy_in("too large", str(file), 1000 * KIB)
    assert [cache.copy_out(key, str(copy), 0o600) for key in ("0", "too large", "49")] == [False, False, True]
    monkeypatch.setattr(proc, "boot_id", lambda: "after a power cut")
    assert not Cache(str(directory), 1000 * KIB).copy_out("49", str(copy), 0o600)
