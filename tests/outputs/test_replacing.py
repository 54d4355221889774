"""An output replaces an earlier run's, and never an input or the output of another task."""

import errno
import os
import tempfile

import pytest

import batchctl
from batchctl import InvalidRequest
from harness.outputs import kept_by
from harness.server import cause_of, counts_of, state_of

TO_WEBP = 'cp "$BATCH_INPUT" "${BATCH_OUTPUT%.*}.webp"'


@pytest.mark.parametrize("directory", ["$BATCH_OUTPUT", "$BATCH_OUTPUT.frames"])
def test_a_directory_takes_the_place_of_an_earlier_runs(run, published, directory):
    for names in ("a b", "b"):
        run(f'mkdir "{directory}"; cd "{directory}"; touch {names}')
    assert [os.path.basename(path) for path in published()] == ["b"]


def test_a_directory_of_the_users_is_added_to_though_an_input_is_named_like_it(run, make, published):
    make("in/photos.zip", "out/photos/mine")
    run('mkdir "${BATCH_OUTPUT%.*}"; touch "${BATCH_OUTPUT%.*}/new"', "in/*")
    assert sorted(published()) == ["photos/mine", "photos/new"]


def test_a_shared_directory_is_added_to_even_if_it_is_named_like_an_input(run, make, published):
    make("in/masks.jpg", "in/z.jpg")
    line = 'cd "${BATCH_OUTPUT%/*}"; mkdir masks; echo same > masks/LICENSE; cp "$BATCH_INPUT" masks'
    assert state_of(run(line, "in/*")) == state_of(run(line, "in/m*")) == "SUCCEEDED"
    assert published() == {"masks/LICENSE": "same", "masks/masks.jpg": "in/masks.jpg", "masks/z.jpg": "in/z.jpg"}


@pytest.mark.on_both_engines
@pytest.mark.parametrize("line", [TO_WEBP, TO_WEBP.replace("cp", "ln -s")], ids=["file", "link"])
def test_of_two_tasks_with_one_name_the_second_fails_and_both_results_remain(run, make, tmp_path, line):
    make("in/cat.jpg", "in/cat.png", "out/cat.webp")
    run("true")  # The old output is now older than the next job.

    job = run(line, "in/*")

    assert counts_of(job) == {"total": 2, "succeeded": 1, "failed": 1}
    assert "cat.webp" in job.failure.message
    assert {(tmp_path / "out/cat.webp").read_text(), kept_by(job)["cat.webp"]} == {"in/cat.jpg", "in/cat.png"}


def test_a_retry_does_not_replace_what_another_task_of_its_job_has_published(submit, make, tmp_path):
    make("in/cat.jpg", "in/cat.png")
    first = submit(TO_WEBP, "in/*", in_order=True)
    first.wait(60)
    assert cause_of(first.retry().wait(60)) == "OUTPUT"
    assert (tmp_path / "out/cat.webp").read_text() == "in/cat.jpg"


def test_an_output_of_which_one_part_has_no_place_is_kept_whole_and_replaces_nothing(run, make, tmp_path):
    make("out/0.a", "out/0.m/in the way")
    job = run('for part in a m z; do echo new > "$BATCH_OUTPUT.$part"; done')

    assert kept_by(job) == {"0.a": "new\n", "0.m": "new\n", "0.z": "new\n"}
    assert (tmp_path / "out/0.a").read_text() == "out/0.a"
    assert not (tmp_path / "out/0.z").exists()


def test_directories_on_another_file_system_get_their_outputs(run, make, tmp_path):
    make("in/large/a", "in/b", "out/README")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        for name in ("large", "masks"):
            os.mkdir(f"{far}/{name}")
            (tmp_path / "out" / name).symlink_to(f"{far}/{name}")
        line = 'cd "${BATCH_OUTPUT%/*}"; case $BATCH_INPUT in *b) mkdir masks; cd masks;; esac; cp "$BATCH_INPUT" .'

        assert state_of(run(line, "in/**")) == state_of(run(line, "in/**")) == "SUCCEEDED"

        assert (os.listdir(f"{far}/large"), os.listdir(f"{far}/masks")) == (["a"], ["b"])


