"""Opens pages in the Chromium that is on the PATH."""

import shutil
from contextlib import contextmanager

import pytest

from support.waiting import TIMEOUT_SECONDS

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_TIMEOUT_MS = 1000 * TIMEOUT_SECONDS


@contextmanager
def launch_browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS, timeout=_TIMEOUT_MS)


@contextmanager
def open_page(browser, url, width=1280):
    """Yield a page in a new browser context, and a list of its request URLs, dialogs and JavaScript errors."""
    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        page.set_default_timeout(_TIMEOUT_MS)
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: (events.append("dialog"), dialog.dismiss()))
        page.on("pageerror", lambda error: events.append(f"error: {error}"))
        page.goto(url)
        yield page, events
