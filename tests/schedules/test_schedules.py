"""Schedules on a real server. tests/core/test_schedules.py has what depends on the clock."""

import json
import os
import pwd
import re
from itertools import pairwise

import pytest

import batchctl
from batchctl.app.host import systemd
from batchctl.home import Home
from batchctl.v1 import job_pb2
from batchctl.v1 import schedule_service_pb2 as pb
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.server import state_of


def output_of(client, job_id):
    client.job(job_id).wait(check=True)
    return b"".join(client.job(job_id).logs()).decode().strip()


def test_each_time_gets_one_job(client, create, name):
    """tests/faults/fires.py checks the same through kills."""
    schedule = create("echo $BATCH_SCHEDULED_TIME", every=1, overlap="allow", catch_up="all")
    until(lambda: len(schedule.get().fires) >= 2)
    schedule.pause()
    fires = schedule.get(1000).fires
    assert {one.scheduled_time.seconds - before.scheduled_time.seconds for one, before in pairwise(fires)} == {1}
    assert [job.job_id for job in client.jobs(name=name)] == [fire.job_ids[0] for fire in fires]
    for fire in fires:
        assert output_of(client, fire.job_ids[0]) == fire.scheduled_time.ToJsonString()


def test_a_skipped_fire_says_which_job_was_in_the_way(client, create, gate):
    schedule = create(str(gate))
    [first] = schedule.trigger().job_ids
    assert schedule.trigger().outcome == schedule.trigger().outcome == pb.FIRE_OUTCOME_SKIPPED
    skipped, _ = schedule.get().fires
    assert (skipped.count, skipped.reason) == (2, f"job {first} had not ended, and overlap is skip")
    gate.open()
    assert client.job(first).wait().schedule == schedule.name
    assert schedule.trigger(request_id="again").job_ids == schedule.trigger(request_id="again").job_ids != []


def test_queued_fires_run_in_turn_even_if_one_between_is_cancelled(client, create, gate):
    schedule = create(str(gate), overlap="queue")
    first, second, third = (client.job(schedule.trigger().job_ids[0]) for _ in range(3))
    second.cancel()
    assert f"waits for job {first.id}, of an earlier fire" in third.get().wait_reason.message
    gate.open()
    assert third.wait(check=True).start_time.ToDatetime() >= first.get().end_time.ToDatetime()


def test_a_replacing_job_starts_when_the_old_one_is_gone(client, create, gate):
    schedule = create(str(gate), overlap="replace")
    old = client.job(schedule.trigger().job_ids[0])
    gate.wait_until_reached()
    new = client.job(schedule.trigger().job_ids[0])
    gate.wait_until_reached(2)
    assert state_of(old.get()) == "CANCELLED"
    gate.open()
    new.wait(check=True)


def test_a_schedule_processes_whatever_is_new(client, create, tmp_path):
    (tmp_path / "in").mkdir()
    schedule = create('cp "$BATCH_INPUT" "$BATCH_OUTPUT"', each_file="in/*.txt", output_dir="out", skip_existing=True)
    totals = []
    for new_files in ("", "ab", "", "c"):
        for stem in new_files:
            (tmp_path / f"in/{stem}.txt").write_text(stem)
        totals.append(client.job(schedule.trigger().job_ids[0]).wait(check=True).tasks.total)
    assert totals == [0, 2, 0, 1]
    assert (tmp_path / "out/c.txt").read_text() == "c"


@pytest.mark.on_both_engines
def test_a_fire_makes_a_whole_pipeline(client, create):
    second = {"run": "echo $BATCH_INPUT $BATCH_SCHEDULED_TIME", "each_line": "list", "after": "first"}
    schedule = create(pipeline={"second": second, "first": {"run": "echo $BATCH_INPUT > list", "inputs": ["x"]}})
    for _ in range(2):
        fire = schedule.trigger()
        assert output_of(client, fire.job_ids[1]) == f"x {fire.scheduled_time.ToJsonString()}"
    found = schedule.update(priority=7)
    assert [fire.job_state for fire in found.fires] == [job_pb2.JOB_STATE_SUCCEEDED] * 2
    assert [(one.spec.name, one.spec.priority, len(one.after)) for one in found.spec.pipeline] == [
        ("first", 7, 0),
        ("second", 7, 1),
    ]
    assert output_of(client, schedule.trigger().job_ids[1]).startswith("x ")


def test_each_fire_of_a_pipeline_has_its_own_service(server, client, create, name, tmp_path):
    (tmp_path / "nightly.yaml").write_text(
        "kind: service\nname: model\nrun: sleep 600\nready_exec: 'true'\n---\n"
        "name: ask\nneeds: [model]\nrun: echo $BATCH_SERVICE_MODEL $A\n"
    )
    service = {"kind": "service", "run": "sleep 600", "ready_exec": "true"}
    schedule = create(pipeline={"old": service, "ask": {"run": "echo $BATCH_SERVICE_OLD", "needs": "old"}})
    assert output_of(client, schedule.trigger().job_ids[0]).startswith("127.0.0.1:")
    server.cli("schedule", "update", name, "-f", "nightly.yaml", cwd=tmp_path)
    assert [one.name for one in schedule.update(env={"A": "a"}).spec.services] == ["model"]
    [job_id] = schedule.trigger().job_ids
    assert re.fullmatch(r"127.0.0.1:\d+ a", output_of(client, job_id))
    until(lambda: not any(str(job_id) in one.spec.name for one in client.services()))


