"""The paths of a job whose working directory has travelled to its node."""

from batchctl.runner.transfers.relocation import relocated


def test_a_launch_is_moved_to_the_copy_but_for_variables_and_paths_inside_containers():
    bind = {"source": "/w/data", "target": "/w/data", "read_only": False}
    container = {"image": "docker-archive:/w/i.tar", "shares_workdir": True, "binds": [bind], "script_path": ""}
    plan = {"containers": [container], "roots": ["/wide"], "supplies": [], "volumes": [bind]}
    launch = {"workdir": "/w", "env": {"source": "/w/x"}, "steps": [], "worker": None, "sandbox": plan}

    moved = relocated(launch, "/copy")

    assert (moved["workdir"], moved["env"]["source"], moved["sandbox"]["roots"]) == ("/copy", "/w/x", ["/wide"])
    assert moved["sandbox"]["volumes"] == [bind | {"source": "/copy/data", "target": "/copy/data"}]
    [container] = moved["sandbox"]["containers"]
    assert container["image"] == "docker-archive:/copy/i.tar"
    assert [(one["source"], one["target"]) for one in container["binds"]] == [
        ("/copy", "/w"),
        ("/copy/data", "/w/data"),
    ]
