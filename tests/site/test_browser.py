import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from tests.site.project_copy import MARKUP


@pytest.fixture(scope="module")
def browser():
    names = ["chromium", "chromium-browser", "google-chrome"]
    executable = next(filter(None, map(shutil.which, names)), None)
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module")
def home(built):
    """The site's address, under a sub-path as on GitHub Pages."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=built.site.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{built.site.name}/"
        server.shutdown()


@pytest.fixture
def tab(browser, home):
    """A phone's tab. A request that leaves the site is stopped, and noted in `faults`."""
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.faults = []

    def stop(route):
        page.faults.append(f"requested {route.request.url}")
        route.abort()

    page.context.route(lambda url: not url.startswith(home), stop)
    page.on("pageerror", lambda error: page.faults.append(error.message))
    page.on("console", lambda line: line.type == "error" and page.faults.append(line.text))
    yield page
    page.close()


def test_every_page_stays_on_its_host_and_fits_a_phone(tab, home, built):
    pages = {path.relative_to(built.site).as_posix() for path in built.site.rglob("*.html")}
    assert len(pages) > 3
    # The error page needs the address that the site is published at.
    for page in sorted(pages - {"404.html"}):
        tab.goto(home + page, wait_until="networkidle")
        assert tab.faults == [], page
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375, page
        for link in tab.eval_on_selector_all("figcaption a", "all => all.map(a => a.href)"):
            assert "samples_per_sec" in tab.request.get(link).text()


def test_search_works_without_another_host(tab, home):
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto(home, wait_until="networkidle")
    tab.get_by_role("textbox", name="Search").press_sequentially("spreadsheet")
    first_hit = tab.locator(".md-search-result__link").first
    assert "manual/results" in first_hit.get_attribute("href")
    assert tab.faults == []


def test_chart_text_takes_the_colour_of_each_theme(tab, home):
    colours = set()
    for scheme in "light", "dark":
        tab.emulate_media(color_scheme=scheme)
        tab.goto(f"{home}feeding.html")
        fills = tab.eval_on_selector_all(
            ".kmgpu-chart text", "all => all.map(text => getComputedStyle(text).fill)"
        )
        colour = tab.eval_on_selector("article", "article => getComputedStyle(article).color")
        assert set(fills) == {colour}
        colours.add(colour)
        tab.evaluate("localStorage.clear()")
    assert len(colours) == 2


def test_markup_in_a_result_is_shown_not_run(tab, home):
    tab.goto(f"{home}machines.html")
    assert tab.locator("td.failed").text_content() == f"out of memory: {MARKUP}"
    assert tab.locator(".kmgpu-facts dd").last.text_content() == MARKUP
    assert tab.locator("article img").count() == 0
