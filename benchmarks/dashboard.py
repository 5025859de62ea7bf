"""How soon a large run's page is usable, and what an open page costs a sweep. Both use real Chromium."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from support.browser import launch_chromium
from support.dashboard import Served
from support.fleet import Fleet
from support.waiting import wait_until

from .measure import Entry, Scoreboard
from .rig import Rig

_CELLS = int(os.environ.get("DASHBOARD_CELLS", 100_000))


class _LoopbackRig(Rig):
    """Its nodes are sshd servers on loopback, so that the browser can reach the controller's page."""

    def __init__(self, folder: Path) -> None:
        Fleet.__init__(self, folder)
        self.configure(ssh={"persist": 600})


@contextlib.contextmanager
def _fleet_and_page() -> Iterator[tuple[Rig, Page]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(_LoopbackRig(Path(folder))) as fleet,
        sync_playwright() as playwright,
        contextlib.closing(launch_chromium(playwright)) as browser,
    ):
        fleet.grow(4, slots=2)
        grid = {"n": {"range": _CELLS // 1000}, "method": ["a", "b", "c", "d"], "trial": {"range": 250}}
        fleet.write(
            "sweep.yaml", {"command": """echo '{"loss": {n}.{trial}, "draw": {seed}}'""", "grid": grid}
        )
        expect.set_options(timeout=120_000)
        yield fleet, browser.new_page(viewport={"width": 1440, "height": 1200})


def large_run(board: Scoreboard) -> None:
    with _fleet_and_page() as (fleet, page):
        _slowdown(board, fleet, page)
        _first_view(board, fleet, page)


def _slowdown(board: Scoreboard, fleet: Rig, page: Page) -> None:
    served: list[Served] = []

    def sweep() -> None:
        fleet.fabfleet("scatter", "--run", "large", "--configs", "sweep.yaml")

    def open_page() -> None:
        fleet.start_afresh()
        served.append(Served(fleet))
        page.goto(served[0].url + "#run?run=large")
        expect(page.get_by_text("There is no run")).to_be_visible()

    def close_page() -> None:
        # It was not reloaded, so it has followed the sweep by itself.
        expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", str(_CELLS))
        page.goto("about:blank")
        served.pop().close()
        fleet.assert_all_ok(_CELLS)

    entries = {
        "no dashboard": Entry(sweep, fleet.start_afresh, lambda: fleet.assert_all_ok(_CELLS)),
        "the run's page is open": Entry(sweep, open_page, close_page),
    }
    alone, watched = board.race(f"A sweep of {_CELLS:,} short cells, 4 nodes × 2 slots", entries).values()
    board.at_most("An open page slows a sweep by, %", 100 * (watched / alone - 1), 5)


def _first_view(board: Scoreboard, fleet: Rig, page: Page) -> None:
    """Each time the server is new, and has read nothing of the run."""
    samples: dict[str, list[float]] = {
        "counts and table": [],
        "also every chart": [],
        "then sorted by a result": [],
    }
    usable, whole, sorting = samples.values()
    for _ in range(board.runs):
        with contextlib.closing(Served(fleet)) as served:
            wait_until(lambda: served.send(served.prefix).status == 200)
            began = time.perf_counter()
            page.goto(served.url + "#run?run=large", wait_until="commit")
            page.wait_for_function("() => document.querySelectorAll('tbody tr').length > 0")
            usable.append(time.perf_counter() - began)
            page.wait_for_function(
                "() => !document.querySelector('.loading') && document.querySelector('canvas')"
            )
            whole.append(time.perf_counter() - began)
            expect(page.get_by_text(f"of {_CELLS:,}")).to_have_count(2)
            expect(page.locator("canvas")).to_have_count(2)
            least = min(fleet.rows(), key=lambda row: row["result"]["draw"])["name"]
            began = time.perf_counter()
            page.get_by_role("button", name="draw").click()
            page.wait_for_function(
                "name => document.querySelector('tbody th').textContent === name", arg=least
            )
            sorting.append(time.perf_counter() - began)
            page.goto("about:blank")
    medians = board.show(f"Opening the page of a run with {_CELLS:,} cells", samples, "s")
    board.at_most("A large run's page is usable after, s", medians["counts and table"], 2)
