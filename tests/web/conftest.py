import shlex
import shutil

import pytest
from playwright import sync_api

import batchctl
from harness.conditions import WAIT_TIMEOUT
from harness.dashboard import Dashboard

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Each window would load two pages for its address bar and start a spare process, which costs more than most tests.
# Chromium reads only one --disable-features, so this adds to Playwright's.
_WITHOUT_POPUPS = """
for word; do
    case $word in
        --disable-features=*) word=$word,WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess;;
    esac
    shift; set -- "$@" "$word"
done
"""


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
def launch(tmp_path_factory):
    """Starts Chromium, under a command such as `nsenter` if one is given."""
    program = next(filter(None, map(shutil.which, _BROWSERS)), None) or pytest.skip("needs chromium")
    sync_api.expect.set_options(timeout=1000 * WAIT_TIMEOUT)

    def start(under=()):
        script = tmp_path_factory.mktemp("browser") / "start"
        script.write_text(f'#!/bin/sh\n{_WITHOUT_POPUPS}\nexec {shlex.join([*under, program])} "$@"\n')
        script.chmod(0o755)
        return playwright.chromium.launch(
            executable_path=script,
            args=[*_OFFLINE, "--no-first-run", "--disable-gpu", "--disable-software-rasterizer"],
            ignore_default_args=["--disable-back-forward-cache"],
        )

    with sync_api.sync_playwright() as playwright:
        yield start


@pytest.fixture(scope="module")
def browser(launch):
    return launch()


@pytest.fixture
def page(browser):
    """It fails its test if a script throws, or if the content security policy blocks something."""
    with browser.new_context(ignore_https_errors=True) as context:  # The tests make their own certificates.
        faults = []
        context.set_default_timeout(1000 * WAIT_TIMEOUT)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield context.new_page()
    assert faults == []
