"""Services on a server that runs work as its submitters."""


def test_a_service_and_its_probe_run_as_its_owner_and_serve_only_their_jobs(team):
    create = """batchctl service create anns --wait --ready-exec 'test "$(id -un)" = ann' -c 'id -un; sleep 600'"""
    team.shell("ann", create)
    try:
        refused = team.shell("bob", "batchctl submit --needs anns -- true", code=125)
        assert "service anns belongs to 'ann'" in refused.stderr
        assert "Only they or an" in team.shell("bob", "batchctl service exec anns -- true", code=125).stderr
        team.cli("service", "restart", "anns")
        assert team.shell("ann", "batchctl service logs anns").stdout == "ann\n"
    finally:
        team.cli("service", "rm", "anns")
