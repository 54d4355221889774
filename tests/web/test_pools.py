"""Pools on the pages, where the hidden job of their workers must not show."""

import re

from harness.conditions import stays_asleep, until
from harness.dashboard import Dashboard


def heights(page):
    """The highest point of each chart."""
    outlines = re.findall(r'<polygon points="([^"]*)"', page.html)
    return [max(1 - float(point.partition(",")[2]) for point in outline.split()) for outline in outlines]


def test_a_pool_holds_its_workers_resources_and_its_tasks_hold_none(serve, cli, gate):
    server = serve("--cpus", 4, "--gpu-ids", "0")
    web = Dashboard(server)
    assert "No pools yet" in web.page("/pools").text
    worker = f"echo loaded; while echo next >&3 && read -r task <&3; do {gate}; echo done >&3; done"
    cli("pool", "create", "warm", "--size", 2, "--cpus", 0.5, "--gpus", 0.5, "-c", worker)
    job_id = server.submit(pool="warm")
    gate.wait_until_reached()
    until(lambda: "warm ready 2 of 2 1 of 2 0.5 CPUs, 0.5 of a GPU" in web.page("/pools").text)

    assert f"busy job {job_id} " in web.page("/pools/warm").text
    assert web.get("/pools/warm/log?worker=1").data == b"loaded\n"
    assert "All 1 running 1 " in web.page("/").text
    text = web.page("/nodes").text
    assert "CPUs1 of 4 held" in text
    assert re.search(r"GPU 0 pool warm Who holds resources .* pool warm \S+ 2 1 ?1 1 node", text)
    assert "-1" not in re.findall(r"[\w-]+", text)

    # By then both workers and the task have run through a whole step of the charts.
    until(lambda: heights(web.page("/pools/warm?span=10m")) == [1, 0.5])
    assert until(lambda: (cpus := heights(web.page("/nodes?span=10m"))[0]) >= 0.25 and cpus) == 0.25

    gate.open()
    server.wait(job_id)
    with web.stream("/changes") as changes:
        assert changes.readline() == b"data: changed\n"
        assert "0 of 2" in web.page("/pools").text
        until(lambda: stays_asleep(server.process.pid))


def test_a_pool_that_has_stopped_says_why(web, client):
    pool = client.create_pool("web-broken", run="echo '<b>no model'; exit 3", size=1)
    until(lambda: "stopped" in web.page("/pools/web-broken").text)
    for path in ("/pools", "/pools/web-broken"):
        assert "exited with code 3. Its last output: '<b>no model'" in web.page(path).text
    assert web.get("/pools/web-broken/log").data == b"<b>no model\n"
    pool.delete()
