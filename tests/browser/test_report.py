"""A sweep's report, as a browser shows it."""


def test_the_report_has_plots_and_a_table_that_sorts_without_a_script(fleet, page):
    fleet.add_local("a", slots=2)
    cells = [{"n": n, "loss": loss} for n, loss in [(1, 10), (2, "null"), (3, 9), (4, -2.5)]]
    fleet.write("s.yaml", {"command": ["echo", '{"score": {loss}}'], "cells": cells, "name": "c{n}"})
    fleet.run("scatter", "--configs", "s.yaml")
    path = fleet.run("report", "--by", "n", "--json").json["report"]
    page.goto(f"file://{path}")
    assert page.locator("script").count() == 0
    assert page.get_by_role("img", name="score by n").bounding_box()["height"] > 200

    def shown():
        cells = page.locator("#sorting tbody td:first-child").all()
        return [cell.inner_text() for cell in sorted(cells, key=lambda cell: cell.bounding_box()["y"])]

    assert shown() == ["c1", "c2", "c3", "c4"]
    header = page.locator("#sorting label:visible", has_text="score")
    header.click()
    assert shown() == ["c4", "c3", "c1", "c2"]
    header.click()
    assert shown() == ["c1", "c3", "c4", "c2"]
