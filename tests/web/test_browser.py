"""The dashboard in a real browser."""

import http.server
import re
import threading
from pathlib import Path

from playwright.sync_api import expect

from harness.dashboard import Dashboard

HOSTILE = """<script>window.hacked = 1</script><img src=x onerror="window.hacked = 1">'\""""


def test_a_job_is_watched_followed_through_a_restart_and_cancelled(serve, page, new_gate):
    server, first, second = serve("--web", "127.0.0.1:0"), new_gate(), new_gate()
    page.goto(Dashboard(server).url)
    expect(page.get_by_text("batchctl run -- echo hello")).to_be_visible()

    job_id = server.submit(f"echo one; {first}; echo two; {second}", name="story")
    expect(page.locator(f"#job-{job_id} .state")).to_have_text("running")
    page.get_by_role("link", name="story").click()
    expect(page.get_by_role("log")).to_have_text("one")

    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("Disconnected")
    first.open()
    second.wait_until_reached()
    server.start()
    expect(page.get_by_role("log")).to_have_text("one two")
    expect(page.locator("#connection")).to_have_text("live")
    expect(page.get_by_role("alert")).to_be_empty()

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#job-heading .state")).to_have_text("cancelled")
    expect(page.locator("task-log")).to_contain_text("8B, complete")
    assert server.state(job_id) == "CANCELLED"


def test_an_array_is_released_explored_by_keyboard_and_retried(server, web, page):
    job_id = server.submit("echo task $BATCH_TASK_INDEX; exit $((BATCH_TASK_INDEX == 2))", task_count=4, hold=True)
    page.goto(f"{web.url}/jobs/{job_id}")
    expect(page.locator("#why")).to_contain_text("is held")
    page.get_by_role("button", name="Release").click()
    expect(page.locator(".map .succeeded")).to_have_count(3)
    expect(page.locator("#failures")).to_contain_text("exited with code 1 in task 2 task 2")

    page.locator(".map a").first.focus()
    for key in ("End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#map-caption")).to_have_text("Task 2: failed")
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_have_text("task 2")

    page.get_by_role("button", name="Retry 1 task").click()
    expect(page.locator("#facts")).to_contain_text(f"Retry ofjob {job_id}")
    assert server.wait(int(page.url.rpartition("/")[2])).retry_of == job_id


def test_a_pipeline_is_drawn_retried_and_its_artifact_is_saved_and_not_run(web, client, page, tmp_path):
    make = {"run": "echo '<script>window.hacked = 1</script>' > page.html; test -e mended", "artifacts": ["page.html"]}
    pipeline = client.submit_pipeline({"make": make, HOSTILE: {"run": "true", "after": "make"}})
    page.goto(f"{web.url}/jobs/{pipeline.job_id('make')}/pipeline")
    expect(page.locator(".member .state")).to_have_text(["failed", "did not run"])
    (tmp_path / "mended").touch()
    page.get_by_role("button", name="Retry 2 jobs").click()
    expect(page.locator(".member .state")).to_have_text(["succeeded"] * 2)
    expect(page.locator(".member").last).to_contain_text(HOSTILE[:40])

    page.get_by_role("navigation").get_by_role("link", name="Artifacts").click()
    link = page.get_by_role("link", name="page.html")
    link.evaluate("link => link.removeAttribute('download')")  # As when its address is pasted.
    with page.expect_download() as download:
        link.click()
    assert download.value.suggested_filename == "page.html"
    assert page.evaluate("window.hacked") is None


def test_a_filter_applies_as_it_is_typed_has_a_url_and_survives_updates(server, web, page):
    server.wait(server.submit("true", name="needle one"))
    server.wait(server.submit("true", name="hay"))
    page.goto(web.url)
    expect(page.locator("#connection")).to_have_text("live")
    page.keyboard.press("/")
    page.keyboard.type("NEEDLE")
    expect(page.locator(".jobs .name")).to_have_text(["needle one"])
    assert page.url.endswith("/?q=NEEDLE")

    server.wait(server.submit("true", name="needle two"))
    expect(page.locator(".jobs .name")).to_have_text(["needle two", "needle one"])
    page.keyboard.type(" t")
    expect(page.locator(".jobs .name")).to_have_text(["needle two"])


