"""Debian's Chromium, driven by Playwright."""

import pytest

from .waiting import need

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=need("chromium"), args=_QUIET)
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
