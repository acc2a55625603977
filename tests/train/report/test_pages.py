"""The HTML reports, as Chromium lays them out."""

import json
import shutil

from tests.support.browser import NAME_WITH_MARKUP, assert_page_fits
from tests.support.commands import run_zsl
from zsl_runtime import Predictor, evaluate
from zsl_train.report import write_evaluation


def open_and_check_page(browser, path):
    """Return the page, after checking that it fits two viewports and loads no other resource."""
    page = browser.new_page()
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert_page_fits(page)
    assert [url for url in requested_urls if not url.startswith("data:")] == [path.as_uri()]
    return page


def test_evaluation_report_shows_metrics_and_escapes_names(browser, photo_directory, tmp_path):
    predictor = Predictor(photo_directory / "model.zsl")
    predictor.remove_classes("colour 001")
    predictor.add_class(NAME_WITH_MARKUP, {"red": 0, "green": 0, "blue": 0.5})
    directory = shutil.copytree(photo_directory / "test", tmp_path / "test")
    for name in ("colour 000", "colour 001"):
        shutil.copytree(directory / name, directory / NAME_WITH_MARKUP, dirs_exist_ok=True)
    evaluation = evaluate(predictor, directory)
    write_evaluation(evaluation, tmp_path / "report.html")
    page = open_and_check_page(browser, tmp_path / "report.html")
    assert page.inner_text("#h") == f"{evaluation.to_dict()['h']:.1f}"
    assert page.title() == "Evaluation"
    assert NAME_WITH_MARKUP in page.inner_text("#classes")
    assert page.locator("figure").count() == 4
    assert page.locator(".strip img").count() > 0
    assert str(tmp_path) not in page.content()


def test_comparison_report_matches_json_output(browser, table_directory, tmp_path):
    report_path = tmp_path / "report.html"
    inputs = [table_directory / "samples.csv", "--classes", table_directory / "classes.csv"]
    options = ["--method", "ridge,fdat", "--set", "rule=hard", "--json", "--report", report_path]
    rows = json.loads(run_zsl("compare", *inputs, *options).stdout)
    assert [row["method"] for row in rows] == ["ridge", "fdat"]
    expected_keys = {"zsl", "unseen", "seen", "h", "ausuc", "hubness", "fit_seconds", "bundle_mb"}
    assert expected_keys <= set(rows[0])
    page = open_and_check_page(browser, report_path)
    assert f"{rows[0]['h']:.1f}" in page.inner_text("#methods")
