"""Headless Chromium, which is looked for on the PATH."""

import contextlib
import shutil

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ("--disable-quic", "--disable-background-networking")


@contextlib.contextmanager
def chromium(*flags):
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip(f"no browser: none of {', '.join(BROWSERS)} is on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=[*OFFLINE, *flags])
        with contextlib.closing(launched):
            yield launched
