"""`each_line` and `each_file`: which inputs a job gets."""

import os

import pytest

from batchctl import InvalidRequest, NothingToDo
from batchctl.wire_text import from_wire

LINES = ["two words", ' it\'s "quoted" ', "$(touch x)", "-n", "naïve\u2028\x0c日本"]


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inputs_of(client, tmp_path):
    def inputs_of(**options):
        job = client.submit("true", hold=True, **options)
        found = [from_wire(task.input).replace(f"{tmp_path}/", "/") for task in job.tasks()]
        job.delete()
        return found

    return inputs_of


@pytest.fixture
def make(tmp_path):
    def make(*paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(os.fsencode(path))

    return make


@pytest.mark.parametrize(
    ("separator", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16"), ("\n\n \t\n", "utf-8")],
)
def test_lines_read_the_same_however_they_were_saved(inputs_of, tmp_path, separator, encoding):
    (tmp_path / "list").write_bytes(separator.join(LINES).encode(encoding))
    assert inputs_of(each_line="list") == LINES


def test_a_line_that_is_not_utf8_reaches_its_task_unchanged(client, tmp_path):
    (tmp_path / "list").write_bytes(b"caf\xe9\xf4\x8f\xba\x80\r\n")
    job = client.submit(["printenv", "BATCH_INPUT"], each_line="list")
    assert b"".join(job.logs(follow=True)) == b"caf\xe9\xf4\x8f\xba\x80\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "empty"), (b"\xef\xbb\xbf\r\n \r\n", "empty"), (b"a\n\nb\0c", "line 3 .* NUL"), (b"\xff\xfea\0b", "UTF-16")],
)
def test_a_file_that_is_no_list_is_refused(inputs_of, tmp_path, content, words):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InvalidRequest, match=words):
        inputs_of(each_line="list")


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("in/*.jpg", ["/in/b.jpg"]),
        ("in/**/*.jpg", ["/in/a/c.jpg", "/in/b.jpg", "/in/d.jpg/[e].jpg"]),
        ("./in//*/c.{png,jpg}", ["/in/a/c.jpg", "/in/a/c.png"]),
        ("in/a/**", ["/in/a/c.jpg", "/in/a/c.png"]),
        ("in/a/../.*", ["/in/.hidden.jpg"]),
        ("in/.*/*", ["/in/.git/f.jpg"]),
        ("in/d.jpg/[e].jpg", ["/in/d.jpg/[e].jpg"]),
        ("in [1]/*", ["/in [1]/g"]),
    ],
)
def test_a_glob_gives_regular_files_once_each_sorted_and_absolute(inputs_of, make, glob, expected):
    make("in/b.jpg", "in/a/c.jpg", "in/a/c.png", "in/d.jpg/[e].jpg", "in/.hidden.jpg", "in/.git/f.jpg", "in [1]/g")
    make("in/.batchctl-1-0-0/half.jpg")
    os.mkfifo("in/pipe.jpg")
    os.symlink("..", "in/a/circle")

    assert inputs_of(each_file=glob) == expected


def test_outputs_mirror_their_inputs_and_existing_ones_can_be_skipped(client, inputs_of, make, tmp_path):
    odd = os.fsdecode(b"a/-new\nline \xe9.jpg")
    make(f"photos/{odd}", "photos/b.jpg")
    options = {"each_file": "photos/**/*.jpg", "output_dir": "photos/thumbs", "skip_existing": True}

    client.submit('cp -- "$BATCH_INPUT" "$BATCH_OUTPUT"', workdir="/", **options).wait(check=True)

    assert (tmp_path / "photos/thumbs" / odd).read_bytes() == os.fsencode(f"photos/{odd}")
    with pytest.raises(NothingToDo):
        inputs_of(**options)
    os.remove("photos/thumbs/b.jpg")
    assert inputs_of(**options) == ["/photos/b.jpg"]


@pytest.mark.parametrize(
    ("glob", "output_dir", "words"),
    [
        ("in/*.png", None, "no file matches 'in/\\*.png'"),
        ("typo/*", None, "no directory"),
        ("in", None, "is a directory: 'in/\\*\\*'"),
        ("in/*", "in/", "overwrite the input"),
        ("in/*", "link", "overwrite the input"),
        ("in/**", ".", "overwrite the input"),
        ("in/*", "in/a", "not a directory"),
    ],
)
def test_a_glob_or_an_output_directory_that_cannot_be_meant_is_refused(inputs_of, make, glob, output_dir, words):
    make("in/a", "in/in/a")
    os.symlink("in", "link")
    with pytest.raises(InvalidRequest, match=words):
        inputs_of(each_file=glob, output_dir=output_dir)


def test_a_spec_from_the_server_must_be_given_its_inputs_again(client):
    spec = client.submit("true", inputs=["a", "b"]).get().spec
    assert client.submit(spec=spec, inputs=["c", "d"]).wait().tasks.succeeded == 2
    with pytest.raises(InvalidRequest, match="from GetJob"):
        client.submit(spec=spec)
