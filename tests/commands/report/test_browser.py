import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from helpers import H100, ROOT, entries, write_manifest
from in_process import run
from stored_winners import store_winner

from autotune.store.winners import Winners

api = pytest.importorskip("playwright.sync_api")
expect = api.expect

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
POINTS = ".role-mark.mark-symbol path"
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def visit():
    """Gives a page at a file's address. It must raise no error, and load nothing else."""

    @contextmanager
    def visiting(path, fragment="", width=1366):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        requests, problems = set(), []
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(path.as_uri() + fragment)
        yield page
        assert (requests, problems, page.locator("img").count()) == ({path.as_uri()}, [], 0)
        page.close()

    expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
        yield visiting


def names(page):
    return page.locator(".workload > summary b")


def test_the_report_works_offline_on_a_laptop_and_a_phone(project, visit):
    path = Winners(project.cache).path(project.built.workload, H100)
    winner = json.loads(path.read_text())
    launch = {"registers": 40, "spill_bytes": 0, "shared_bytes": 2048, "blocks": None, "threads": 128}
    winner["finalists"][0]["launches"] = [launch, launch | {"registers": 255, "spill_bytes": 96}]
    path.write_text(json.dumps(winner | {"search": winner["search"] | {"check": "agrees with the other configs"}}))
    project.report(project.manifest, "--bench", project.bench)
    with visit(project.page) as page:
        expect(page.locator(f"#bandwidth {POINTS}")).to_have_count(24)
        expect(page.locator("#notices")).to_contain_text("Stale: 1 winner")
        page.hover(f"#roofline {POINTS}")
        expect(page.locator("#vg-tooltip-element")).to_contain_text(project.markup)
        page.click(f"#roofline {POINTS}")
        opened = page.locator(".workload[open]")
        expect(opened.locator(f".progress {POINTS}")).to_have_count(6)
        for part in ("summary.row", ".source", ".fold:last-child .message"):
            expect(opened.locator(part)).to_contain_text(project.markup)
        assert [row.locator("th, td").all_inner_texts() for row in opened.locator(".times tr").all()[:3]] == [
            ["median time", "benchmark", "finals of tuning\n2026-01-02"],
            ["the winner\n95% interval", "4.000\xa0µs", "10.00\xa0µs\n9.900 to 10.10"],
            ["eager PyTorch", "8.000\xa0µs", "30.00\xa0µs"],
        ]
        expect(opened.locator(".resources")).to_have_text(
            "The most in any of 2 launches: 255 registers, 96 B spilled, 2,048 B shared, 128 threads"
        )
        expect(opened).to_contain_text("It agrees with the other configs.")
        expect(opened).not_to_contain_text("matches the reference")

        page.reload()  # the label is in the address now
        page.set_viewport_size({"width": 360, "height": 700})
        expect(page.locator("#bandwidth svg[width^='3']")).to_be_visible()
        expect(opened.locator("summary.row")).to_contain_text(project.markup)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_address_holds_what_the_reader_chose(project, visit):
    project.report(project.manifest)
    with visit(project.page) as page:
        opened, slower = page.locator(".workload[open]"), ["3200-float32", "3072-float32", "2944-float32"]
        expect(page.locator("#slower")).to_have_text("Slower than eager PyTorch33 by more than 2%")
        page.press("#slower", "Enter")
        page.locator(".workload > summary").nth(1).press("Enter")
        page.wait_for_url("**open=scaled_sine/3072-float32")
        sent = page.url
        page.type("#search", "29")
        expect(names(page)).to_have_text(slower[2:])
        page.go_back()
        page.reload()
        expect(names(page)).to_have_text(slower)
        expect(opened).to_contain_text("PyTorch measured 8.50 µs, and the best config 10.00 µs")
        expect(page.locator("#order :checked")).to_have_text("Least speed-up over eager PyTorch first")
        page.evaluate("history.go(-2)")
        expect(names(page)).to_have_count(20)
        expect(page.locator("#only")).to_have_value("")
        page.go_forward()
        expect(page.locator("#only :checked")).to_have_text("Slower than eager PyTorch (3)")
        expect(opened).to_have_count(0)

        page.select_option("#device", index=1)
        expect(page.locator("h1")).to_contain_text("A100")
        expect(page.locator("#notices")).to_contain_text("No workload matches")
        page.goto(sent)
        expect(opened.locator("summary.row")).to_be_focused()
        expect(page.locator("h1")).to_contain_text("H100")

        page.goto(f"{project.page.as_uri()}#op=<img src=x>&order=constructor&page=9&%=%&open=scaled_sine/3200-float32")
        lacking = "no part “%”, and no op “<img src=x>”, and no order “constructor”, and no page “9”."
        expect(page.locator("#notices")).to_contain_text(lacking)
        expect(page.locator(".pager").first).to_contain_text("21\N{EN DASH}25 of 25")
        expect(opened.locator("summary b")).to_have_text("3200-float32")
        page.get_by_role("button", name="Previous").first.press("Enter")
        expect(page.locator(":focus")).to_have_text("Previous")
        expect(page.locator("#notices")).not_to_contain_text("address")


