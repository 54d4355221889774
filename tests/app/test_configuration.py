"""The configuration file, and the limits that it sets."""

import dataclasses
import os

import pytest

from batchctl.app.config.settings import Settings
from batchctl.app.config.sources import Invocation
from batchctl.errors import CannotServe
from batchctl.home import Home
from batchctl.v1 import job_service_pb2 as pb
from harness import outside
from harness.conditions import until
from harness.server import refused

CLEAN = '# Café\ncpus = 3\nmemory = "4G"\ngpu_ids = [2, 3]\nrequire_token = true\nkeep_jobs_for = "30d"\n'


def settings_from(tmp_path, content):
    (tmp_path / "config.toml").write_bytes(content)
    return Invocation().settings(Home(tmp_path))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("= 3", '= "3"').encode(),
    ],
    ids=["clean", "BOM", "UTF-16 and CRLF", "a quoted number"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert settings_from(tmp_path, content) == Settings(
        cpus=3, memory=4 * 2**30, gpu_ids=("2", "3"), require_token=True, keep_jobs_for=30 * 86_400
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("keep_job_for = 1", "line 3: there is no setting 'keep_job_for'. Did you mean keep_jobs_for?"),
        ("max-steps = 1", "line 3: .* Did you mean max_steps?"),
        ('keep_logs_for = "5 parsecs"', "line 3: keep_logs_for: '5 parsecs' is not a duration"),
        ("keep_logs_for = 30d", "line 3.* double quotes"),
        ("max_steps = -1", "line 3: max_steps: '-1' is not a whole number"),
        ("keep_jobs_for = 30", "line 3: .* has no unit"),
        ("keep_jobs_count = 0", "line 3: .* nothing at all"),
        ("max_streams = 0", "line 3: .* nothing at all"),
        ("max_steps = true", "line 3: max_steps"),
        ("memory = 512", "line 3: .* Add a unit"),
        ("cpus = 2", "line 3"),
        ("[server]", "line 3: 'server' starts a section"),
        ("a" + ".a" * 100_000 + " = 1", "line 3: a name has over 32 parts"),
        ("listen = 50051", "line 3: listen: .* HOST:PORT"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_names_its_line(tmp_path, line, words):
    with pytest.raises(CannotServe, match=words):
        settings_from(tmp_path, f"cpus = 1\n# {line}\n{line}\n".encode())


@pytest.mark.parametrize("table", ["secrets", "volumes"])
@pytest.mark.parametrize("line", ['memory = "123M"', "cpus = 4", 'max-log-size = "1G"'])
def test_a_setting_below_a_table_is_refused_with_its_line(tmp_path, table, line):
    with pytest.raises(CannotServe, match=rf"line 4: the setting .* below \[{table}\]. Move it above"):
        settings_from(tmp_path, f'cpus = 1\n[{table}]\n"gs://a" = "b"\n{line}\n'.encode())


def test_a_secret_in_quotes_may_have_a_settings_name(tmp_path):
    settings = settings_from(tmp_path, b'web = "off"\n[secrets]\n"web" = "hush"')
    assert (settings.web, settings.volumes_and_secrets.secret("secret_refs", "web")) == (None, "hush")


@pytest.mark.parametrize("setting", ["--config", "--tls-cert"])
def test_a_file_that_never_ends_is_refused(cli, tmp_path, setting):
    os.mkfifo(tmp_path / "pipe")
    for path in ("/dev/zero", "pipe"):
        assert path in cli("serve", setting, path, "--tls-key", "key", code=125).stderr


def test_a_bad_setting_stops_serve_with_one_line_that_says_where_it_is(cli, tmp_path):
    (tmp_path / "mine.toml").write_text("\ncpus = 0")
    for arguments, env, where in (
        (["--config", "mine.toml"], {}, "mine.toml, line 2"),
        (["--config", "absent.toml"], {}, "cannot read"),
        ([], {"BATCHCTL_MAX_STEPS": "many"}, "BATCHCTL_MAX_STEPS"),
        (["--set", "max_step=1"], {}, "max_steps"),
    ):
        [line] = cli("serve", *arguments, env=env, code=125).stderr.splitlines()
        assert where in line
    assert not cli.home.exists()


def test_flags_go_over_the_environment_and_that_over_the_file_also_on_demand(serve, cli):
    cli.home.mkdir()
    (cli.home / "config.toml").write_text('cpus = 1\nmemory = "1G"\ngpus = 1')

    server = serve("--cpus", "3", env={"BATCHCTL_CPUS": "2", "BATCHCTL_MEMORY": "2G"})

    assert "3 CPUs, 2GiB and 1 GPU" in server.output
    server.stop()
    (cli.home / "config.toml").write_text("cpus = 1\ngpus = 2")
    cli("ls")
    assert "3 CPUs, 2GiB and 2 GPUs" in until((cli.home / "server.log").read_text)


def test_the_manual_names_every_setting_and_its_example_is_valid(tmp_path):
    manual = (outside.ROOT / "docs/reference/settings.md").read_text()
    names = [setting.name for setting in dataclasses.fields(Settings) if setting.metadata]
    assert [name for name in names if f"`{name}`" not in manual] == []
    assert settings_from(tmp_path, manual.partition("```toml\n")[2].partition("```")[0].encode()).keep_jobs_for


def test_past_a_limit_the_refusal_names_it_and_its_setting(serve):
    limits = {"request_size": "8K", "env_size": "2K", "steps": 2, "task_count": 5, "unfinished_jobs": 2, "streams": 3}
    server = serve(*(f"--set=max_{name}={most}" for name, most in limits.items()))

    for spec, code, words in (
        ({"run": "#" * 9000}, "RESOURCE_EXHAUSTED", ("8KiB", "max_request_size")),
        ({"run": "#" * 9_000_000}, "RESOURCE_EXHAUSTED", ("8KiB", "max_request_size")),
        ({"run": "true", "env": {"A": "x" * 3000}}, "INVALID_ARGUMENT", ("2,048", "max_env_size")),
        ({"steps": [{"run": "true"}] * 3}, "INVALID_ARGUMENT", ("is 2", "max_steps")),
        ({"run": "true", "task_count": 6}, "INVALID_ARGUMENT", ("is 5", "max_task_count")),
        ({"run": "true", "inputs": list("abcdef")}, "INVALID_ARGUMENT", ("is 5", "max_task_count")),
    ):
        with refused(code, *words):
            server.submit(**spec)

    held, _ = server.submit("true", hold=True, task_count=5), server.add()
    with refused("RESOURCE_EXHAUSTED", "2 jobs", "max_unfinished_jobs"):
        server.submit("true")

    streams = [server.jobs.ReadLog(pb.ReadLogRequest(job_id=held, follow=True)) for _ in range(3)]
    for stream in streams:
        next(stream)
    with refused("RESOURCE_EXHAUSTED", "3 streams", "max_streams"):
        server.events(held)
    server.cancel(held)
    assert not any(map(list, streams))
    assert server.output_of("echo space again") == "space again\n"


def test_past_its_size_a_log_keeps_its_start_and_its_end_and_marks_the_gap(serve, cli):
    server = serve("--set", "max_log_size=1M")
    job_id = server.wait(server.submit("seq 2000000")).job_id

    result = cli("logs", job_id)

    assert (result.stdout[:4], result.stdout[-8:]) == ("1\n2\n", "2000000\n")
    assert len(result.stdout) <= 2**20
    assert "max_log_size" in result.stderr
    assert "bytes were not kept" in server.tail(job_id)[0]


def test_below_the_floor_of_free_disk_new_jobs_are_refused_and_old_ones_can_be_ended(serve):
    server = serve()
    job_id = server.submit("true", hold=True)
    server.stop()
    server.start("--set", "min_free_disk=1000T")

    with refused("RESOURCE_EXHAUSTED", "min_free_disk"):
        server.submit("true")
    server.cancel(job_id)
    server.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id))
