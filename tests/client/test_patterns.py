"""`each_file` finds what bash finds."""

import os
import subprocess

import pytest

from batchctl import InvalidRequest
from batchctl.wire_text import from_wire

NAMES = [
    *(f"in/s{n}.txt" for n in (1, 2, 3, 10, "03", "x", "é", "É", "*")),
    *("in/a.jpg", "in/b.jpeg", "in/B.PNG", "in/.hidden.jpg", "in/with space.jpg", "in/-", "in/]"),
    *("in/deep/er/c.jpg", "in/deep/d.png", "in/.git/e.jpg", "other/f.jpg", "other/g,h.txt"),
]


@pytest.fixture
def found(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        job = client.submit("true", hold=True, each_file=pattern)
        paths = [os.path.relpath(from_wire(task.input)) for task in job.tasks()]
        job.delete()
        return paths

    return found


@pytest.mark.slow
def test_patterns_find_what_bash_finds(found, tmp_path):
    for pattern in [
        *("in/s[[:digit:]].txt", "in/s[[:alpha:]].txt", "in/s[[:upper:]]*", "in/s[![:lower:]].txt", "in/s[^1].txt"),
        *("in/s{1..3}.txt", "in/s{01..03}.txt", "in/s{1..10..9}.txt", "in/{a..b}.*", "in/*.{jp{,e}g,PNG}"),
        *("{in/deep,other}/*", "{in,other}/**/*.jpg", f"{{{tmp_path}/in,other}}/*.jpg", "in/{**/*.png,a.jpg}"),
        *("in/!(*.txt)", "in/*.@(jpg|PNG)", "in/s+([0-9]).txt", "in/*.jp?(e)g", "in/s*([0-9]).txt"),
        *(r"in/s\*.txt", r"in/with\ space.*", "in/[]-]", "**/**/c.jpg", "*/./deep/*", "in/**", "in/.*", r"*/g\,h*"),
        "{in/*/,other/*}",
    ]:
        script = f'for path in {pattern}; do [ ! -f "$path" ] || echo "$path"; done'
        bash = ["env", "LC_ALL=C.UTF-8", "bash", "-O", "extglob", "-O", "globstar", "-c", script]
        expected = {os.path.relpath(path) for path in subprocess.check_output(bash, text=True).splitlines()}
        assert found(pattern) == sorted(expected), pattern


def test_parentheses_in_a_name_are_text(found, tmp_path):
    (tmp_path / "in/a (1).jpg").touch()
    assert found("in/*(1).jpg") == found("in/*(1)*") == ["in/a (1).jpg"]


def test_a_link_to_a_missing_input_is_refused(found):
    os.symlink("../unmounted/c.jpg", "in/c.jpg")
    with pytest.raises(InvalidRequest, match=r"in/c\.jpg' is a link to '\.\./unmounted/c\.jpg'"):
        found("in/*.jpg")


def test_what_is_left_out_is_named(found, caplog):
    os.symlink("../other", "in/linked")
    assert found("in/{**/f.jpg,s{3..4}.txt}") == ["in/s3.txt"]
    assert "linked' is left out: `**` follows no link" in caplog.text
    assert "s4.txt' is left out: there is no such file" in caplog.text


def test_a_tree_deeper_than_the_stack_is_searched(found):
    directories = ["/".join("d" * depth) for depth in range(1, 1101)]
    for directory in directories:
        os.mkdir(directory)
    os.rename("in/a.jpg", f"{directories[-1]}/a.jpg")
    try:
        assert found("d/**/*.jpg") == [f"{directories[-1]}/a.jpg"]
    finally:  # pytest's own clean-up is recursive.
        subprocess.run(["rm", "-r", "d"], check=True)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("{a,b}" * 30, "more than 100,000 patterns"),
        ("{1..99999999999}", "more than 100,000 patterns"),
        ("{a," * 1000 + "}" * 1000, "nests too deeply"),
        ("*" * 5000, "more than 4,095 characters"),
        ("in/*/", "directories only"),
        ("*/../in/*", "after a wildcard"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_that_cannot_be_meant_is_refused(found, pattern, words):
    with pytest.raises(InvalidRequest, match=words):
        found(pattern)
