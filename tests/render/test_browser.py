"""The report as people see it: in a real browser, served by a real MLflow."""

import re
import sys
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from mlflow_doctor import Config, Doctor
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.resume import RESUMED_PLAN, compare_resume
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render import html
from mlflow_doctor.tracking.demo import save_view
from tests.collect.fits.tables import churn, log_model, train
from tests.curves import changed, falling, flat
from tests.dry_run.forking import traced
from tests.dry_run.review.test_replies import REPLIES
from tests.render.test_pages import probed
from tests.support import cli, require_program
from tests.tracking.helpers import log_curve

HOSTILE = "<img src=x onerror=alert(1)> [b]"
OF_THIS_MACHINE = "low-disk,small-shared-memory,output-on-ephemeral-disk,logging-bound"
SCREENS = {"desk": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 844}}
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


def train_a_classifier(clears_gradients):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1200, 10, generator=generator)
    labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs[:960], labels[:960]), 32, shuffle=True)
    model = torch.nn.Linear(10, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    mlflow.log_param("lr", 0.01)
    for epoch in range(4):
        for step, (batch, targets) in enumerate(loader, 30 * epoch):
            if clears_gradients:
                optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch), targets)
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                mlflow.log_metric("loss", loss.item(), step)
        with torch.no_grad():
            scores = model(inputs[960:])
        val_loss = torch.nn.functional.cross_entropy(scores, labels[960:]).item()
        val_acc = (scores.argmax(1) == labels[960:]).float().mean().item()
        mlflow.log_metrics({"val_loss": val_loss, "val_acc": val_acc}, step)


@pytest.fixture(scope="module")
def trained(server):
    """The ids of a healthy PyTorch run, and of one that never clears its gradients."""
    ids = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", server.url)
        patch.setenv("MLFLOW_DOCTOR_IGNORE", OF_THIS_MACHINE)
        experiment = MlflowClient(server.url).create_experiment("screens")
        for name in ("healthy", "broken"):
            with mlflow.start_run(experiment_id=experiment, run_name=name) as started:
                train_a_classifier(clears_gradients=name == "healthy")
            ids[name] = started.info.run_id
    return ids


@pytest.fixture(scope="module")
def pages(server, run, trained, tmp_path_factory):
    """The text of a page of each kind, by a name that starts with its verdict."""
    folder = tmp_path_factory.mktemp("pages")
    client = MlflowClient(server.url)
    found = {}
    for name, run_id in {**trained, "broken curves": run.info.run_id}.items():
        found[name] = Path(client.download_artifacts(run_id, "doctor/report.html", folder)).read_text()
    for seed in (0, 1):
        rows = [f"{step},{value}" for step, value in enumerate(falling(2000, seed=seed))]
        (folder / f"{seed}.csv").write_text("\n".join(["step,loss", *rows]))
    commands = {
        "healthy log": ["analyze", folder / "0.csv"],
        "healthy logs": ["analyze", folder / "0.csv", folder / "1.csv"],
        "healthy comparison": ["compare", folder / "0.csv", folder / "1.csv"],
        "worse comparison": ["compare", trained["broken"], trained["healthy"], "--tracking-uri", server.url],
        "healthy gate": ["gate", f"runs:/{trained['healthy']}", "--tracking-uri", server.url],
        "healthy machine": ["preflight", "--no-test-cuda", "--ignore", OF_THIS_MACHINE],
    }
    for name, command in commands.items():
        cli(*command, "--html", folder / "page.html")
        found[name] = (folder / "page.html").read_text()
    return found


@pytest.fixture(scope="module", params=SCREENS)
def tab(browser, request):
    page = browser.new_page(viewport=SCREENS[request.param])
    yield page
    page.context.close()


def assert_a_fold_opens(report):
    expect(report.locator(".metrics")).to_be_hidden()
    report.get_by_role("heading", name="Metrics").click()
    expect(report.locator(".metrics")).to_be_visible()


def bottom_of(locator):
    box = locator.first.bounding_box()
    return box["y"] + box["height"]


def test_a_healthy_page_fits_on_one_screen_and_names_no_rule(tab, pages):
    for name in [name for name in pages if name.startswith("healthy")]:
        tab.set_content(pages[name])
        assert tab.locator(".badge").first.inner_text() in ("HEALTHY", "WITHIN NOISE", "GATE PASSED"), name
        assert bottom_of(tab.locator("footer")) <= tab.viewport_size["height"], name
        assert "divergence" not in tab.locator("body").inner_text(), name
    assert "divergence" in pages["healthy"]


