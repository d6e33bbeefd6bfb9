"""The report as people see it: in a real browser, served by a real MLflow."""

import re

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from mlflow_doctor.tracking.demo import save_view
from tests.collect.fits.tables import churn, log_model, train
from tests.curves import changed, falling, flat
from tests.support import cli, require_program
from tests.tracking.helpers import log_curve

HOSTILE = "<img src=x onerror=alert(1)> [b]"
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    # The MLflow UI calls its makers' hosts. No name but loopback resolves here.
    arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    path = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@pytest.fixture(scope="module")
def run(server):
    client = MlflowClient(server.url)
    run = client.create_run(client.create_experiment("browser"), run_name=HOSTILE)
    client.log_param(run.info.run_id, "note", HOSTILE)
    log_curve(client, run.info.run_id, changed(np.full(300, 1e-3), slice(200, None), 0.1).tolist(), "lr")
    log_curve(client, run.info.run_id, changed(falling(300), slice(200, None), flat(6, 100)).tolist())
    client.set_terminated(run.info.run_id)
    return run


def test_from_the_runs_page_to_the_plot(browser, server, run):
    page = browser.new_page(viewport={"width": 1500, "height": 1000})
    page.context.route(re.compile("/assistant/|telemetry"), lambda route: route.abort())  # these look beyond our server
    page.goto(f"{server.url}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}")
    expect(page.get_by_text("doctor.status").first).to_be_visible()
    expect(page.get_by_text("The learning rate jumped from 0.001 to 0.1. Keep the rate").first).to_be_visible()
    expect(page.get_by_text("mlflow-doctor:begin")).to_have_count(0)
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="open the full report").click()
    report = opened.value.frame_locator("main iframe")
    expect(report.locator("h1")).to_have_text("The learning rate jumped from 0.001 to 0.1")
    expect(report.locator(".card .mark span").first).to_have_text("step 200")
    assert report.locator(".card figure path").first.bounding_box()["width"] > 250
    page.context.close()


def test_the_link_to_the_runs_shows_our_columns(browser, server, run):
    page = browser.new_page(viewport={"width": 1500, "height": 1000})
    page.context.route(re.compile("/assistant/|telemetry"), lambda route: route.abort())
    page.goto(f"{server.url}/{save_view(server.url, run.info.experiment_id)}")
    expect(page.get_by_role("columnheader", name="doctor.summary").first).to_be_visible()
    expect(page.get_by_role("gridcell", name="critical")).to_be_visible()
    page.context.close()


def test_from_a_leaky_fit_to_a_marked_version_and_a_failed_gate(browser, server, store):
    mlflow.set_tracking_uri(server.url)
    mlflow.set_experiment("registry")
    X, y = churn()
    with mlflow.start_run() as fitted:
        log_model(train(X.assign(refund=y * 25.0), y), registered_model_name="churn")
    gate = cli("gate", "models:/churn/1", "--tracking-uri", server.url)
    assert gate.exit_code == 1
    assert "The label can be read off 'refund'" in gate.stdout
    link = MlflowClient(server.url).get_model_version("churn", "1").tags["doctor.report"]
    assert link.startswith(server.url) and link.endswith(f"{fitted.info.run_id}/artifacts/doctor/report.html")

    page = browser.new_page(viewport={"width": 1500, "height": 1000})
    page.context.route(re.compile("/assistant/|telemetry"), lambda route: route.abort())
    page.goto(f"{server.url}/#/models/churn")
    expect(page.get_by_text(re.compile(r"doctor\.status\W+warning")).first).to_be_visible()
    expect(page.get_by_text(re.compile(r"doctor\.rules\W+target-leak")).first).to_be_visible()
    page.context.close()


@pytest.mark.parametrize(("width", "scheme"), [(390, "light"), (650, "dark"), (1400, "light")])
def test_pages_fit_fetch_nothing_and_keep_text_as_text(browser, server, run, tmp_path, width, scheme):
    client = MlflowClient(server.url)
    cli("scan", "-e", "browser", "--dry-run", "--tracking-uri", server.url, "--html", tmp_path / "runs.html")
    ids = [run.info.run_id] * 2
    cli("compare", *ids, "--tracking-uri", server.url, "--html", tmp_path / "compare.html")
    page, requests = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme), []
    page.on("request", lambda request: requests.append(request.url))
    report = client.download_artifacts(run.info.run_id, "doctor/report.html", tmp_path)
    for path in (report, tmp_path / "compare.html", tmp_path / "runs.html"):
        requests.clear()
        page.goto(f"file://{path}")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert (requests, page.locator("img, script").count()) == ([f"file://{path}"], 0)
        expect(page.get_by_text(HOSTILE).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(cell.bounding_box()["width"] > 100 for cell in page.locator(".results td:first-child").all())
        is_white = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
        assert is_white == (scheme == "light")
    link = page.get_by_role("link", name=HOSTILE).get_attribute("href")
    assert link == f"{server.url}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    page.context.close()
