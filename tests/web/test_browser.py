"""The dashboard in a real browser."""

import hashlib
import http.server
import random
import re
import threading
from pathlib import Path

import pytest
import trustme
from playwright.sync_api import expect

from batchctl.data import terminal
from harness.clusters import Network, RayCluster
from harness.conditions import until
from harness.dashboard import Dashboard

PHONE = {"width": 360, "height": 700}
AT_ONCE = {"nanos": 1000}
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
    expect(page.locator("#failures")).to_contain_text("exited with code 1 in task 2 From the log of task 2: task 2")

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
    server.wait(server.submit("true", name="web-typed one"))
    server.wait(server.submit("true", name="hay"))
    page.goto(web.url)
    expect(page.locator("#connection")).to_have_text("live")
    page.keyboard.press("/")
    page.keyboard.type("WEB-TYPED")
    expect(page.locator(".jobs .name")).to_have_text(["web-typed one"])
    assert page.url.endswith("/?q=WEB-TYPED")

    server.wait(server.submit("true", name="web-typed two"))
    expect(page.locator(".jobs .name")).to_have_text(["web-typed two", "web-typed one"])
    page.keyboard.type(" t")
    expect(page.locator(".jobs .name")).to_have_text(["web-typed two"])


def test_names_labels_and_logs_stay_text_and_fit_a_phone(server, web, page):
    spec = {"name": HOSTILE + "W" * 500, "labels": {HOSTILE: HOSTILE}, "inputs": [HOSTILE] * 2}
    job = f"/jobs/{server.wait(server.submit('echo $BATCH_INPUT; exit 1', **spec)).job_id}"
    page.set_viewport_size(PHONE)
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


def test_a_reader_logs_in_sees_no_buttons_and_is_logged_out_when_the_token_is_revoked(serve, cli, page):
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


def search(page, text):
    page.get_by_label("Search the log").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".matches [data-part=lines] button")


def test_search_finds_the_text_as_it_is_shown_and_keeps_up_with_the_log(server, web, page, gate):
    first = r"test \033[32mpassed\033[0m\ntest passed?\rtest failed!\nÉchec\ntest pas"
    job_id = server.submit(f"printf '{first}'; {gate}; printf 'sed late\\nTEST PASSED last'")
    page.goto(f"{web.url}/jobs/{job_id}")
    expect(page.get_by_role("log")).to_contain_text("Échec")
    search(page, "32m")
    expect(page.get_by_role("status")).to_have_text("No line matches")
    expect(search(page, "éCHEC")).to_have_text(["Échec"])
    expect(search(page, "test pas")).to_have_text(["test passed", "test pas"])

    gate.open()
    matches = page.locator(".matches [data-part=lines] button")
    expect(matches).to_have_text(["test passed", "test passed late", "TEST PASSED last"])
    expect(page.get_by_role("status")).to_have_text("3 lines match")
    matches.first.click()
    expect(page.get_by_role("log").locator("mark")).to_have_text(["test ", "pas", "test pas", "TEST PAS"])


def test_the_server_searches_the_very_text_that_the_browser_draws(server, web, page, tmp_path):
    parts = ["ab", "cdé ", "m", "\r", "\b", "\0", "\t", "\n", "\r\n", "\x1b]0;title\x07", "\x1b(B"]
    parts += [f"\x1b[{code}" for code in ("1;31m", "0m", "K", "2K", "G", "4G", "3C", "2D", "1A", "?25l")]
    output = "".join(random.Random(0).choices(parts, k=5000)).encode() + b"\n"
    (tmp_path / "output").write_bytes(output)
    page.goto(f"{web.url}/jobs/{server.wait(server.submit(f'cat {tmp_path}/output')).job_id}")
    expect(page.locator("task-log")).to_contain_text("complete")
    assert page.get_by_role("log").text_content() == terminal.text_of(output)


