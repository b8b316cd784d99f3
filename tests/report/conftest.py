"""``show(html)`` opens a page from a local file in Chromium."""

import pytest

from tests.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium("--disable-gpu") as launched:
        yield launched.new_context(offline=True, viewport={"width": 1200, "height": 900})


@pytest.fixture
def show(browser, tmp_path):
    """Fails the test if a page logs anything, throws, opens a dialog or asks for another file."""
    page, trouble = browser.new_page(), []
    path = tmp_path / "shown.html"
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda asked: asked.url != path.as_uri() and trouble.append(asked.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not trouble