def test_names_labels_and_logs_stay_text_and_fit_a_phone(server, web, page):
    spec = {"name": HOSTILE + "W" * 500, "labels": {HOSTILE: HOSTILE}, "inputs": [HOSTILE] * 2}
    job = f"/jobs/{server.wait(server.submit('echo $BATCH_INPUT; exit 1', **spec)).job_id}"
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("/", job, *(f"{job}/{tab}" for tab in ("tasks", "timeline", "spec", "events", "tasks/0?q=script"))):
        page.goto(web.url + path)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator("main script, main img").count() == 0
    expect(page.get_by_role("log")).to_have_text(HOSTILE)
    expect(page.locator(".matches button", has_text=HOSTILE)).to_be_visible()
    assert page.evaluate("window.hacked") is None


def test_a_log_looks_as_in_a_terminal(server, web, page, gate):
    first = (
        r"\033[1;38;2;1;2;3mbold\033[0m \033]0;title\007plain\r\nlong old line\r\033[Knew\n 10%% done\r 50%%\342\226"
    )
    job_id = server.submit(f"printf '{first}'; {gate}; printf '\\210\\n\\377'")
    page.goto(f"{web.url}/jobs/{job_id}")
    log = page.get_by_role("log")
    expect(log).to_have_text(re.compile(r"^bold plain\nnew\n 50% done$"))
    expect(log.locator(".bold")).to_have_css("color", "rgb(1, 2, 3)")
    gate.open()
    expect(log).to_have_text(re.compile(r"^bold plain\nnew\n 50%█done\n\ufffd$"))


def test_a_progress_bar_that_is_longer_than_many_windows_shows_as_one_line(server, web, page):
    job_id = server.wait(server.submit(r"echo start; printf '\r%s ███' $(seq 30000)")).job_id
    page.goto(f"{web.url}/jobs/{job_id}")
    expect(page.get_by_role("log")).to_have_text(re.compile(r"^start\n30000 ███$"))


def test_a_large_log_opens_at_its_end_and_is_scrolled_searched_and_downloaded(server, web, page):
    job_id = server.wait(server.submit("seq -f 'line %.0f.' 300000")).job_id
    page.goto(f"{web.url}/jobs/{job_id}")
    log = page.get_by_role("log")
    expect(log).to_contain_text("line 300000.")
    assert len(log.text_content()) < 100_000

    log.evaluate("screen => screen.scrollTop = 0")
    expect(log).to_contain_text("line 292000.")
    lines = log.text_content().splitlines()
    assert lines == [f"line {number}." for number in range(300_001 - len(lines), 300_001)]

    page.get_by_label("Search the log").fill("LINE 123456")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="line 123456.").click()
    expect(log).to_contain_text("line 123455.\nline 123456.\nline 123457.")
    expect(log.locator("mark")).to_be_in_viewport()

    page.get_by_role("button", name="Start").click()
    expect(log).to_have_text(re.compile(r"^line 1\.\n"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Path(download.value.path()).read_bytes() == server.log(job_id)


def test_a_reader_logs_in_sees_no_buttons_and_is_put_out_with_the_token(serve, cli, page):
    server = serve("--require-token", "--set", "max_log_size=2K", is_open=False)
    job_id = server.wait(server.submit("seq 10000; exit 1")).job_id
    page.goto(f"{Dashboard(server).url}/jobs/{job_id}")
    for token in ("wrong", server.new_token("ann", "READ_ONLY")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text("unknown or revoked" if token == "wrong" else "ann (read-only)")
    expect(page.get_by_role("log")).to_have_text(re.compile(r"^1\n2\n[\d\n,]* bytes were not kept[\d\n]*\n10000\n$"))
    expect(page.locator("main form[method=post]")).to_have_count(0)

    cli("token", "rm", "ann")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_page_of_another_origin_can_neither_read_nor_act(server, web, browser):
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\n<a id=link>link</a>")

    job_id, page = server.submit("true", hold=True), browser.new_page()
    job = f"{web.url}/jobs/{job_id}"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        try:
            page.goto(f"http://127.0.0.1:{other.server_port}/")
        finally:
            other.shutdown()
    tries = """async job => {
        const outcome = request => request.then(() => "answered", () => "refused");
        const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), {name: "frame"}));
        const form = Object.assign(document.createElement("form"), {method: "post", target: "frame"});
        document.body.appendChild(form).action = `${job}/cancel`;
        await new Promise(loaded => { frame.onload = loaded; form.submit() });
        link.href = job;
        return Promise.all([
            fetch(job),
            fetch(`${job}/cancel`, {method: "POST", mode: "no-cors"}),
            fetch(`${job}/cancel`, {method: "POST", headers: {"x-batchctl-action": "1"}}),
        ].map(outcome));
    }"""
    assert page.evaluate(tries, job) == ["refused"] * 3
    assert server.state(job_id) == "QUEUED"

    page.click("#link")
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"Job {job_id}")
    page.close()
    server.cancel(job_id)
