"""Each option is described once, and its flag, argument, conversion and default follow from that."""

import ast
import shutil
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict

import batchctl
from batchctl.errors import Invalid
from batchctl.spec import limits, wire
from batchctl.spec.fields import Kind
from batchctl.spec.limits import Limit, SpecLimits
from batchctl.spec.options import FIELDS
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import JobSpec
from harness.server import refused

SOURCE = Path(batchctl.__file__).parent
ALLOWED = SpecLimits(*[Limit(10**6, "")] * 3)
SAMPLES = {
    Kind.SWITCH: True,
    **dict.fromkeys((Kind.COUNT, Kind.LIMIT, Kind.INDEXES), 7),
    **dict.fromkeys((Kind.DURATION, Kind.TIMEOUT), "7.500s"),
    **dict.fromkeys((Kind.LABEL, Kind.PATH, Kind.TEXT), "a"),
    Kind.LABELS: {"A": "é"},
    Kind.VARIABLES: {"A": "é"},
    Kind.SECRETS: {"A": ""},
    Kind.TIME: "2031-01-01T00:00:00Z",
    Kind.TEXTS: ["a=b"],
    Kind.GRID: [{"name": "a", "values": ["é", ""]}, {"name": "b", "range": "100..005..5"}],
    Kind.CHOICE: 2,
    Kind.EXIT_CODES: [7, 50005],
    Kind.DEPENDENCIES: [{"job_id": 7, "condition": "CONDITION_FAILED"}],
    Kind.STEPS: [{"run": "a", "timeout": "1s"}, {"barrier": {}}, {"container": {"image": "a", "volumes": ["/a:/b"]}}],
}


def names_in(path):
    """Identifiers and whole strings. A word in a comment or a sentence is not a use."""
    nodes = ast.walk(ast.parse(path.read_text()))
    return {value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)}


def test_an_option_is_named_only_in_the_files_that_contributing_lists():
    candidates = (path for path in SOURCE.rglob("*.py") if "_pb2" not in path.name and "grace" in path.read_text())
    found = {str(path.relative_to(SOURCE)) for path in candidates if names_in(path) & {"grace", "--grace"}}
    declaring = {"spec/options.py", "spec/spec.py", "runner/protocol.py"}

    assert {name for name in found - declaring if not name.startswith(("runner/", "compat/"))} == set()
    assert declaring <= found


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in FIELDS
        if FIELDS[name].proto in JobSpec.DESCRIPTOR.fields_by_name and FIELDS[name].kind in SAMPLES
    ],
)
def test_no_option_is_lost_on_the_way_to_the_store_and_back(name):
    field = FIELDS[name].proto
    program = {} if name in ("steps", "pool") else {"run": "true"}
    program |= {"sample": 3} if name == "seed" else {}
    message = ParseDict({**program, "retries": 1, field: SAMPLES[FIELDS[name].kind]}, JobSpec())

    back = wire.spec_to(wire.spec_from(message, wire.DEFAULTS, ALLOWED))

    assert getattr(back, field) == getattr(message, field)


def test_a_changed_default_reaches_new_jobs_and_the_help_but_no_stored_job(serve, cli, tmp_path):
    (tmp_path / "changed").mkdir()
    (tmp_path / "changed/sitecustomize.py").write_text(
        "from batchctl.spec.options import FIELDS\n"
        "for name, default in {'grace': 77.0, 'priority': 7, 'cpus': 0.5, 'retry_delay': 3.0}.items():\n"
        "    FIELDS[name] = FIELDS[name]._replace(default=default)\n"
    )
    changed = {"PYTHONPATH": str(tmp_path / "changed")}
    shutil.copytree(Path(__file__).parents[1] / "store/formats/1/home", cli.home)
    server = serve(env=changed)

    def defaults_of(job_id):
        spec = server.job(job_id).spec
        return spec.grace.seconds, spec.priority, spec.resources.cpus, spec.retry_delay.seconds

    assert defaults_of(1) == (10, 50, 1, 0)
    assert defaults_of(server.submit("true", retries=1, hold=True)) == (77, 7, 0.5, 3)
    assert not server.jobs.CreateJob(pb.CreateJobRequest(spec={"run": "true", "hold": True})).warnings
    assert "and SIGKILL. Default: 1m17s." in cli("submit", "--help", env=changed).stdout


@pytest.mark.parametrize(
    ("field", "spec"),
    [
        ("command", {"command": ["a"] * (limits.ARGUMENTS + 1)}),
        ("steps[0].command", {"steps": [{"command": ["a"] * (limits.ARGUMENTS + 1)}]}),
        ("retry_on", {"run": "a", "retry_on": [1] * (limits.EXIT_CODES + 1)}),
        ("volumes", {"run": "a", "volumes": [{}] * (limits.VOLUMES + 1)}),
    ],
)
def test_too_many_entries_are_refused_by_their_count(field, spec):
    with pytest.raises(Invalid, match="entries, and the limit is") as refusal:
        wire.spec_from(JobSpec(**spec), wire.DEFAULTS, ALLOWED)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"inputs": ["/a" * 3000 + "/b"], "input_root": "/a" * 3000, "output_dir": "/out"}, "input_root: has 6,000"),
        ({"task_env": [{"env": {f"A{n}": "x" * 100_000 for n in range(25)}}]}, "task_env[0]: arguments and"),
        ({"artifacts": ["{..,a}/x"]}, "could leave the task's working directory"),
        ({"artifacts": ["{/etc,a}/x"]}, "could leave the task's working directory"),
        ({"artifacts": [r"\.\./x"]}, "could leave the task's working directory"),
        ({"artifacts": ["{" + "+(" * 1000 + "a" + ")" * 1000 + ",b}"]}, "nests too deeply"),
    ],
    ids=["input_root", "task_env", "parent", "absolute", "escaped", "nested"],
)
def test_what_could_not_work_is_refused_at_submission(server, spec, words):
    with refused("INVALID_ARGUMENT", words):
        server.submit("true", **spec)


def test_the_mounts_of_all_containers_have_one_limit(server):
    step = {"container": {"image": "a", "volumes": [f"/:/{n}" for n in range(256)]}}
    with refused("INVALID_ARGUMENT", "the limit is 100,000"):
        server.submit(steps=[step] * 2, volumes=[{"mount_path": f"/v{n}"} for n in range(256)])


def test_a_repeated_dependency_counts_once(server):
    first = server.wait(server.submit("true")).job_id
    job = server.job(server.submit("true", after=[{"job_id": first}] * limits.DEPENDENCIES))
    assert [one.job_id for one in job.spec.after] == [first]
