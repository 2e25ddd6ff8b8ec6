"""A report in headless Chromium. `check_page(path)` is the whole check, for any run's report."""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}


@dataclass
class Visit:
    page: Page
    errors: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)


@contextlib.contextmanager
def visit(path):
    """Uses `$CHROMIUM`, or the Chromium on PATH."""
    names = filter(None, [os.environ.get("CHROMIUM"), "chromium", "chromium-browser"])
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "install Chromium, or name it in CHROMIUM"
    url = Path(path).resolve().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET, timeout=120_000)
        permissions = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(viewport=DESKTOP, offline=True, permissions=permissions)
        context.set_default_timeout(120_000)
        seen = Visit(context.new_page())
        seen.page.on("console", lambda m: m.type == "error" and seen.errors.append(m.text))
        seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
        seen.page.on("request", lambda r: r.url != url and seen.requests.append(r.url))
        seen.page.goto(url)
        yield seen
        browser.close()


def check_page(path, literal=()):
    """Fails unless the page is clean and works. Each of `literal` must show as it is written.

    Returns the page's text.
    """
    with visit(path) as seen:
        page = seen.page
        _check_plots(page)
        _check_sorting(page)
        _check_copying(page)
        _check_colours(page)
        text = page.locator("body").inner_text()
        for words in literal:
            assert words in text
        assert page.locator("main img, main a, main iframe, main b").count() == 0
        page.set_viewport_size(PHONE)
        _eventually(page, "document.documentElement.scrollWidth <= innerWidth")
        assert seen.errors == []
        assert seen.requests == []
    return text


def _check_plots(page):
    plots = page.locator(".plot").all()
    assert len(plots) >= 3
    for plot in plots:
        expect(plot.locator(".trace .point").first).to_be_attached(timeout=60_000)


def _check_sorting(page):
    def column(index):
        cells = page.locator(f".sortable td:nth-child({index})[data-order]")
        return cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.order))")

    scores = column(3)
    assert len(set(scores)) > 1
    header = page.locator(".sortable th:nth-child(3) button")
    header.click()
    assert column(3) == sorted(scores)
    header.click()
    assert column(3) == sorted(scores, reverse=True)
    page.locator(".sortable th:nth-child(1) button").click()
    assert column(3) == scores


def _check_copying(page):
    page.locator("#copy").click()
    copied = _eventually(page, "navigator.clipboard.readText()")
    assert copied == page.locator("#command").text_content()
    assert "vllm serve " in copied


def _check_colours(page):
    """The plots follow the page from light to dark."""
    tick = "getComputedStyle(document.querySelector('.plot .xtick text')).fill"
    back = "getComputedStyle(document.body).backgroundColor"
    light_tick, light_back = page.evaluate(tick), page.evaluate(back)
    page.emulate_media(color_scheme="dark")
    _eventually(page, f"{tick} != '{light_tick}'")
    assert page.evaluate(back) != light_back


def _eventually(page, expression):
    """Playwright's own wait calls `eval`, which the page's content policy forbids."""
    for _ in range(300):
        if value := page.evaluate(expression):
            return value
        page.wait_for_timeout(100)
    raise AssertionError(f"never true: {expression}")