def test_the_first_screen_of_a_broken_run_has_the_cause_the_place_the_change_and_the_curve(tab, pages):
    tab.set_content(pages["broken"])
    first_screen = {
        "h1": "Gradients are not cleared",
        "header .place": r"test_browser\.py:\d+",
        "header .todo": r"optimizer\.zero_grad\(\)",
        ".particulars figure": r"(?s)loss.*step 1\b",
    }
    for selector, pattern in first_screen.items():
        assert re.search(pattern, tab.locator(selector).first.inner_text())
        assert bottom_of(tab.locator(selector)) <= tab.viewport_size["height"], selector
    assert "loss.backward()" not in pages["broken"]


def test_no_page_scrolls_sideways_even_with_everything_opened(tab, pages):
    for name, text in pages.items():
        tab.set_content(text)
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert tab.evaluate("document.documentElement.scrollWidth") <= tab.viewport_size["width"], name


READ_OFF_THE_AXES = """(figure, line) => {
    const scale = (selector, pixel) => {
        const ticks = [...figure.querySelectorAll(selector)];
        const [a, b] = [ticks[0], ticks.at(-1)].map(tick => [pixel(tick.getBoundingClientRect()), +tick.textContent]);
        return at => a[1] + (at - a[0]) * (b[1] - a[1]) / (b[0] - a[0]);
    };
    const step = scale(".x", box => box.x + box.width / 2), value = scale(".y", box => box.y);
    const path = figure.querySelector(line ?? "g:not(.baseline) path");
    const mark = figure.querySelector(".mark")?.getBoundingClientRect();
    const points = [...path.getAttribute("d").matchAll(/[ML](\\d+) (\\d+)/g)]
        .map(found => new DOMPoint(+found[1], +found[2]).matrixTransform(path.getScreenCTM()));
    return {
        steps: points.map(point => step(point.x)),
        values: points.map(point => value(point.y)),
        mark: mark && step(mark.x + mark.width / 2),
    };
}"""


def test_the_numbers_on_a_page_are_those_in_the_store(tab, pages, server, trained):
    tab.set_content(pages["healthy"])
    tab.get_by_role("heading", name="Metrics").click()
    figures = tab.locator(".main figure").all()
    for name, figure in zip(("loss", "val_loss", "val_acc"), figures, strict=True):
        history = MlflowClient(server.url).get_metric_history(trained["healthy"], name)
        steps, values = np.array(sorted((point.step, point.value) for point in history)).T
        assert figure.locator("figcaption").text_content() == f"{name} {values[-1]:.3g} at step {steps[-1]:.0f}"
        cells = tab.locator(".metrics tr", has=tab.locator(f"code:text-is('{name}')")).locator(".n").all_inner_texts()
        assert cells == [f"{each:.3g}" for each in (len(values), values.min(), values.mean(), values.max(), values[-1])]
        drawn = figure.evaluate(READ_OFF_THE_AXES)
        assert drawn["steps"] == pytest.approx(steps, abs=1)
        assert drawn["values"] == pytest.approx(values, abs=np.ptp(values) / 30)


def test_a_mark_stands_at_its_step_on_every_curve(tab, pages):
    tab.set_content(pages["broken curves"])
    marks = [figure.evaluate(READ_OFF_THE_AXES)["mark"] for figure in tab.locator(".report > * > figure").all()]
    assert marks == pytest.approx([200, 200], abs=1)


@pytest.mark.parametrize("logged_steps", [range(8), range(1049, 1400, 50)], ids=["epochs", "resumed"])
def test_what_the_probe_measured_is_drawn_at_its_own_steps(tab, logged_steps):
    report = probed(logged_steps)
    (measured,) = report.run.evidence.series()
    tab.set_content(html.page(report))
    tab.get_by_role("heading", name="Metrics").click()
    drawn = tab.locator("figure", has_text="the axis counts optimizer steps").evaluate(READ_OFF_THE_AXES)
    assert drawn["steps"] == pytest.approx(measured.steps, abs=2)
    assert drawn["values"] == pytest.approx(measured.values, abs=0.003)


DESCENT = """\
import os
import torch

x = torch.linspace(-1, 2, 64).reshape(16, 4)
weight = torch.nn.Parameter(torch.zeros(4))
optimizer = torch.optim.SGD([weight], 0.01, momentum=0.5)
losses = []
first = 0
if os.path.exists("last.pt"):
    weight.data = torch.load("last.pt")
    first = 5
for step in range(first, 14):
    loss = (x @ weight - x[:, 0]).square().mean() + 0.1
    losses.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 4:
        torch.save(weight.data, "last.pt")
"""
SLOWED = DESCENT + '        optimizer.param_groups[0]["lr"] = 0.001\n'


