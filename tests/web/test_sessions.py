"""A session in a real browser, whose cookie goes to every port of the host."""

from playwright.sync_api import expect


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