def test_a_name_beside_the_output_overwrites_no_input(run, make, tmp_path):
    make("a.txt", "b.txt")
    job = run('echo new > "${BATCH_OUTPUT%/*}/b.txt"', inputs=["a.txt", "b.txt"], output_dir=".")
    assert counts_of(job) == {"total": 2, "failed": 2}
    assert (tmp_path / "b.txt").read_text() == "b.txt"


def test_a_directory_that_holds_inputs_is_never_replaced(run, make, published):
    make("in/in.tar", "in/other.tar")
    run('mkdir "${BATCH_OUTPUT%.*}"; echo 1 > "${BATCH_OUTPUT%.*}/new"', "in/*", output_dir=".")
    assert published("in") == {"in.tar": "in/in.tar", "other.tar": "in/other.tar", "new": "1"}


def test_the_node_protects_inputs_from_a_client_that_does_not_look(server, make, published, tmp_path):
    make("in/a")
    places = {"inputs": [f"{tmp_path}/in/a"], "input_root": f"{tmp_path}/in", "output_dir": f"{tmp_path}/in"}
    assert cause_of(server.wait(server.submit('echo new > "$BATCH_OUTPUT"', **places))) == "OUTPUT"
    assert published("in")["a"] == "in/a"


@pytest.mark.parametrize(
    ("link", "target"), [("in/c", "../out/c"), ("in/d", "../out/c"), ("out/sub", "../in/sub")]
)  # fmt: skip
def test_a_link_that_puts_an_input_among_the_outputs_is_refused(submit, make, tmp_path, link, target):
    make("in/a", "in/sub/b", "out/c")
    (tmp_path / link).symlink_to(target)
    with pytest.raises(InvalidRequest, match="overwrite the input"):
        submit("true", "in/**")


def test_a_listed_input_that_is_named_like_an_index_is_refused(submit, make):
    make("out/0", "out/1")
    with pytest.raises(InvalidRequest, match="overwrite the input 'out/1'"):
        submit("true", inputs=["out/1", "out/0"])


@pytest.mark.parametrize("own", ["a.jpg", "a.png", "a.jpg/page"])
def test_a_users_file_in_an_output_directory_below_the_inputs_is_not_replaced(run, make, tmp_path, own):
    line, options = 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', {"each_file": "in/**", "output_dir": "in/edited"}
    make("in/a.jpg", "in/edited/other.jpg", f"in/edited/{own}")
    with pytest.raises(batchctl.InvalidRequest, match=f"could replace .*{own}"):
        run(line, **options)
    if own == "a.jpg":
        (tmp_path / "in/edited/a.jpg").unlink()
        for _ in range(2):  # A job's own output may be replaced.
            assert counts_of(run(line, **options)) == {"total": 1, "succeeded": 1}


def test_a_users_file_is_also_kept_on_a_file_system_without_extended_attributes(run, make, monkeypatch):
    def getxattr(*_, **__):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "getxattr", getxattr)
    line, options = 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', {"each_file": "in/**", "output_dir": "in/edited"}
    make("in/a.jpg", "in/b.jpg", "in/edited/a.jpg")
    with pytest.raises(InvalidRequest, match=r"could replace .*a\.jpg.*extended attributes cannot be read"):
        run(line, **options)
    assert counts_of(run(line, skip_existing=True, **options)) == {"total": 1, "succeeded": 1}


def test_copied_outputs_are_counted_and_each_fix_that_the_error_names_works(run, make, tmp_path):
    line, options = 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', {"each_file": "**/*.txt", "output_dir": "out"}
    make("a.txt", "b.txt", "c.txt", "out/a.txt", "out/b.txt")
    with pytest.raises(
        InvalidRequest, match=r"a\.txt' and 1 more file, .*delete them, or keep them with `skip_existing`"
    ):
        run(line, **options)
    assert counts_of(run(line, skip_existing=True, **options)) == {"total": 1, "succeeded": 1}
    for name in ("a.txt", "b.txt"):
        (tmp_path / "out" / name).unlink()
    assert counts_of(run(line, **options)) == {"total": 3, "succeeded": 3}
