"""What a snapshot holds. Each expectation is what `git ls-files --others --exclude-standard` gives."""

import io
import os
import time

import pytest

from batchctl import snapshots, trees

FILES = ("key", "a/key", "a/x.py", "a/b/key")
EMPTY = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"


def take(root, earlier=b""):
    """Returns the entries and the stamps."""
    stamps, tree = io.BytesIO(), io.BytesIO()
    snapshots.write(str(root), snapshots.walk_directory(str(root), ()), io.BytesIO(earlier), stamps, tree)
    return list(trees.read(io.BytesIO(tree.getvalue()))), stamps.getvalue()


def files_in(root):
    return {entry.name for entry in take(root)[0] if entry.is_file and not entry.name.endswith(".gitignore")}


@pytest.mark.parametrize(
    ("top", "nested", "root", "kept"),
    [
        ("key", "!*/", ".", "a/x.py"),
        ("key", "!b", ".", "a/x.py"),
        ("*\n!*/\n!*.py", "", ".", "a/x.py"),
        ("a/**\n!a/key", "", ".", "key a/key"),
        ("/key  \nb/\nx.py/", "", ".", "a/key a/x.py"),
        ("key\n[\n\\\n!\n[z-a]", "!/key", ".", "a/key a/x.py"),
        ("a/b\n*.py", "", "a", "key"),
    ],
)
def test_it_leaves_out_what_git_would_ignore(tmp_path, top, nested, root, kept):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    for name, text in (dict.fromkeys(FILES, "") | {".gitignore": top, "a/.gitignore": nested}).items():
        (tmp_path / name).write_text(text)
    assert files_in((tmp_path / root).resolve()) == set(kept.split())


@pytest.mark.parametrize(
    ("rule", "start"),
    [("*a" * 20 + "*b", "a" * 200), ("*?" * 20 + "*b", "a" * 200), ("**/a/" * 20 + "b", "a/" * 100)],
    ids=["stars", "marks", "depths"],
)
def test_a_rule_with_many_wildcards_does_not_take_for_ever(tmp_path, rule, start):
    (tmp_path / ".gitignore").write_text(rule)
    (tmp_path / f"{start}b").parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / f"{start}b").touch()
    (tmp_path / f"{start}c").touch()
    assert files_in(tmp_path.resolve()) == {f"{start}c"}


def test_rules_that_are_too_long_to_read_are_refused_and_never_cut(tmp_path):
    (tmp_path / ".gitignore").write_text("#\n" * 2**19 + "key\n")
    with pytest.raises(OSError, match="larger than 1"):
        take(tmp_path)


def test_with_earlier_stamps_it_reads_only_what_has_changed(tmp_path, monkeypatch):
    for name in ("a", "a.b", "c"):
        (tmp_path / name).write_text("old")
    later = time.time_ns() + 10**10
    monkeypatch.setattr(time, "time_ns", lambda: later)
    _, stamps = take(tmp_path)
    (tmp_path / "a.b").write_text("longer")
    (tmp_path / "b").touch()
    read, real = [], trees.entry_of
    monkeypatch.setattr(trees, "entry_of", lambda *arguments: read.append(arguments[1]) or real(*arguments))

    entries, _ = take(tmp_path, stamps)

    assert read == [b"a.b", b"b"]
    assert entries == take(tmp_path, b"damaged\0stamps")[0]


def test_each_file_of_a_list_is_found_in_its_tree(tmp_path):
    paths = [tmp_path / name for name in ("a-b", "a/b", "a/b.c/d", "a0", "\udcff \n")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.fsencode(path))
    tree = io.BytesIO()
    snapshots.write("/", snapshots.walk_files(map(str, reversed(paths))), io.BytesIO(), io.BytesIO(), tree)

    assert sum(entry.is_file for entry in trees.read(io.BytesIO(tree.getvalue()))) == len(paths)
    assert [trees.find(tree, os.fsencode(path)[1:]).size for path in paths] == [len(os.fsencode(one)) for one in paths]
    assert trees.find(tree, b"~") is trees.find(tree, b"") is None


@pytest.mark.parametrize(
    "records",
    [
        ["100644 0 HASH ../x"],
        ["100644 0 HASH /x"],
        ["40755 0  ../", "100644 0 HASH ../x"],
        ["40755 0  /"],
        ["120777 0 2f746d70 a", "100644 0 HASH a/x"],
        ["120777 0 2f746d70 a", "100644 0 HASH a.b", "40755 0  a/", "100644 0 HASH a/x"],
        ["120777 0 2f746d70 a/", "100644 0 HASH a/x"],
        ["120777 0 2f746d70 a", "100644 0 HASH a"],
        ["100644 0 HASH b", "100644 0 HASH a"],
        ["104755 0 HASH a"],
        ["20644 0 HASH a"],
        ["100644 0 ../../x a"],
    ],
)
def test_a_tree_that_could_write_outside_its_directory_is_refused(records):
    tree = "".join(f"{record}\0" for record in records).replace("HASH", EMPTY).encode()
    with pytest.raises(trees.Damaged):
        list(trees.read(io.BytesIO(tree)))