def losses_of(source):
    names = {}
    exec(source, names)
    return dict(enumerate(names["losses"], names["first"]))


@pytest.fixture(scope="module")
def dry_runs(tmp_path_factory):
    """By name: a page, and the losses by step that its run and its baseline have when nobody traces them."""

    def afresh(action, *arguments):
        Path("last.pt").unlink(missing_ok=True)
        return action(*arguments)

    def page_of(found):
        return html.page(judge_measurements([found], RuleSet(Config()), "python train.py"))

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("dry_runs"))
        slowed = afresh(losses_of, SLOWED)
        whole = afresh(losses_of, DESCENT)
        resumed = losses_of(DESCENT)
        trace = partial(afresh, traced, DESCENT)
        broken = trace(TracePlan(detailed_steps=[], stops_at_checkpoint=True))
        resume = compare_resume(broken, traced(DESCENT, RESUMED_PLAN), trace)
        return {
            "resume": (page_of(resume), resumed, whole),
            "diff": (page_of(compare_runs(trace, partial(afresh, traced, SLOWED))), slowed, whole),
            "equal": (page_of(compare_runs(trace, trace)), whole, whole),
        }


@pytest.mark.parametrize(
    ("name", "steps", "mark"), [("diff", range(14), 5), ("resume", range(5, 11), 5), ("equal", range(14), None)]
)
def test_the_first_screen_of_two_dry_runs_has_their_own_losses_and_where_they_part(tab, dry_runs, name, steps, mark):
    page, ours, theirs = dry_runs[name]
    tab.set_content(page)
    both, *gaps = tab.locator("figure").all()
    assert bottom_of(both) <= tab.viewport_size["height"]
    assert len(gaps) == (name != "equal")
    curves = [
        (both.evaluate(READ_OFF_THE_AXES), {step: ours[step] for step in steps}),
        (both.evaluate(READ_OFF_THE_AXES, ".baseline path"), {step: theirs[step] for step in range(steps.stop)}),
        *((gap.evaluate(READ_OFF_THE_AXES), {step: ours[step] - theirs[step] for step in steps}) for gap in gaps),
    ]
    for drawn, source in curves:
        values = list(source.values())
        assert drawn["steps"] == pytest.approx(list(source), abs=0.1)
        assert drawn["values"] == pytest.approx(values, abs=max(values) / 40)
        assert drawn["mark"] == pytest.approx(mark, abs=0.1)


def test_a_review_draws_the_loss_for_a_finding_of_the_rules(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = DESCENT.replace("    optimizer.zero_grad()\n", "")
    Path("train.py").write_text(source)
    cli("review", f"--reviewer=cat {REPLIES}/nothing.txt", "--html", "out.html", "--", sys.executable, "train.py")
    page = browser.new_page(viewport=SCREENS["phone"])
    page.set_content(Path("out.html").read_text())
    figure = page.locator("figure").first
    assert "as given to backward()" in figure.inner_text() and bottom_of(figure) <= page.viewport_size["height"]
    drawn = figure.evaluate(READ_OFF_THE_AXES)
    assert drawn["values"] == pytest.approx(list(losses_of(source).values())[:13], abs=0.05)
    assert drawn["mark"] == pytest.approx(1, abs=0.1)
    page.context.close()


def test_the_first_screen_of_a_worse_run_has_the_cause_and_the_curve(tab, pages):
    tab.set_content(pages["worse comparison"])
    assert "missing-zero-grad" in tab.locator(".differences").first.inner_text()
    for selector in (".differences", "figure"):
        assert bottom_of(tab.locator(selector)) <= tab.viewport_size["height"], selector


def test_a_report_shows_itself_in_a_notebook_and_leaves_its_styles_alone(tab):
    doctor = Doctor()
    for step, value in enumerate(falling(100)):
        doctor.log(step, loss=value)
    tab.set_content(f"<h1>Mine</h1>{doctor.report()._repr_html_()}")
    report = tab.frame_locator("iframe")
    assert bottom_of(report.locator("footer")) <= bottom_of(tab.locator("iframe"))
    assert tab.locator("h1").evaluate("heading => getComputedStyle(heading).fontSize") == "32px"
    assert_a_fold_opens(report)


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
    expect(report.locator(".particulars .mark span").first).to_have_text("step 200")
    assert report.locator(".particulars figure path").first.bounding_box()["width"] > 200
    assert report.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    assert_a_fold_opens(report)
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
