"""On a server that runs jobs as their submitters."""

import json


def test_a_schedule_lists_and_runs_as_its_owner_and_shows_others_little(team, name):
    script = f"""
        set -e; mkdir -p {name}/in; cd {name}; echo > in/a
        batchctl schedule create {name} --every 1000d --each-file '{{in,none}}/*' --on-success 'id -un' -c 'id -un'
        job=$(batchctl schedule trigger {name}); batchctl wait $job; batchctl logs $job
        batchctl logs -f $((job + 1))
    """
    assert team.shell("ann", script).stdout.split() == ["ann", "ann"]
    seen = json.loads(team.shell("bob", f"batchctl schedule status {name} --json").stdout)
    assert seen == {"schedule": {"spec": {"name": name}, "user": "ann", "state": "SCHEDULE_STATE_ACTIVE"}}
    team.shell("ann", f"batchctl schedule rm {name}")


def test_a_list_that_only_the_server_could_read_is_not_read(team):
    refused = team.shell("bob", f"batchctl run --expand-at-start --each-line {team.home}/batchctl.db -c true", code=100)
    assert "Permission denied" in refused.stderr or "No such file" in refused.stderr
