import shutil

import pytest

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
def test_the_report_works_offline_on_a_laptop_and_a_phone(project):
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=30_000)
    project.report(project.manifest, "--bench", project.bench)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
        page = browser.new_page(viewport={"width": 1366, "height": 800}, offline=True)
        requests, problems = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(project.page.as_uri())
        api.expect(page.locator("#roofline .role-mark.mark-symbol path")).to_have_count(1)
        api.expect(page.locator("#bandwidth .role-mark.mark-symbol path")).to_have_count(24)
        api.expect(page.locator("#notices")).to_contain_text("Stale: 1 winner")

        bar = page.locator("#speedups .mark-rect path").first
        bar.hover()
        api.expect(page.locator("#vg-tooltip-element")).to_contain_text(project.markup)
        bar.click()
        opened = page.locator(".workload[open]")
        api.expect(opened.locator(".progress .role-mark.mark-symbol path")).to_have_count(6)
        api.expect(opened.locator(".finalists")).to_contain_text("block=32 laps=1")
        for part in ("summary.row", ".source", ".fold:last-child .message"):
            api.expect(opened.locator(part)).to_contain_text(project.markup)
        assert page.locator("img").count() == 0

        page.set_viewport_size({"width": 360, "height": 700})
        api.expect(page.locator("#speedups svg[width^='3']")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_role("button", name="Next").first.click()
        api.expect(page.locator(".workload")).to_have_count(5)
        page.fill("#search", "384-")
        api.expect(page.locator(".workload")).to_have_count(1)
        page.click(".workload > summary")
        api.expect(opened).to_contain_text("crash: 1 config crashed")
        page.select_option("#device", index=1)
        api.expect(page.locator("h1")).to_contain_text("A100")
        assert (requests, problems) == ([project.page.as_uri()], [])
