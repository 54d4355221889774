import shutil

import pytest
from playwright import sync_api

import batchctl
from harness.conditions import PATIENCE
from harness.dashboard import Dashboard

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def web(server):
    return Dashboard(server)


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


# Not for the session: while Playwright runs, no other test of this process can start an event loop.
@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, _BROWSERS)), None) or pytest.skip("needs chromium")
    sync_api.expect.set_options(timeout=1000 * PATIENCE)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--no-first-run", "--disable-gpu"])


@pytest.fixture
def page(browser):
    """It fails its test if a script throws, or if the content security policy has to step in."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert faults == []
