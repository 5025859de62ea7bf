"""The dashboard in Chromium, beside real sweeps."""

import re
import sys

import pytest
from playwright.sync_api import expect

from support.dashboard import Served
from support.sweeps import run_info
from support.waiting import wait_until

expect.set_options(timeout=45_000)
TRAP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
def serve(fleet, page):
    """The page may load nothing from elsewhere, break none of its own policy, and send no Referer."""
    served, faults = [], []
    page.on(
        "console",
        lambda message: re.search("Content.Security|Trusted", message.text) and faults.append(message.text),
    )
    page.on("request", lambda request: request.url.startswith(served[0].url) or faults.append(request.url))
    page.on("request", lambda request: request.headers.get("referer") and faults.append(request.headers))

    def start(route=""):
        served.append(Served(fleet))
        page.goto(served[0].url + route)
        return served[0]

    yield start
    for each in served:
        each.close()
    assert faults == []


def names(page):
    return page.get_by_role("region", name="Cells").locator("tbody th")


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def figure(page, label):
    return page.locator(".figure", has_text=label).locator("dd")


def confirm(page, button, answer):
    page.get_by_role("button", name=button).click()
    page.locator("dialog.confirm").get_by_role("button", name=answer, exact=True).click()
    expect(page.locator("dialog.confirm")).to_have_count(0)


def painted(chart, color):
    """How many pixels of a chart have one of the theme's colours."""
    return chart.locator("canvas").evaluate(
        """(canvas, color) => {
          const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(color).slice(1), 16);
          const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          const pixels = new DataView(image.data.buffer);
          let count = 0;
          for (let at = 0; at < pixels.byteLength; at += 4) count += pixels.getUint32(at) >>> 8 === wanted;
          return count;
        }""",
        f"--{color}",
    )


def test_a_finished_run_sorts_filters_plots_and_keeps_its_view_in_the_link(fleet, trace, page, serve):
    fleet.add_local("a", slots=4)
    fleet.run("scatter", "--run", "my run", "--configs", trace.sweep(30, "[ $i != 7 ] || exit 3"), expect=1)
    serve()
    page.get_by_role("link", name="my run").click()
    expect(figure(page, "Done")).to_have_text("30 of 30")
    expect(names(page)).to_have_text([f"c{i}" for i in range(25)])
    plot, timeline = (
        page.get_by_role("img", name="square against i"),
        page.get_by_role("img", name="Cells over time"),
    )
    assert painted(plot, "series0") > 100 and painted(timeline, "ok") > 100 and painted(timeline, "failed")
    expect(page.get_by_text("Not shown: 1 failed.")).to_be_visible()
    page.get_by_role("button", name="Next").click()
    expect(names(page)).to_have_text([f"c{i}" for i in range(25, 30)])

    page.get_by_label("Condition").fill("n > 3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").last).to_contain_text("unknown name 'n'")
    page.get_by_label("Condition").fill("i >= 6 and i < 11")
    page.keyboard.press("Enter")
    for order in ("ascending", "descending"):
        page.get_by_role("button", name="square").click()
        expect(page.get_by_role("columnheader", name="square")).to_have_attribute("aria-sort", order)
    page.get_by_label("Plot", exact=True).select_option(label="time")
    for _ in range(2):
        expect(names(page)).to_have_text(["c10", "c9", "c8", "c6", "c7"])
        expect(page.get_by_role("img", name="time against i")).to_be_visible()
        page.reload()
    expect(page.get_by_label("Condition")).to_have_value("i >= 6 and i < 11")
    page.get_by_role("button", name="failed").click()
    expect(names(page)).to_have_text(["c7"])
    page.get_by_role("button", name="all").click()

    # By keyboard alone.
    page.keyboard.press("/")
    page.keyboard.type("c10")
    expect(names(page)).to_have_text(["c10"])
    for key in ("Tab", "Tab", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("log")).to_have_text('{"square": 100 }')
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_role("link", name="c10")).to_be_focused()

    body = page.locator("body")
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(14, 17, 23)")
    page.keyboard.press("t")
    page.reload()
    expect(body).to_have_css("background-color", "rgb(244, 245, 248)")

    page.set_viewport_size({"width": 360, "height": 700})
    for key, shown in (
        ("k", timeline),
        ("f", page.get_by_text("Slots", exact=True)),
        ("r", page.get_by_role("table")),
    ):
        page.keyboard.press(key)
        expect(shown).to_be_visible()
        wait_until(
            lambda: page.evaluate("() => document.documentElement.scrollWidth") == 360, "no sideways scroll"
        )


