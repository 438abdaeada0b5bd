"""The report in a real browser."""

import shutil

import numpy as np
import pytest

from benchmarks.planted import planted_rows
from fieldcut.pipeline.sequences.demo import demo_log
from tests.helpers import QUICK, SMALL_SEQUENCE, write

MARKUP = ["<script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "$a_{b$ & [bold]", "</text></svg>日本"]


@pytest.fixture(scope="module")
def open_report():
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))

        def open_report(folder):
            page, events = browser.new_context(offline=True).new_page(), []
            page.on("dialog", events.append)
            page.on("console", events.append)
            page.on("request", lambda request: request.url.endswith("report.html") or events.append(request))
            page.goto((folder / "report.html").as_uri())
            page.screenshot(path=folder / "report.png", full_page=True)
            assert not events
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield open_report
        browser.close()


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] + box["height"] < page.viewport_size["height"]


@pytest.fixture
def run(run_and_render):
    return run_and_render


def test_eight_fields_with_markup_in_their_names(run, open_report, tmp_path, capsys):
    rows, _ = planted_rows(20_000, fields=8, useful=4, seed=0)
    rows = rows.rename_columns(["label", *MARKUP, "e", "f", "g", "country"])
    rows = rows.set_column(8, "country", [np.resize(MARKUP, len(rows))])
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", "data.segments=country", f"budget.keep={MARKUP[0]}"]
    result = run("select", *keys, *QUICK, "verdict.seeds=2", "budget.fields=5", out=tmp_path / "run")
    assert MARKUP[2] in capsys.readouterr().out

    page = open_report(tmp_path / "run")
    assert page.locator("#verdict").inner_text().lower().startswith(result["verdict"]["outcome"])
    assert set(MARKUP) < set(page.locator("#fields td:first-child").all_inner_texts())
    assert MARKUP[2] in page.locator("#worth text").all_text_contents()
    assert page.locator("script, img").count() == 0
    for chart in ("curve", "worth", "gates", "calibration", "segments"):
        assert page.locator(f"#{chart} > svg").bounding_box()["height"] > 100
    legend = page.locator("#curve text").all_text_contents()
    assert {"Estimated by the search", "Retrained, test rows", "Chosen cut"} <= set(legend)
    (retrained,) = result["curve"]["retrained"]
    assert f"{retrained['estimate']:+z.4f}" in page.locator("#retrained td").all_inner_texts()
    assert retrained["delta"] == result["verdict"]["auc_delta"] and is_on_the_first_screen(page, "#dropped")


@pytest.mark.slow
def test_a_thousand_fields(run, open_report, tmp_path):
    rows, _ = planted_rows(3000, fields=1000, useful=4, seed=0)
    keys = [f"data.path={write(tmp_path / 'rows.parquet', rows)}", "data.width=4", "selection.epochs=1"]
    run("select", *keys, *QUICK, "train.epochs=1", "verdict.seeds=1", "budget.fields=20", out=tmp_path / "run")
    page = open_report(tmp_path / "run")
    assert (page.locator("#fields tr.kept").count(), page.locator("#fields tr.dropped").count()) == (20, 980)
    assert page.evaluate("document.documentElement.scrollHeight") < 6000 and is_on_the_first_screen(page, "#dropped")
    assert (tmp_path / "run/report.html").stat().st_size < 2**21


@pytest.mark.slow
def test_a_study_page_draws_each_table_and_chart(run, open_report, clicks, tmp_path):
    keys = [f"data.path={clicks}", *QUICK, "seeds=1", "selectors=[random,shark]", "counts=[2,4]", "memories=[]"]
    run("study", "study=curves,selectors", *keys, "budget.fields=4", out=tmp_path)
    page = open_report(tmp_path)
    assert page.locator("#selectors td:first-child").all_inner_texts() == ["all fields", "random", "shark"]
    assert {"random", "shark"} <= set(page.locator("#curves text").all_text_contents())
    assert all(chart.bounding_box()["height"] > 100 for chart in page.locator("figure > svg").all())


@pytest.mark.parametrize("child", ["clauses", "residual"])
def test_a_next_item_report_draws_expressions_with_markup_in_their_items(run, open_report, tmp_path, child):
    rows = demo_log(200)
    rows = rows.set_column(1, "item_id", [[f"</text><img src=x>$^{item}$" for item in rows["item_id"].to_pylist()]])
    result = run(
        "manas",
        f"data.path={write(tmp_path / 'log.parquet', rows)}",
        *SMALL_SEQUENCE,
        f"model.child={child}",
        out=tmp_path / "run",
    )
    page = open_report(tmp_path / "run")
    assert page.locator(".tree figcaption").all_inner_texts() == [
        each["text"] for each in result["expressions"]["examples"]
    ]
    assert {"AND", "OR"} & set(page.locator(".tree text").all_text_contents()) and page.locator("img").count() == 0
    assert page.locator("td:first-child").all_inner_texts()[:2] == ["full ranking", "99 negatives"]