@pytest.mark.parametrize("redraw", [r"\r", r"\033[2K\033[1G"])
def test_a_progress_bar_of_many_megabytes_is_one_line_and_hides_none(server, web, page, redraw):
    bar = f"seq -f \"$(printf '{redraw}')%.0f of 600000 ███\" 600000 | tr -d '\\n'"
    job_id = server.wait(server.submit(f"echo before; {bar}; printf '\\nbetween\\n'; {bar}")).job_id
    requests = []
    page.on("request", lambda request: "/log/" in request.url and requests.append(request))
    page.goto(f"{web.url}/jobs/{job_id}")
    log, whole = page.get_by_role("log"), re.compile("^before\n600000 of 600000 ███\nbetween\n600000 of 600000 ███$")
    expect(log).to_have_text(whole)
    with page.expect_response(re.compile("offset=0")):
        page.get_by_role("button", name="Start").click()
    expect(log).to_have_text(whole)
    expect(search(page, "0000 of")).to_have_text(["600000 of 600000 ███"] * 2)
    assert len(requests) < 30


def test_a_bar_that_is_drawn_with_backspaces_keeps_its_label(server, web, page, gate):
    bar = r"""printf 'Rows: '; seq 200000 | awk '{ printf "%s%s", back, $0; back = $0; gsub(/./, "\b", back) }' """
    page.goto(f"{web.url}/jobs/{server.submit(f'echo before; {bar}; echo; {gate}; {bar}')}")
    log = page.get_by_role("log")
    expect(log).to_have_text("before Rows: 200000")
    gate.open()
    expect(log).to_have_text("before Rows: 200000 Rows: 200000")
    with page.expect_response(re.compile("offset=0")):
        page.get_by_role("button", name="Start").click()
    expect(page.locator("task-log")).to_contain_text("complete")
    expect(log).to_have_text("before Rows: 200000 Rows: 200000")


def test_a_retry_leaves_the_log_that_is_being_read(server, web, page, gate):
    script = f"echo try $BATCH_TASK_RETRY_ATTEMPT; {gate}; test $BATCH_TASK_RETRY_ATTEMPT = 1"
    page.goto(f"{web.url}/jobs/{server.submit(script, retries=1, retry_delay=AT_ONCE)}")
    expect(page.get_by_role("log")).to_have_text("try 0")
    gate.open()
    expect(page.locator("#job-heading .state")).to_have_text("succeeded")
    expect(page.get_by_role("log")).to_have_text("try 0")
    page.get_by_role("link", name="Show the log of attempt 1").click()
    expect(page.get_by_role("log")).to_have_text("try 1")


def test_failures_with_one_exit_code_are_grouped_by_their_errors(server, web, page):
    script = """
        echo "Traceback (most recent call last):"
        if ((BATCH_TASK_INDEX % 4)); then echo "ValueError: bad row $RANDOM in in/$BATCH_TASK_INDEX.csv"
        else echo "KeyError: 'price'"; fi
        seq 10; echo cleaning up; exit 1
    """
    page.goto(f"{web.url}/jobs/{server.wait(server.submit(script, task_count=8)).job_id}")
    expect(page.locator(".failure")).to_contain_text(
        [
            "6 tasks exit code exited with code 1 in tasks 1, 2, 3, 5, 6, … Sample from the log of task 1: ValueError",
            "2 tasks exit code exited with code 1 in tasks 0, 4 Sample from the log of task 0: KeyError: 'price'",
        ]
    )


def test_a_stage_counts_its_failures_and_a_job_that_was_not_needed_is_no_failure(web, client, page):
    labels = {"web-stages": "1"}
    pipeline = client.submit_pipeline(
        {
            "fetch": {"run": "true", "labels": labels},
            "alert": {"run": "true", "after": ("fetch", "failed"), "labels": labels},
            "work": {"run": "exit $((BATCH_TASK_INDEX == 2))", "array": 4, "after": "fetch", "labels": labels},
        }
    )
    pipeline.wait()
    page.goto(f"{web.url}/jobs/{pipeline.job_id('alert')}/pipeline")
    expect(page.locator(".member")).to_contain_text(["succeeded", "not needed", "failed 1 of 4 tasks"])
    for tab in ("Overview", "Events"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("#job-heading")).to_have_text(re.compile(r"alert\s+not needed\s*$"))
        expect(page.locator(".failed")).to_have_count(0)
    page.goto(f"{web.url}/?label=web-stages")
    expect(page.locator(".chips a")).to_have_text(["All 3", "succeeded 1", "failed 1", "not needed 1"])
    page.locator("#chip-failed").click()
    expect(page.locator(".jobs .name")).to_have_text(["work"])