def test_an_update_keeps_what_it_does_not_name(client, create):
    schedule = create(
        "false", cron="0 0 29 2 *", tz="Asia/Tokyo", env={"A": "a"}, secrets={"S": "hush"}, inputs=["i"], max_parallel=3
    )
    before = schedule.get().next_fire_time
    found = schedule.update("echo $A $B $S $BATCH_INPUT", env={"B": "b"}, max_parallel=0, overlap="allow")
    assert (found.next_fire_time, found.spec.tz, found.spec.job.max_parallel) == (before, "Asia/Tokyo", 0)
    assert "hush" not in str(found)
    assert output_of(client, schedule.trigger().job_ids[0]) == "a b hush i"
    found = schedule.update(every="2h").spec
    assert (found.cron, found.every.seconds, found.overlap) == ("", 7200, pb.OVERLAP_ALLOW)


def test_a_repeated_request_makes_one_schedule_and_another_cannot_take_its_name(create, name):
    create("true", request_id=name)
    create("true", request_id=name)
    with pytest.raises(batchctl.InvalidRequest, match="already made schedule"):
        create("false", request_id=name)
    with pytest.raises(batchctl.InvalidRequest, match="already"):
        create("true")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"cron": "61 * * * *"}, "cron: '61 .*bad minute"),
        ({"cron": "* * * * * *"}, "must have 5 fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "'Mars/Olympus' is not a time zone"),
        ({"cron": "@daily", "tz": "Europe"}, "is not a time zone"),
        ({"cron": "@daily", "every": 5}, "either"),
        ({"every": None}, "say when it fires"),
        ({"every": "500ms"}, "every: .*at least 1s"),
        ({"tz": "UTC"}, "applies only to"),
        ({"overlap": "both"}, "overlap: 'both' is not one of"),
        ({"start_after": "1h"}, "start_after: means nothing"),
        ({"each_line": "-"}, "stdin cannot be read"),
        ({"cpus": 1000}, "1,000 CPUs"),
    ],
)
def test_bad_input_is_refused_by_name(create, options, problem):
    with pytest.raises(batchctl.InvalidRequest, match=problem):
        create("true", **options)


def test_only_its_owner_changes_a_schedule(server, create, name):
    create("true")
    with batchctl.Client(server.address, token=server.new_token(f"other-{name}")) as other:
        theirs = other.schedule(name)
        for change in (theirs.pause, theirs.resume, theirs.trigger, theirs.delete, lambda: theirs.update(every=1)):
            with pytest.raises(batchctl.Denied, match=f"schedule {name} belongs to"):
                change()


def test_the_dashboard_shows_fires_and_has_buttons(server, client, create, name, tmp_path):
    schedule, web = create("true '<b>'", each_file="*.new", output_dir="out", skip_existing=True), Dashboard(server)
    assert web.post(f"/schedules/{name}/trigger").status == web.post(f"/schedules/{name}/pause").status == 303
    job = client.job(schedule.get().fires[0].job_ids[0]).wait(check=True)
    assert f"{name} paused" in web.page("/schedules").text
    page = web.page(f"/schedules/{name}")
    assert f"succeeded job {job.job_id}" in page.text
    assert "true '<b>'" in page.text
    for path in ("", "/tasks", "/timeline", "/events"):  # This job has no task.
        assert name in web.page(f"/jobs/{job.job_id}{path}").text


def test_the_commands(server, name):
    cli = server.cli
    made = cli("schedule", "create", name, "--cron", "0 3 29 2 *", "--", "echo", "--hello")
    assert "after a reboot" in made.stderr
    assert "@reboot" in made.stderr
    cli("schedule", "update", name, "--catch-up", "none", "--env", "A=1")
    assert cli("schedule", "update", name, "--name", "x" * 2000, code=125).stderr.startswith("error: --name: ")
    job_id = int(cli("schedule", "trigger", name).stdout)
    server.wait(job_id)
    assert server.log(job_id) == b"--hello\n"
    assert f"succeeded  {job_id}" in cli("schedule", "status", name).stdout
    [listed] = [
        one for one in json.loads(cli("schedule", "ls", "--json").stdout)["schedules"] if one["spec"]["name"] == name
    ]
    assert listed["spec"]["catchUp"] == "CATCH_UP_NONE"
    cli("schedule", "rm", name)


def test_the_warning_about_a_reboot_ends_when_systemd_would_start_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(systemd, "_USER_UNIT_DIRECTORIES", [tmp_path])
    monkeypatch.setattr(systemd, "_LINGERING_USERS", tmp_path)
    home = Home(tmp_path)
    home.service.write_text("Run `systemctl --user start batchctl.service`.")
    assert "`systemctl --user enable batchctl.service`" in systemd.how_to_start_at_boot(home)
    (tmp_path / "default.target.wants").mkdir()
    (tmp_path / "default.target.wants/batchctl.service").symlink_to("elsewhere")
    assert "loginctl enable-linger" in systemd.how_to_start_at_boot(home)
    (tmp_path / pwd.getpwuid(os.geteuid()).pw_name).touch()
    assert not systemd.how_to_start_at_boot(home)


def test_a_preview_needs_no_server(cli):
    flags = "--cron", "30 2 * * *", "--tz", "Europe/Berlin", "--from", "2030-03-30T12:00Z", "--count", 2
    printed = cli("schedule", "preview", *flags)
    assert printed.stdout.splitlines() == [
        "2030-03-31T01:00:00Z  2030-03-31T03:00:00+02:00",
        "2030-04-01T00:30:00Z  2030-04-01T02:30:00+02:00",
    ]
    assert not cli.home.exists()
