"""Whatever a resource string, a filter or a page token holds, the answer is right, or a refusal names the field."""

import base64
import struct
from fnmatch import fnmatchcase

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchctl.app.principals import own_user
from batchctl.compat.skypilot.messages import submission_from
from batchctl.errors import Invalid
from batchctl.jobs.v1.jobs_pb2 import AddJobRequest
from batchctl.spec.spec import Shape
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from harness.cli import Cli
from harness.server import Server

NAMES = ["a", "b", "ab", "a*", "[a]", "[!", "^a", "!", "\u00e9", "a-b"]
TEXT = st.text(max_size=8)
INT64 = st.integers(-2, 12) | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**31 - 1, 2**63 - 1, -(2**63)])
POSITIONS = st.lists(INT64, max_size=3).map(lambda numbers: struct.pack(f"!{len(numbers)}q", *numbers))
TOKENS = TEXT | (POSITIONS | st.binary(max_size=20)).map(lambda data: base64.urlsafe_b64encode(data).decode())
GLOBS = st.lists(st.sampled_from([*"ab*?^!-\u00e9", "[ab]", "[!a]", "[a-b]", "[*]", "[[]", "[[!]"]), max_size=3)


def made_of(*words):
    return st.lists(st.sampled_from(words), max_size=6).map("".join)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A server whose jobs do not change. The first has ended, with 5 tasks of 2 attempts."""
    cli = Cli(tmp_path_factory.mktemp("listed"))
    server = Server(cli)
    server.wait(server.submit("false", task_count=5, retries=1, retry_delay={"nanos": 1}))
    for number, name in enumerate(NAMES):
        server.submit("true", name=name, hold=True, labels={"odd": str(number % 2)})
    yield server
    server.stop(kill=True)
    cli.clean_up()


def shape_of(resources):
    return submission_from(AddJobRequest(resources_str=resources), own_user()).spec.policy.shape


def answer(method, request):
    """None for a refusal that names a field of the request."""
    try:
        return method(request)
    except grpc.RpcError as error:
        code, details = error.code().name, error.details()
    assert code == "INVALID_ARGUMENT", details
    assert details.startswith(tuple(request.DESCRIPTOR.fields_by_name))
    return None


@given(st.integers(1, 10**6), st.lists(st.integers(1, 64), max_size=3), st.sampled_from(["", "+"]), st.booleans())
def test_a_resource_string_gives_its_cpus_and_the_least_of_its_gpus(cpu_milli, gpus, plus, is_spot):
    amounts = [f"CPU:{cpu_milli / 1000}{plus}", *(f"A{number}-80GB:{count}" for number, count in enumerate(gpus))]
    shape = shape_of(f"1x[{', '.join(amounts)}]{'[Spot]' * is_spot}")
    models = [f"A{number}-80GB" for number, count in enumerate(gpus) if count == min(gpus)]
    gpu_type = ",".join([*models, "any"]) if gpus else ""
    assert shape == Shape(cpu_milli, gpu_milli=1000 * min(gpus, default=0), gpu_type=gpu_type)


AMOUNTS = made_of("CPU:", "A100:", "0", "1", ".5", "9" * 400, "+", ", ", "-", "nan", "\u0663", "\0", "]")


@given(TEXT | st.builds("{}x[{}]".format, made_of("0", "1", "9" * 900), AMOUNTS) | AMOUNTS.map("1x[CPU:{}]".format))
def test_any_other_resource_string_gives_a_possible_shape_or_is_refused(resources):
    try:
        shape = shape_of(resources)
    except Invalid as error:
        shape = error.field
    assert shape == "resources_str" or (0 < shape.cpu_milli <= 10**9 and 0 <= shape.gpu_milli <= 10**9)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "name": GLOBS.map("".join),
            "states": st.lists(st.sampled_from(job_pb2.JobState.values()[1:]), max_size=4),
            "labels": st.dictionaries(st.just("odd") | TEXT, st.sampled_from("01"), max_size=1),
            "min_job_id": INT64,
            "max_job_id": INT64,
        },
    ),
    st.integers(1, 12),
)
def test_the_pages_of_a_filter_hold_exactly_the_jobs_that_match(listed, wanted, size):
    request, found = pb.ListJobsRequest(filter=wanted, page_size=size), []
    while not found or request.page_token:
        found.append(listed.jobs.ListJobs(request))
        request.page_token = found[-1].next_page_token

    assert [job.job_id for page in found for job in page.jobs] == [
        job.job_id
        for job in listed.jobs.ListJobs(pb.ListJobsRequest()).jobs
        if fnmatchcase(job.name, wanted.get("name") or "*")
        and job.state in (wanted.get("states") or [job.state])
        and wanted.get("labels", {}).items() <= dict(job.labels).items()
        and wanted.get("min_job_id", 0) <= job.job_id <= wanted.get("max_job_id", job.job_id)
    ]


@given(
    TEXT | made_of(*"[]!^-*\\%'\0", "*" * 600),
    TEXT,
    st.dictionaries(TEXT, TEXT, max_size=2),
    st.lists(st.integers(-1, 9), max_size=2),
)
def test_any_other_filter_is_answered_or_refused(listed, name, user, labels, states):
    wanted = pb.JobFilter(name=name, user=user, labels=labels, states=states)
    answer(listed.jobs.ListJobs, pb.ListJobsRequest(filter=wanted))


@given(TOKENS, st.integers(-1, 3), st.none() | st.integers(0, 4))
def test_any_page_token_gives_a_run_of_the_list_or_is_refused(listed, token, size, task):
    lists = {
        "jobs": (listed.jobs.ListJobs, pb.ListJobsRequest()),
        "tasks": (listed.jobs.ListTasks, pb.ListTasksRequest(job_id=1, task_index=task)),
        "attempts": (listed.jobs.ListAttempts, pb.ListAttemptsRequest(job_id=1, task_index=task)),
    }
    for field, (method, request) in lists.items():
        whole = list(getattr(method(request), field))
        request.page_token, request.page_size = token, size
        if page := answer(method, request):
            items = list(getattr(page, field))
            assert items in [whole[start : start + len(items)] for start in range(len(whole) + 1)]