def test_a_job_names_its_retry_and_a_second_retry_leads_there(server, web, page):
    job_id = server.wait(server.submit("false", name="web-once")).job_id
    stale = page.context.new_page()
    stale.route("**/changes*", lambda route: None)  # It is never notified of the first retry.
    for tab in (page, stale):
        tab.goto(f"{web.url}/jobs/{job_id}")
    for tab in (page, stale):
        tab.get_by_role("button", name="Retry").click()
        expect(tab.locator("#facts")).to_contain_text(f"Retry ofjob {job_id}")
    retry = server.wait(server.job(job_id).retried_by).job_id
    assert page.url == stale.url == f"{web.url}/jobs/{retry}"

    page.go_back(wait_until="commit")
    expect(page.locator("#retried")).to_have_text(f"Retried by job {retry} failed")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    page.goto(f"{web.url}/?q=web-once")
    expect(page.locator(".jobs .name")).to_have_count(2)
    expect(page.locator(f"#job-{job_id}")).to_contain_text(f"retried by job {retry}")


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_a_damaged_artifact_is_not_downloaded(server, web, page, tmp_path, size):
    job_id = server.submit(f"head -c {size} /dev/zero > model", artifacts=["model"], workdir=str(tmp_path))
    server.wait(job_id)
    until(lambda: not (server.home / f"logs/{job_id}/run.log.artifacts/data").exists())
    kept = server.home / "blobs" / hashlib.sha256(bytes(size)).hexdigest()
    with open(kept, "r+b") as data:
        data.seek(size - 1)
        data.write(b"!")
    page.goto(f"{web.url}/jobs/{job_id}/artifacts")
    page.get_by_role("link", name="model", exact=True).click()
    expect(page.locator("#error")).to_contain_text("is damaged on the server")


def test_the_log_of_a_crashed_worker_is_reached_after_another_has_replaced_it(server, web, client, page):
    worker = "mkdir first && { echo no model; exit 3; }; echo loaded; echo next >&3; read -r task <&3"
    pool = client.create_pool("web-crash", run=worker, size=1)
    page.set_viewport_size(PHONE)
    page.goto(f"{web.url}/pools/web-crash")
    expect(page.locator("#workers .state")).to_have_text("idle")
    with page.expect_download() as download:
        page.locator("#crashed").get_by_role("link", name="Log").click()
    assert Path(download.value.path()).read_text() == "no model\n"
    assert re.search(r"--worker N.*\nWORKER.*\n0 .*code 3", server.cli("pool", "status", "web-crash").stdout)
    assert server.cli("pool", "logs", "web-crash", "--worker", 0).stdout == "no model\n"
    pool.delete()


def test_a_double_click_on_hold_leaves_the_job_held(server, web, page, gate):
    job_id = server.submit(gate, task_count=2, max_parallel=1)
    page.goto(f"{web.url}/jobs/{job_id}")
    box, posts = page.get_by_role("button", name="Hold").bounding_box(), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url.rpartition("/")[2]))
    # A double tap is two single clicks. The second lands as soon as the button has changed.
    page.evaluate("""() => document.addEventListener("refreshed", () => {
        const button = document.querySelector("[action$=release] button");
        if (button && !window.hasTapped) window.hasTapped = !button.click();
    })""")
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    release = page.get_by_role("button", name="Release")
    expect(release).to_be_enabled()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert (page.evaluate("window.hasTapped"), posts, server.job(job_id).held) == (True, ["hold"], True)

    release.click()
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"


def test_the_chips_count_what_the_other_filters_leave_and_back_restores_them(server, web, page):
    long_name = "ÜBERSETZUNG " + "x" * 300
    held = [server.submit("true", name=f"{long_name} {end}", hold=True) for end in ("one", "two")]
    server.wait(server.submit(f"true {'x' * 300} Übersetzung"))
    page.goto(web.url)
    chips, names, field = page.locator(".chips a"), page.locator(".jobs .name"), page.get_by_label("Search")
    field.fill("übersetzung")
    expect(chips).to_have_text(["All 3", "held 2", "succeeded 1"])
    page.locator("#chip-held").click()
    expect(names).to_have_count(2)
    field.select_text()
    page.keyboard.insert_text(f"{long_name.lower()} two")
    expect(names).to_have_text([f"{long_name} two"])

    page.go_back(wait_until="commit")
    expect(field).to_have_value("übersetzung")
    server.cancel(held[0])
    expect(chips).to_have_text(["All 3", "held 1", "succeeded 1", "cancelled 1"])
    server.cancel(held[1])


