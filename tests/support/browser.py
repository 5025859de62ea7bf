"""Debian's Chromium, driven by Playwright."""

import pytest

from .waiting import need

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def launch_chromium(playwright):
    program = need("chromium-headless-shell")
    # Without a GPU it would emulate one, which is slower than drawing directly.
    return playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--disable-gpu"])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = launch_chromium(playwright)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A tab in which an uncaught error or a dialog that nobody expects fails the test."""
    context = browser.new_context()
    tab, errors = context.new_page(), []
    tab.on("pageerror", errors.append)
    tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    yield tab
    context.close()
    assert errors == []
