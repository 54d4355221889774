"""What a snapshot holds. Each expectation is what `git ls-files --others --exclude-standard` gives."""

import io
import tarfile

import pytest

pytest.importorskip("pathspec", reason="needs the `ray` extra")

from batchctl.app.workdirs.snapshots import Snapshots
from batchctl.engines.ray.node import paths

FILES = ("key", "a/key", "a/x.py", "a/b/key")


def files_in(snapshot):
    with tarfile.open(fileobj=io.BytesIO(b"".join(snapshot.chunks))) as archive:
        return {member.name for member in archive if member.isfile() and not member.name.endswith(".gitignore")}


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
    assert files_in(Snapshots(1024**2).take(str(tmp_path / root), but=())) == set(kept.split())


def test_a_launch_is_moved_to_the_copy_but_for_variables_and_paths_inside_containers():
    bind = {"source": "/w/data", "target": "/w/data", "read_only": False}
    container = {"image": "docker-archive:/w/i.tar", "shares_workdir": True, "binds": [bind], "script_path": ""}
    plan = {"containers": [container], "roots": ["/wide"], "supplies": [], "volumes": [bind]}
    launch = {"workdir": "/w", "env": {"source": "/w/x"}, "steps": [], "worker": None, "enclosure": plan}

    moved = paths.fitted(launch, "/copy")

    assert (moved["workdir"], moved["env"]["source"], moved["enclosure"]["roots"]) == ("/copy", "/w/x", ["/wide"])
    assert moved["enclosure"]["volumes"] == [bind | {"source": "/copy/data", "target": "/copy/data"}]
    [container] = moved["enclosure"]["containers"]
    assert container["image"] == "docker-archive:/copy/i.tar"
    assert [(one["source"], one["target"]) for one in container["binds"]] == [
        ("/copy", "/w"),
        ("/copy/data", "/w/data"),
    ]
