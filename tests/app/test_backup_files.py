"""A backup's tar file comes back exactly, and one that is damaged or hostile changes nothing."""

import bz2
import gzip
import io
import lzma
import os
import tarfile

import pytest

from batchctl.app.maintenance import backup_format
from batchctl.data.log_store import LogStore
from batchctl.errors import CannotServe
from batchctl.home import Home

HOLE = 2**36


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    (home.logs / "1").mkdir(parents=True)
    (home.logs / "1/run.log").write_bytes(b"hello\n" * 20_000)
    home.database.write_bytes(b"rows")
    return home


@pytest.fixture
def unpack(tmp_path):
    def unpack(data):
        target = Home(tmp_path / "a/b/target")
        target.create()
        (tmp_path / "saved.tar").write_bytes(data)
        backup_format.unpack(tmp_path / "saved.tar", target)
        return target

    return unpack


def packed(home):
    return b"".join(backup_format.pack(home.database.open("rb"), home, blobs=(), logs=LogStore(home.logs)))


def test_the_holes_of_a_cut_log_take_no_space(home, unpack):
    with open(home.logs / "1/1.0.log", "wb") as log:
        for offset, data in ((HOLE, b"middle"), (2 * HOLE, b"end")):
            log.seek(offset)
            log.write(data)
        log.truncate(3 * HOLE)

    data = packed(home)

    assert len(data) < 1024**2
    with open(unpack(data).logs / "1/1.0.log", "rb") as log:
        assert [os.pread(log.fileno(), 6, n * HOLE) for n in range(4)] == [bytes(6), b"middle", b"end\0\0\0", b""]
        assert log.seek(0, os.SEEK_END) == 3 * HOLE


def test_only_plain_files_are_saved_whatever_their_names(home, unpack, tmp_path):
    odd = os.fsdecode(b"caf\xe9\n" + b"x" * 200)
    (home.logs / "1" / odd).write_text("kept")
    (tmp_path / "private").write_text("secret")
    (home.logs / "1/link").symlink_to(tmp_path / "private")
    (home.logs / "2").symlink_to(tmp_path)
    os.mkfifo(home.logs / "1/fifo")

    logs = unpack(packed(home)).logs

    assert sorted(path.name for path in logs.rglob("*")) == ["1", odd, "run.log"]


def test_a_file_that_is_cut_off_or_altered_anywhere_is_refused(home, unpack):
    data = packed(home)
    ends = [member.offset for member in tarfile.open(fileobj=io.BytesIO(data))]  # noqa: SIM115
    for bad in (*(data[:end] for end in (*ends, 100, 5000)), data.replace(b"hello", b"jello", 1)):
        with pytest.raises(CannotServe, match="Nothing was changed"):
            unpack(bad)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("../escaped", {}),
        ("logs/1/../../../escaped", {}),
        ("parts/0/../escaped", {}),
        ("config.toml", {}),
        ("batchctl.db-wal", {}),
        ("logs/1/link", {"type": tarfile.SYMTYPE, "linkname": "../../.."}),
        ("logs/1/link", {"type": tarfile.LNKTYPE, "linkname": "batchctl.db"}),
        ("logs/1/fifo", {"type": tarfile.FIFOTYPE}),
        ("logs/1/huge", {"size": 2**60}),
        ("logs/1/negative", {"size": -512}),
        ("header", {"type": tarfile.XHDTYPE, "size": 2**40}),
    ],
)
def test_a_hostile_member_is_refused(home, unpack, tmp_path, name, fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    with pytest.raises(CannotServe, match="Nothing was changed"):
        unpack(member.tobuf(tarfile.GNU_FORMAT) + packed(home))
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(("library", "command"), [(gzip, "gunzip"), (bz2, "bunzip2"), (lzma, "unxz")])
def test_a_compressed_backup_is_not_called_damaged(home, unpack, library, command):
    with pytest.raises(CannotServe, match=f"it is compressed.*`{command}`"):
        unpack(library.compress(packed(home)))
