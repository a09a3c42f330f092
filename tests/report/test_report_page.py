"""The page, in Chromium, with no network."""

import re
from pathlib import Path

import pytest
from ci_logs import SEGFAULT, call, log
from msgspec import structs
from report_history import FIRST_BAD, HEAP, PROJECT, RACE, RARE, REGRESSION, commit, crash, reading
from report_readers import chromium

from crashsite.store import open_store


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    pages, problems = [], []

    def open_page(*arguments, at="", **options):
        call("report", *arguments, "--html", "page.html")
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(20_000)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: problems.append(what))
        page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))
        page.goto(Path("page.html").absolute().as_uri() + at)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def listed(page):
    return page.eval_on_selector_all("#groups a", "all => all.map(a => a.hash.slice(1))")


def shows(page, found):
    page.locator("h2", has_text=found.signature.partition(": ")[2]).wait_for()
    return True


def test_what_it_shows(visit, store):
    page = visit("--store", store)
    assert listed(page) == [each.group for each in (REGRESSION, RACE, HEAP, RARE)]
    assert "738 of 756 jobs scanned; 18 missing (18 expired)" in page.inner_text("header")
    good, bad = commit(FIRST_BAD - 1), commit(FIRST_BAD)
    assert page.locator(".mark").all_inner_texts() == [
        f"last good {good[:7]}",
        f"first bad {bad[:7]}",
    ]
    first = page.locator(".bars:not(.jobs) i:not([title*=': 0 crashes'])").first.bounding_box()
    assert abs(page.locator(".mark.bad").bounding_box()["x"] - first["x"]) < first["width"]
    assert (
        page.get_by_role("link", name="compare").get_attribute("href")
        == f"{PROJECT}/compare/{good}...{bad}"
    )

    assert page.locator(".grid tbody th").all_inner_texts() == ["linux", "macos", "windows"]
    assert page.locator(".grid small").all_inner_texts() == ["0 of 82"] * 6 + ["30 of 82"] * 3
    page.get_by_label("Columns").select_option(label="nothing")
    assert page.locator(".grid small").all_inner_texts() == ["0 of 246", "0 of 246", "90 of 246"]

    assert "split_edge" in page.inner_text(".frames") and "_PyEval" not in page.inner_text("main")
    page.get_by_text("41 more frames").click()
    assert "_PyEval" in page.inner_text("main")
    page.get_by_role("button", name="Show more").click()
    assert page.locator(f".occurrences a[href^='{PROJECT}/actions/runs/']").count() == 90


def test_search_and_links_by_keyboard(visit, store):
    page = visit("--store", store, at=f"#{RARE.group}")
    assert shows(page, RARE)
    page.keyboard.press("/")
    page.keyboard.type("TEST_CACHE 3.14t")
    assert listed(page) == [RACE.group, HEAP.group]
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert shows(page, HEAP) and page.url.endswith(f"#{HEAP.group}")
    assert page.evaluate("document.activeElement.tagName") == "H2"
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.hash") == f"#{HEAP.group}"
    page.locator("main").get_by_role("link", name=RACE.signature).press("Enter")
    assert shows(page, RACE)
    page.go_back()
    assert shows(page, HEAP)
    page.click(f"#groups a[href='#{RACE.group}']")
    assert shows(page, RACE)
    page.fill("#search", "no such thing")
    assert page.get_by_role("status").inner_text() == "0 of 4 groups match."


def luminance(colour):
    channels = [int(x) / 255 for x in re.findall(r"\d+", colour)[:3]]
    linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels]
    return sum(x * weight for x, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_in_light_and_dark(visit, store, scheme):
    page = visit("--store", store, color_scheme=scheme, viewport={"width": 360, "height": 700})
    assert not page.is_visible("main")
    page.click("#groups a")
    page.locator("nav").wait_for(state="hidden")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    ground = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (ground < 0.5) == (scheme == "dark")
    for colour in set(
        page.eval_on_selector_all("main *", "all => all.map(x => getComputedStyle(x).color)")
    ):
        dark, light = sorted((ground, luminance(colour)))
        assert (light + 0.05) / (dark + 0.05) >= 4.5
    page.click(".back")
    page.locator("nav").wait_for()


def test_text_stays_text(visit):
    text = "</script><script>alert(1)</script><!-- <img src=x onerror=alert(2)> \"' $data ${x} &lt;"
    found = crash(text, f"t.py::t[{text}]", module=text, message=text)
    with open_store(create=True) as store:
        for run, url in enumerate(("javascript:alert(3)", "data:text/html,x", "/a/job.log")):
            job = reading(run, "linux", "3.12", [found], [])
            job.job = structs.replace(job.job, name=text, branch=text, url=url, project=url)
            job.traits = [("os", f"{text}{run}")]
            store.add([job])
    page = visit()
    assert page.inner_text("main pre") == text
    assert page.locator(".grid tbody th").first.inner_text() == f"{text}0"
    assert page.locator("img, a:not([href^='#'])").count() == 0
    assert page.locator("script").count() == 2


def test_a_log_and_an_empty_store(visit):
    Path("job.log").write_bytes(log(SEGFAULT))
    assert visit("job.log").inner_text("h2") == "test_io.py:test_read"
    with open_store(create=True):
        assert "crashsite sweep" in visit().inner_text("main")
