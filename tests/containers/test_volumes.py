"""Volumes of steps that have no container, and what the server's configuration holds for jobs."""

import os

import pytest

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import Step, Volume
from harness import outside
from harness.cli import Cli
from harness.runtimes import sandbox_directories
from harness.server import Server, cause_of, refused


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of a user who is not root, as most are."""
    cli = Cli(tmp_path_factory.mktemp("volumes"))
    under = [] if os.geteuid() else [outside.program("unshare"), "--user", "--map-user=1000", "--map-group=1000"]
    server = Server(cli, "--cpus", "8", under=under, is_open=False)
    yield server
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def configure(server):
    yield (server.home / "config.toml").write_text
    (server.home / "config.toml").unlink(missing_ok=True)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/sub").mkdir(parents=True)
    (tmp_path / "source/sub/file").write_text("text\n")
    return tmp_path / "source"


def test_each_kind_of_volume_is_at_its_path_for_the_task_alone(server, source, tmp_path):
    volumes = [
        Volume(source="source", mount_path="shared"),
        Volume(source=str(source), mount_path="fixed", read_only=True),
        Volume(source=str(source), mount_path="copy", copy=True),
        Volume(source=f"{source}/sub/file", mount_path="~/new/one"),
        Volume(mount_path="shared/sub"),
    ]
    first = "cat fixed/sub/file ~/new/one; ls shared/sub; touch shared/a copy/b shared/sub/c; ! touch fixed/d 2>&-"
    steps = [Step(run=first), Step(command=["ls", "copy/b", "shared/sub/c"])]
    printed = server.output_of(steps=steps, volumes=volumes, workdir=str(tmp_path))
    assert printed.split() == ["text", "text", "copy/b", "shared/sub/c"]
    assert sorted(path.name for path in source.rglob("*")) == ["a", "file", "sub"]
    assert (list((tmp_path / "shared").iterdir()), sandbox_directories(server)) == ([], [])


def test_a_volume_can_be_where_the_user_may_not_write(server, source, tmp_path):
    (mnt := tmp_path / "mnt").mkdir()
    (mnt / "there").write_text("still there\n")
    volumes = [Volume(source=str(source), mount_path=f"{mnt}/disks/{name}") for name in "ab"]
    volumes.append(Volume(source=str(mnt), mount_path=str(mnt), read_only=True))
    line = f"cd {mnt}; cat disks/?/sub/file there; touch disks/a/new; ! touch lost 2>&-"
    assert server.output_of(line, volumes=volumes) == "text\ntext\nstill there\n"
    assert ([path.name for path in mnt.iterdir()], (source / "new").exists()) == (["there"], True)


def test_a_script_runs_though_a_volume_hides_the_home(server, source):
    volumes = [Volume(source=str(source), mount_path="~")]
    assert server.output_of("cat ~/sub/file; ls", volumes=volumes) == "text\n"


def test_a_step_among_volumes_starts_and_ends_as_any_other(server, source, gate):
    volumes = [Volume(source=str(source), mount_path="data")]
    line = "umask; ls /proc/self/fd/ | wc -l; grep SigBlk /proc/self/status; id -u; yes | head -1"
    assert server.output_of(line, volumes=volumes) == server.output_of(line)
    job = server.wait(server.submit(command=["nowhere"], volumes=volumes))
    assert (cause_of(job), job.exit_code) == ("COULD_NOT_START", 127)
    job_id = server.submit(gate, volumes=volumes)
    gate.wait_until_reached()
    server.cancel(job_id)
    assert (server.outcome(job_id), sandbox_directories(server)) == ("CANCELLED", [])


def test_without_user_namespaces_a_volume_is_refused_by_name(serve, source):
    unshare = outside.program("unshare")
    # A process whose user has no id in its namespace may make no other.
    server = serve(under=[unshare, "--user"], is_open=False)
    job = server.wait(server.submit("true", volumes=[Volume(source=str(source), mount_path="/data")]))
    assert "at '/data', as its node allows no user namespaces" in job.failure.message
    in_place = [Volume(source=str(source), mount_path=str(source))]
    assert server.output_of(f"cat {source}/sub/file", volumes=in_place) == "text\n"


@pytest.mark.parametrize("url", ["gs://bucket/sub", "nfs://10.0.0.1/export/home", "disk://sub"])
def test_the_line_that_a_refusal_gives_maps_the_volume_with_no_restart(server, configure, source, url):
    job = {"run": "find data/ -name file | xargs cat", "volumes": [Volume(source=url, mount_path="data")]}
    with refused("INVALID_ARGUMENT", "volumes[0]", "Under [volumes]", str(server.home / "config.toml")) as caught:
        server.submit(**job)
    line = caught.value.details().partition("add the line: ")[2]
    configure(f"[volumes]\n{line.replace('/path/to/directory', str(source))}")
    assert server.output_of(**job) == "text\n"


def test_the_longest_mapping_wins_and_a_new_prefix_is_made(server, configure, source):
    configure(f'[volumes]\n"gs://b" = "/no/such"\n"gs://b/results/" = "{source}"')
    server.output_of("touch out/made", volumes=[Volume(source="gs://b/results/run/1", mount_path="out")])
    assert (source / "run/1/made").exists()
    job = server.wait(server.submit("true", volumes=[Volume(source="gs://b/results2", mount_path="out")]))
    assert "'/no/such' is not on its node" in job.failure.message


def test_a_named_secret_reaches_the_task_and_is_neither_shown_nor_stored(server, configure):
    name = "projects/p/secrets/key/versions/3"
    job = {"steps": [Step(run="echo $A $B | rev", secret_refs={"B": "plain"})], "secret_refs": {"A": name}}
    with refused("INVALID_ARGUMENT", f'add the line: "{name}" = {{ file = '):
        server.submit(**job)
    (server.home / "key").write_text("hush-one\n")
    configure('[secrets]\n"projects/p/secrets/key" = { file = "key" }\nplain = "hush-two"')
    job_id = server.submit(**job)
    assert (server.outcome(job_id), server.log(job_id)) == ("SUCCEEDED", b"owt-hsuh eno-hsuh\n")
    assert server.job(job_id).spec.secret_refs == {"A": name}
    assert "hush" not in f"{server.job(job_id)}{server.events(job_id)}{server.output}"
    assert not [path for path in server.home.glob("batchctl.db*") if b"hush-" in path.read_bytes()]


def test_a_job_whose_secret_has_been_taken_away_fails_with_the_line(server, configure):
    configure('[secrets]\nkey = "hush"')
    job_id = server.submit(steps=[Step(run="echo ran", always_run=True)], secret_refs={"A": "key"}, hold=True)
    configure("")
    server.jobs.ReleaseJob(pb.ReleaseJobRequest(job_id=job_id))
    job = server.wait(job_id)
    assert (cause_of(job), server.log(job_id)) == ("COULD_NOT_START", b"")
    assert 'add the line: "key" =' in job.failure.message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[volumes]\nbucket = "/a"', "line 2: 'bucket' maps no volume"),
        ('[secrets]\n\nkey = { text = "hush" }', "line 3: 'key' is no secret"),
        ('secrets = "hush"', "line 1: secrets is a table"),
    ],
)
def test_a_bad_table_names_its_line_and_not_its_value(server, configure, content, words):
    configure(content)
    with refused("INVALID_ARGUMENT", words) as caught:
        server.submit("true", secret_refs={"A": "key"})
    assert "hush" not in caught.value.details()


def test_a_bad_table_keeps_a_server_from_starting(cli, tmp_path):
    (tmp_path / "config").write_text('[volumes]\n"gs://a" = 1')
    assert "line 2: 'gs://a' maps no volume" in cli("serve", "--config", "config", code=125).stderr