@pytest.mark.parametrize("attached", [False, True], ids=["detached", "attached"])
def test_a_running_sweep_is_watched_and_steered(fleet, trace, page, serve, attached):
    fleet.add_node("a", slots=2, gpus=["4", "5"])
    curve = """echo '{"step": 1, "loss": 9}'; echo '{"step": 2, "loss": 5.'$i'}'"""
    sweep = trace.sweep(3, f"{curve}; {trace.gate('more')}; echo it grew; {trace.gate('gate$i')}", gpus=1)
    scatter = fleet.start("scatter", "--run", "r", "--configs", sweep, *[] if attached else ["--detach"])
    trace.wait_for("start", 2)
    serve()
    node = page.get_by_role("region", name="a", exact=True)
    expect(node).to_contain_text(re.compile(r"Slots2 of 2.*GPUs2 of 2.*r / c0GPU [45].*r / c1GPU [45]"))
    node.get_by_role("link", name="c0").click()
    expect(page.get_by_role("log")).to_contain_text('"loss": 5')
    expect(page.get_by_role("dialog").get_by_role("img", name="loss by step")).to_be_visible()
    trace.open("more")
    expect(page.get_by_role("log")).to_contain_text("it grew")

    confirm(page, "Stop cell", "Cancel")
    assert fleet.run("status", "--json").json["runs"][0]["running"] == 2
    confirm(page, "Stop cell", "Stop")
    expect(page.get_by_role("dialog").locator(".state")).to_have_text("dropped")
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_text("controller attached" if attached else "detached")).to_be_visible()
    expect(row(page, "c2")).to_contain_text("running")
    wait_until(lambda: painted(page.get_by_role("region", name="Live curves"), "series0"), "a curve")
    trace.open("gate1")
    expect(row(page, "c1").locator("td")).to_contain_text(["ok", "1", "1", "a"])
    expect(figure(page, "ETA")).to_have_text(re.compile(r"\d"))

    confirm(page, "Stop run", "Stop")
    expect(page.locator(".title .state")).to_have_text("stopped")
    scatter.finish(1 if attached else 0)
    if attached:
        return
    trace.open("gate0"), trace.open("gate2")
    confirm(page, "Resume run", "Resume")
    expect(page.locator(".title .state")).to_have_text("finished")
    assert trace.starts() == {0: 1, 1: 1, 2: 2}
    row(page, "c0").click()
    confirm(page, "Resume cell", "Resume")
    expect(page.get_by_role("dialog").locator(".state")).to_have_text("ok")
    wait_until(lambda: run_info(fleet, "r")["finished"])
    trace.assert_complete(3, "r")


def test_names_parameters_logs_and_files_never_run_as_script(fleet, page, serve):
    fleet.add_local("a")
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="30" onload="alert(3)">'
    svg += "<script>alert(4)</script></svg>"
    files = {"<b onclick=alert(5)>.svg": svg, "page.html": TRAP}
    fleet.write(
        "cell.py",
        "import json, pathlib, sys\n"
        f"for name, text in {files}.items(): pathlib.Path(sys.argv[1], name).write_text(text)\n"
        f"for n in (1, 2): print(json.dumps({{sys.argv[2]: n, 'text': sys.argv[2], 'nan': float('nan')}}))",
    )
    fleet.write(
        "s.yaml",
        {"command": [sys.executable, "cell.py", "{out}", "{p}"], "cells": [{"p": TRAP}], "name": "c"},
    )
    fleet.run("scatter", "--run", "r", "--configs", "s.yaml")
    served = serve("#run?run=r")
    expect(row(page, "c").locator("td")).to_contain_text(["ok", TRAP, "2", TRAP, "NaN"])
    page.get_by_role("img", name=f"{TRAP} against p").hover()
    row(page, "c").get_by_role("link").click()
    expect(page.get_by_role("log")).to_contain_text(TRAP)
    image = page.get_by_role("img", name="<b onclick=alert(5)>.svg")
    image.scroll_into_view_if_needed()
    expect(image).to_have_js_property("naturalWidth", 40)
    assert page.locator("main script, main b, main img[src=x]").count() == 0
    for name in files:
        with page.expect_download(), pytest.raises(Exception, match=r"Download is starting|ERR_ABORTED"):
            page.goto(served.origin + served.prefix + f"api/file?run=r&path=cells/c/{name}")
    page.goto(f"{served.url}#run?run={TRAP}")
    expect(page.get_by_role("alert")).to_contain_text(f"There is no run '{TRAP}'")


def test_it_says_what_is_empty_loading_stale_or_lost(fleet, trace, page, serve):
    server = fleet.add_node("a", slots=1)
    fleet.add_node("b").stop()
    held = []
    page.route("**/api/fleet?*", lambda route: held.append(route), times=1)
    served = serve()
    expect(page.get_by_role("status", name="Loading")).to_be_visible()
    wait_until(lambda: page.title() and held)[0].continue_()
    expect(page.get_by_text("No runs yet")).to_be_visible()
    a, b = (page.get_by_role("region", name=alias, exact=True) for alias in "ab")
    expect(b).to_contain_text(re.compile("unreachable.*refused"))
    expect(a.locator(".state")).to_have_text("up")

    fleet.run("scatter", "--detach", "--nodes", "a", "--run", "r", "--configs", trace.sweep(1, trace.gate()))
    expect(a).to_contain_text("r / c0")
    server.stop()
    expect(a).to_contain_text(re.compile(r"Its data is stale: it last answered .* ago.*Slots1 of 1"))
    page.get_by_role("link", name="r", exact=True).click()
    expect(page.get_by_role("status").filter(has_text="a Its data is stale")).to_be_visible()
    expect(row(page, "c0")).to_contain_text("stale")
    server.start()
    expect(row(page, "c0")).not_to_contain_text("stale")
    trace.open()
    expect(page.locator(".title .state")).to_have_text("finished")

    served.close()
    expect(page.get_by_role("alert")).to_contain_text("The dashboard does not answer")
    expect(names(page)).to_have_text(["c0"])
