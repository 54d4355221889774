"""Services on the pages."""

import pytest

import batchctl
from harness.conditions import WAIT_TIMEOUT, until


def test_a_service_shows_its_replicas_and_its_failed_update(web, client):
    service = client.create_service("shown", "echo up; sleep 600", ready_exec="true")
    try:
        [replica] = service.wait(WAIT_TIMEOUT).replicas
        with pytest.raises(batchctl.NotReady):
            service.update("echo '<b>broken</b>'; exit 1", ready_exec="false")
        until(lambda: "shown ready" in web.page("/services").text)
        page = web.page("/services/shown")
        assert f"ready {replica.address}" in page.text
        assert "replica 0 failed: exited with code 1" in page.text
        assert "&lt;b&gt;broken" in page.html
        assert web.get("/services/shown/log?revision=1&replica=0").data == b"up\n"
        assert 'href="/services/shown"' in web.page("/nodes").html
    finally:
        service.delete()
    assert web.get("/services/shown").status == 404