def test_new_jobs_do_not_move_a_list_that_is_scrolled_down(server, web, page):
    job_ids = [server.submit("true", name="web-scroll") for _ in range(55)]
    server.wait(job_ids[-1])
    page.goto(f"{web.url}/?q=web-scroll")
    expect(page.locator(".jobs .succeeded")).to_have_count(50)
    row = page.locator(f"#job-{job_ids[20]}")
    row.scroll_into_view_if_needed()
    before = page.evaluate("scrollY"), row.bounding_box()
    newest = [server.submit("true", name="web-scroll") for _ in range(30)][-1]
    expect(page.get_by_role("link", name="Newer jobs")).to_be_in_viewport()
    assert (page.evaluate("scrollY"), row.bounding_box()) == before

    page.get_by_role("link", name="Newer jobs").click()
    expect(page.locator(f"#job-{newest}")).to_be_in_viewport()


def test_over_tls_a_logout_ends_the_cookie_the_other_tabs_and_back(serve, page, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    tls = ("--tls-cert", "own.pem", "--tls-key", "own.pem")
    server = serve(*tls, "--require-token", "--web", "127.0.0.1:0", is_open=False)
    job_id, url = server.wait(server.submit("echo private", name="private")).job_id, Dashboard(server).url
    assert page.goto(f"{url}/login").status == 200
    page.get_by_label("Token").fill(server.new_token("ann"))
    page.keyboard.press("Enter")
    page.wait_for_url(f"{url}/")
    page.get_by_role("link", name="private").click()
    other, cookies = page.context.new_page(), page.context.cookies()
    other.goto(f"{url}/jobs/{job_id}")
    expect(other.get_by_role("log")).to_have_text("private")

    page.get_by_role("button", name="Log out").click()
    for tab in (page, other):
        expect(tab.get_by_label("Token")).to_be_visible()
    page.go_back(wait_until="commit")
    expect(page).to_have_url(f"{url}/")
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies(cookies)
    assert page.goto(url).status == 401


def test_on_a_phone_one_of_several_ray_nodes_is_found_drained_and_undrained(serve, launch):
    with Network() as network, RayCluster(network) as cluster:
        cluster.start_head()
        zones = [cluster.add_node(cpus=1, labels={"zone": zone, "kind": "spot-" * 9 + "x"}) for zone in "ab"]
        server = cluster.serve(serve)
        until(lambda: len(server.nodes()) == 3)
        with launch(under=network.enter) as browser:
            page = browser.new_page(viewport=PHONE)
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(f"{Dashboard(server).url}/nodes")
            page.get_by_label("Search").fill("ZONE=b")
            expect(page.locator("#node-filters .chips a")).to_have_text(["All", "idle 1"])
            for label, state in (("Drain", "DRAINING"), ("Undrain", "IDLE")):
                button = page.get_by_role("button", name=label, exact=True)
                assert 0 < button.bounding_box()["x"] < PHONE["width"] - button.bounding_box()["width"]
                button.click()
                expect(page.locator("#nodes .state")).to_have_text(state.lower())
                assert [now for name, now in server.node_states().items() if name.endswith(zones[1])] == [state]
        server.stop(kill=True)


def test_a_session_loads_pages_and_downloads_although_its_cookie_alone_is_refused(server, web, page):
    job_id = server.wait(server.submit("echo private")).job_id
    page.goto(f"{web.url}/login")
    page.get_by_label("Token").fill(server.new_token("web-session"))
    page.keyboard.press("Enter")
    page.wait_for_url(f"{web.url}/")

    page.goto(f"{web.url}/jobs/{job_id}")
    expect(page.get_by_role("log")).to_have_text("private")
    with page.expect_download() as clicked:
        page.get_by_role("link", name="Download").click()
    with page.expect_download() as typed:
        page.goto(f"{web.url}/jobs/{job_id}/tasks/0/log", wait_until="commit")

    assert [one.value.path().read_text() for one in (clicked, typed)] == ["private\n"] * 2
    [cookie] = page.context.cookies()
    assert web.get("/", cookie=f"{cookie['name']}={cookie['value']}").status == 401
