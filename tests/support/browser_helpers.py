"""Browser helpers that fail a test on any page error, CSP violation or request to another host."""

import csv
import io
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.datasets import require_program

VIEWPORT_WIDTHS = (390, 1280)
# Finds pairs of overlapping labels in a chart, and labels that overflow it or lie under its toolbar.
_FIND_OVERLAPS_JS = """charts => charts.flatMap(chart => {
    const frame = chart.getBoundingClientRect();
    const texts = [...chart.querySelectorAll("svg text")]
        .filter(node => node.textContent.trim() && getComputedStyle(node).visibility !== "hidden")
        .map(node => [node.textContent, node.getBoundingClientRect()]).filter(([, box]) => box.width);
    const overlap = (a, b) => Math.min(
        Math.min(a.right, b.right) - Math.max(a.left, b.left), Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top));
    const toolbar = chart.querySelector(".modebar").getBoundingClientRect();
    const intersects = (a, b) => overlap(a, b) > 0;
    return texts.flatMap(([text, box], i) => [
        ...(box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 1
            || box.bottom > frame.bottom + 1 ? [[chart.ariaLabel, text, "is clipped"]] : []),
        ...(intersects(box, toolbar) ? [[chart.ariaLabel, text, "is under the toolbar"]] : []),
        ...texts.slice(0, i).filter(([, other]) => overlap(box, other) > 3)
            .map(([other]) => [chart.ariaLabel, text, other]),
    ]);
})"""


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        bundled = playwright.chromium.executable_path
        path = bundled if Path(bundled).exists() else require_program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@contextmanager
def open_monitored_page(browser, url):
    context = browser.new_context(base_url=url, viewport={"width": 1280, "height": 900})
    context.set_default_timeout(120_000)
    page, errors = context.new_page(), []

    def on_console(message):
        # Chromium also logs 4xx responses, which tests assert separately.
        if message.type in ("error", "warning") and "responded with a status of 4" not in message.text:
            errors.append(message.text)

    page.on("console", on_console)
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("request", lambda request: request.url.startswith((url, "data:", "blob:")) or errors.append(request.url))
    yield page
    context.close()
    assert errors == [], errors


def wait_for_charts(page):
    """Wait until all charts are rendered, and return the page's text."""
    page.wait_for_load_state()
    page.locator(".chart:not([data-drawn])").last.wait_for(state="detached")
    return page.inner_text("body")


def visit_page(page, path, width=1280):
    """Open a page, assert that nothing overflows or overlaps, and return its text."""
    page.set_viewport_size({"width": width, "height": 900})
    assert page.goto(path).status == 200
    text = wait_for_charts(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    overlaps = page.locator(".chart").evaluate_all(_FIND_OVERLAPS_JS)
    assert overlaps == [], overlaps
    return text


def sign_in(page, token):
    page.goto("/sign-in")
    page.fill("#token", token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def find_table(page, title):
    return page.locator("figure.table", has=page.get_by_role("heading", name=title, exact=True))


def get_stat(page, name):
    """Return the value and the detail of a key statistic."""
    return page.locator(".stats > div", has=page.locator("dt", has_text=name)).locator("dd").all_inner_texts()


def click_and_wait(page, locator):
    """Click a control that navigates, and return the new page's text."""
    with page.expect_navigation():
        locator.click()
    return wait_for_charts(page)


def download_records(page, title):
    """Download a table, and return its rows by their first cell, each as a dict by heading."""
    headings, rows = download_table(find_table(page, title))
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def get_displayed_rows(figure):
    return figure.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def download_table(figure):
    """Download a table's CSV, and return its headings and rows."""
    with figure.page.expect_download() as download:
        figure.locator(".download").click()
    headings, *rows = csv.reader(io.StringIO(Path(download.value.path()).read_text("utf-8-sig")))
    return headings, rows