def test_each_time_of_a_range_says_at_which_size_it_was_taken(tmp_path, cache, visit):
    (entry,) = entries(write_manifest(tmp_path, "row_sums", {"x_shape": [128, 8]}, imports=["toy_ops.py"]))
    entry, default = replace(entry, workload=entry.workload.ranged()), {"chunk": 16}
    store_winner(cache, entry, H100, {"chunk": 4}, trials=[(default, "ok", 14.5)], torch_us=11, torch_between_us=6)
    (path,) = cache.glob("winners/*/*/*.json")
    winner = json.loads(path.read_text())
    other = {"config": default, "time_us": 9, "interval_us": [8.9, 9.1], "between_us": 20}
    finalists = [winner["finalists"][0] | {"between_us": 8}, other]
    path.write_text(json.dumps(winner | {"finalists": finalists, "default_us": 9}))
    assert [each["between_us"] for each in run("show", "--json").workloads[0]["finalists"]] == [8, 20]
    run("report", "-o", tmp_path / "r.html")
    with visit(tmp_path / "r.html", width=390) as page:
        page.click(".workload > summary")
        opened = page.locator(".workload[open]")
        expect(opened.locator(".times tr > :last-child")).to_have_text(
            ["mid-range2026-01-02rows=95", "8.000 µs", "6.000 µs", "20.00 µs"]
        )
        expect(opened.locator(".finalist > :last-child > :last-child")).to_have_text(
            ["mid-range 8.000", "mid-range 20.00"]
        )
        expect(opened).to_contain_text("8.50 µs, and the best config 9.00 µs, on the mean of the two sizes.")
        expect(opened).to_contain_text("passed, in 14.50 µs as the mean of its times at rows=128 and at rows=95.")
        expect(opened).to_contain_text("The winner had no trial here")
        expect(opened.locator(".why, .progress")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_shipped_winners_explain_themselves_on_a_phone(tmp_path, visit, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SHIPPED_WINNERS", "1")
    ops = [word for op in ("abs", "atan", "batch_norm", "mm") for word in ("--op", op)]
    run("report", *ops, "--bench", ROOT / "docs/results/h100.json", "-o", tmp_path / "r.html")
    with visit(tmp_path / "r.html", "#order=worst-compile", width=390) as page:
        expect(page.locator("#roofline-legend span")).to_have_text(["batch_norm", "matmul", "pointwise"])
        fills = {each.get_attribute("fill") for each in page.locator(f"#roofline {POINTS}[aria-label*='op: a']").all()}
        assert len(fills) == 1
        gains = [float(text[:-1]) for text in page.locator(".gain.ranked > :last-child").all_inner_texts()]
        assert (len(gains), gains) == (20, sorted(gains, key=lambda gain: round(gain, 2)))

        page.select_option("#op", "family:pointwise")
        expect(page.locator("#roofline-legend span")).to_have_text(["abs", "atan"])
        page.click(".workload > summary")
        opened = page.locator(".workload[open]")
        expect(opened).to_contain_text("This winner was shipped. It took 8 trials.")
        expect(opened).to_contain_text("Its trials are not in this cache.")
        expect(opened.locator("h3")).to_have_text(["Winner", "Finalists", "Trials", "Generated source"])
        configs = opened.locator(".finalist > :first-child").all()
        assert len({" ".join(each.locator("code").all_inner_texts()) for each in configs}) == len(configs) > 1
        assert all(each.evaluate("box => box.scrollWidth <= box.clientWidth") for each in configs)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
