"""Drains and labels."""

from harness.conditions import until
from harness.dashboard import Dashboard


def test_a_node_is_drained_emptied_and_undrained(serve, gate):
    server = serve("--set", "node_labels=zone=north")
    web, job_id, name = Dashboard(server), server.submit(gate), server.nodes()[0].name
    gate.wait_until_reached()
    assert "zone=north Drain" in web.page("/nodes?q=ZONE%3Dnor&state=running").text
    assert "No node matches" in web.page("/nodes?q=south").text

    assert web.post(f"/nodes/{name}/drain").status == 204
    assert "draining Stop its tasks Undrain" in web.page(f"/nodes/{name}").text
    assert len(server.attempts(job_id)) == 1

    assert web.post(f"/nodes/{name}/drain?now=1").status == 204
    until(lambda: "needs a node that is not draining" in web.page("/").text)
    assert web.post(f"/nodes/{name}/undrain").status == 204
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"
    assert web.post("/nodes/none/drain").status == 404
