import html as html_text
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

from mlflow_doctor import Diagnosis, Evidence, Report, Series
from mlflow_doctor.analysis.compare.answer import compare
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.analysis.curves.quoting import peak
from mlflow_doctor.core.comparison import NextStep
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.report import Skip
from mlflow_doctor.core.run import Run
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render import html
from mlflow_doctor.render.plot import COLUMNS, plot, thin
from mlflow_doctor.render.plotter import comparison_plots
from mlflow_doctor.rules.curves.divergence import Divergence
from mlflow_doctor.rules.curves.overfitting import Overfitting
from mlflow_doctor.testing import diagnose, make_run
from tests.curves import changed, every, falling
from tests.support import cli


@given(count=st.integers(801, 50_000), seed=st.integers(0, 99))
def test_thinning_keeps_every_spike_and_nan(count, seed):
    places = np.random.default_rng(seed).choice(np.arange(0, count, -(-count // COLUMNS)), 30, replace=False)
    values = changed(changed(changed(falling(count), places[:10], 99), places[10:20], -5), places[20:], np.nan)
    thinned = thin(Series("loss", np.arange(count), values))
    assert set(places) <= set(thinned.steps)
    assert len(thinned) <= 3 * COLUMNS + 2


def test_the_mark_and_the_gap_are_where_the_steps_are():
    drawn = plot(
        Series("loss", np.arange(100, 201), changed(np.geomspace(100, 0.1, 101), slice(80, None), np.nan)), 150
    )
    assert (drawn.mark, drawn.gaps, drawn.is_log) == ((50.0, 150), [(80.0, 20.0)], True)
    assert [label for _, label in drawn.y_ticks] == ["1", "10", "100"]


def test_a_million_points_and_thousands_of_names_stay_under_500_kb():
    metrics = {name: changed(falling(10**6), slice(7, None, 900), np.nan) for name in ("loss", "grad_norm", "lr")}
    metrics |= {f"task_{number}/loss": falling(3000, noise=0.5) for number in range(60)}
    metrics |= {f"layer_{number}/{'x' * 200}": [1.0] for number in range(5000)}
    run = make_run(metrics, params={f"param_{number}": "y" * 5000 for number in range(1000)})
    assert len(html.page(judge(run, RuleSet(Config()))).encode()) < 500_000


def test_a_report_displays_itself_in_a_notebook():
    report = judge(make_run(loss=[2, 1, np.nan]), RuleSet(Config()))
    assert html_text.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1]) == html.page(report)


def text_of(page):
    return " ".join(re.sub(r"(?s)<(style|title).*?</\1>|<[^>]+>", " ", page).split())


def unfolded(page):
    """The text that shows before anything is opened."""
    hidden, shown = [], ""
    for piece in re.split(r"(</?details[^>]*>|</summary>)", page):
        if piece.startswith("<details"):
            hidden.append("open" if piece.endswith(" open>") else "summary")
        elif piece == "</summary>" and hidden[-1] == "summary":
            hidden[-1] = "closed"
        elif piece == "</details>":
            hidden.pop()
        elif "closed" not in hidden:
            shown += piece
    return text_of(shown)


CAUSE = Diagnosis("cause", "warning", "It is wrong", step=1800, location="train.py:12", suggestions=["Mend it."])
SYMPTOM = Diagnosis("symptom", "critical", "It broke", "Its story", step=1810, explained_by="cause")


@pytest.mark.parametrize("place", [{}, {"location": "", "evidence": [Evidence("train.py:12", "it is done here")]}])
def test_the_verdict_is_said_once_with_its_place_and_its_symptoms_are_one_line(place):
    page = html.page(Report(diagnoses=[replace(CAUSE, **place), SYMPTOM]))
    header = text_of(page.partition("</header>")[0])
    assert (text_of(page).count("It is wrong"), text_of(page).count("Mend it.")) == (1, 1)
    assert "train.py:12" in header and "critical because it led to symptom , at step 1810" in header
    assert ("It broke" in unfolded(page), "Its story" in unfolded(page), "Its story" in page) == (True, False, True)


def test_a_live_page_says_as_of_which_step_and_time_it_holds():
    live = Report(finished=False, last_step=2000, judged_at=1_700_000_000)
    assert "as of step 2000, on 2023-11-14 22:13 UTC" in unfolded(html.page(live))
    assert "as of" not in text_of(html.page(replace(live, finished=True)))


@pytest.mark.parametrize("diagnoses", [[], [CAUSE]])
def test_a_skip_shows_only_if_it_limits_the_verdict(diagnoses):
    skips = [Skip("one", "time ran out", True), Skip("two", "a file was cut", True), Skip("three", "no GPU")]
    page = html.page(Report(diagnoses=diagnoses, skipped=skips, passed=["four"]))
    assert [unfolded(page).count(skip.reason) for skip in skips] == [1, 1, 0]
    assert ("four" in unfolded(page), "four" in text_of(page), "no GPU" in page) == (False, True, True)


def test_a_remark_gives_no_second_opinion_beside_an_alarm():
    remark = Diagnosis("plateau", "info", "This looks like convergence")
    assert remark.problem in unfolded(html.page(Report(diagnoses=[remark])))
    assert remark.problem not in unfolded(html.page(Report(diagnoses=[CAUSE, remark])))


def test_an_accepted_finding_shows_its_reason_and_leads_nothing():
    accepted = replace(CAUSE, accepted="we mean it")
    page = html.page(Report(diagnoses=[accepted]))
    assert "accepted It is wrong Reason: we mean it train.py:12" in unfolded(page)
    assert "Do this first" not in page
    assert "<h1>It broke</h1>" in html.page(Report(diagnoses=[accepted, SYMPTOM]))


def test_a_plot_says_when_it_is_smoothed_or_thinned():
    def remarks(values):
        return " ".join(plot(Series("loss", np.arange(len(values)), values)).remarks)

    assert remarks(falling(100)) == remarks(falling(500, noise=0)) == ""
    assert remarks(falling(500)) == "bold line smoothed by medians"
    assert remarks(falling(5000, noise=0)) == "thinned to the highs and lows of 5,000 points"


def probed(logged_steps, *diagnoses):
    """A report of 400 optimizer steps of a second each, with a loss after every 50th, and a rate that jumps at 203."""
    loss = Series("loss", np.array(logged_steps), falling(8), np.arange(49, 400, 50) + 0.5)
    steps = np.arange(0, 400, 7)
    rate = Series("measured/lr", steps, np.where(steps < 203, 1e-3, 0.1), steps.astype(float), "lr")
    evidence = EvidenceStore([LoopCounts(steps=400), rate])
    return Report(diagnoses=diagnoses, run=Run(curves=Curves([loss], measured=[rate]), evidence=evidence))


@pytest.mark.parametrize("first", [49, 50])
def test_what_the_probe_measured_stays_at_its_own_step(first):
    report = probed(range(first, 401, 50), replace(CAUSE, step=203))
    rate = report.run.series("lr")
    assert rate.steps[rate.values.argmax()] == 203
    page = html.page(report)
    assert "<span>step 203</span>" in page and "measured by mlflow-doctor</p>" in page


@pytest.mark.parametrize("logged_steps", [range(8), range(1049, 1400, 50)], ids=["epochs", "resumed"])
def test_a_step_is_marked_only_on_an_axis_of_its_own_count(logged_steps):
    def marks(found):
        """The step as the header gives it, and the curves that are marked."""
        page = html.page(probed(logged_steps, found))
        assert "0.1 at optimizer step 399" in text_of(page) and f"at step {logged_steps[-1]}" in text_of(page)
        marked = re.findall(r'<figure class="marked">\s*<figcaption>(\S+)', page)
        return re.search(r"at ([a-z ]+ \d+) · conf", text_of(page))[1], marked

    step = logged_steps[4]
    of_curves = replace(CAUSE, step=step, location="", evidence=[Evidence("measured/lr", ""), Evidence("loss", "")])
    assert marks(of_curves) == (f"step {step}", ["loss"])
    assert marks(replace(CAUSE, step=step, rule="crashed")) == (f"step {step}", ["loss"])
    assert marks(replace(CAUSE, step=3)) == ("optimizer step 3", [])
    assert marks(replace(CAUSE, step=3, location="")) == ("step 3", [])


@pytest.mark.parametrize(
    ("logged_steps", "words"), [(range(49, 400, 50), "0.1 at step 203"), (range(8), "0.1 at optimizer step 203")]
)
def test_a_measured_point_is_quoted_at_its_own_step(logged_steps, words):
    rate = probed(logged_steps).run.series("lr")
    assert peak(rate.finite().tail(40)) == words


def test_an_optimizer_step_is_not_marked_on_the_epochs_of_a_run_that_logs_only_validation():
    report = probed(range(8), replace(CAUSE, step=3))
    curves = Curves([replace(report.run.series("loss"), name="val_loss")], measured=report.run.evidence.series())
    page = html.page(replace(report, run=replace(report.run, curves=curves)))
    assert 'class="mark' not in page and "at optimizer step 3 " in text_of(page)


def test_a_metric_that_was_logged_without_steps_says_whose_they_are():
    run = make_run(loss=falling(50), val_loss=Series("val_loss", np.zeros(5, np.int64), falling(5)))
    loss, validation = html.page(judge(run, RuleSet(Config()))).split("<figure")[1:]
    assert "without a step" in validation and "without a step" not in loss


def test_a_traceback_keeps_its_lines_and_loses_its_code():
    frames = '  File "data.py", line 7, in __getitem__\n    return row["label"]\n           ~~~^^^^^^^^^\n'
    message = f"Caught KeyError in DataLoader worker process 0.\nOriginal Traceback:\n{frames}KeyError: 'x'\n"
    ending = Ending("crash", "FAILED", "KeyError", message, "train.py:30 in main")
    page = html.page(judge(make_run(evidence=EvidenceStore([ending])), RuleSet(Config())))
    lines = html_text.unescape(re.search(r"(?s)<pre>(.*?)</pre>", page)[1]).splitlines()
    assert lines[1:] == ["Original Traceback:", '  File "data.py", line 7, in __getitem__', "KeyError: 'x'"]
    assert '<code class="place">train.py:30</code>' in page


def test_the_page_of_a_console_log_does_not_speak_of_mlflow(tmp_path):
    lines = [f"step {step} loss {value:.3f}" for step, value in enumerate(falling(50))]
    lines += ["Traceback (most recent call last):", '  File "train.py", line 4, in <module>', "ValueError: no"]
    (tmp_path / "job.log").write_text("\n".join(lines))
    cli("analyze", tmp_path / "job.log", "--html", tmp_path / "out.html")
    shown = text_of((tmp_path / "out.html").read_text())
    assert "The run crashed" in shown and "MLflow" not in shown


def test_plots_share_their_steps_unless_one_counts_epochs():
    run = make_run(loss=falling(1000), val_loss={500: 1.0, 800: 0.9}, lr=[0.1, 0.1, 0.05])
    figures = html.page(judge(run, RuleSet(Config()))).split("<figure")[1:]
    loss, validation, rate = (re.findall(r'class="x" style="(.*?)">(\d+)', figure) for figure in figures)
    assert loss == validation != rate and "steps of its own" in figures[2]


def test_headline_numbers_are_in_the_data_or_say_what_they_are():
    rise = changed(falling(300), slice(200, None), np.geomspace(1, 366, 100))
    (found,) = diagnose(Divergence, make_run(loss=rise))
    assert "smoothed" in found.problem and "peak of 366" in found.evidence[0].observation
    validation = every(30, [2, 1.2, 1.0, 1.1, 1.3, 1.5, 1.6, 1.8, 1.84, 1.96])
    (found,) = diagnose(Overfitting, make_run(loss=falling(300, floor=0.01, pace=0.3), val_loss=validation))
    assert "risen 96%" in found.problem


def test_renumbered_steps_are_explained():
    run = make_run(loss=Series("loss", np.zeros(50, np.int64), falling(50)))
    assert "logged without a step" in html.page(judge(run, RuleSet(Config())))


def test_a_run_that_is_worse_than_its_reference_leads_with_both_curves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, floor in (("good", 0.4), ("poor", 0.9)):
        rows = [f"{step},{value}" for step, value in enumerate(falling(floor=floor))]
        Path(f"{name}.csv").write_text("\n".join(["step,loss", *rows]))
    cli("analyze", "poor.csv", "--reference", "good.csv", "--html", "out.html")
    first = Path("out.html").read_text().split("<figure")[1].partition("</figure>")[0]
    assert '<g class="baseline">' in first and "the dashed curve is good.csv" in first


def test_where_two_losses_part_is_not_marked_on_epochs():
    def profile(name, floor):
        return profile_of(make_run(loss=falling(1000, floor=floor), val_loss=falling(90, floor=floor)), name, [])

    comparison = compare(profile("poor", 3), profile("good", 0.4))
    assert comparison.parts_at_step < 90
    assert {each.name: bool(each.mark) for each in comparison_plots(comparison)} == {"loss": True, "val_loss": False}


def test_runs_within_noise_are_not_said_to_part():
    profile = profile_of(make_run(loss=falling()), "run", [])
    same = replace(compare(profile, profile), next_step=NextStep("To find where they part", "mlflow-doctor diff"))
    assert "they part" not in html.comparison_page(same, "")
    assert "they part" in html.comparison_page(replace(same, verdict="worse"), "").partition("<figure")[0]


def test_equal_runs_get_no_score_of_health():
    assert "health 1.00" in html.page(Report())
    assert "health 1.00" not in html.page(Report(conclusion="Equal for 50 steps"))


def test_every_file_given_to_analyze_is_accounted_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "validation"):
        with SummaryWriter(f"runs/keras/{split}") as writer:
            for step in range(3):
                writer.add_scalar("epoch_loss", 3 - step, step)
    Path("runs/a.csv").write_text("step,loss\n1,2\n2,1\n")
    Path("runs/job.out").write_text("step 1 loss 2\n")
    Path("b.csv").write_text("step,loss\n1,2\n2,nan\n3,nan\n")
    Path("people.csv").write_text("age,height\n1,2\n3,4\n")
    Path("setup.log").write_text("Installing.\nDone.\n")
    cli("analyze", "runs", "b.csv", "people.csv", "setup.log", "nope.csv", "--html", "out.html")
    page = Path("out.html").read_text()
    table = re.sub(r"events\.out[^<]*", "events", page.partition('class="files">')[2].partition("</table>")[0])
    assert [text_of(row) for row in table.split("<tr>")[1:]] == [
        "nope.csv unreadable",
        "people.csv with no training",
        "setup.log with no training",
        "runs/a.csv judged",
        "b.csv judged",
        "runs/keras/train/events merged into a run : runs/keras",
        "runs/keras/validation/events merged into a run : runs/keras",
        "runs/job.out passed over",
    ]
    assert "1 of 3 runs went wrong, and 3 more could not be judged" in page
    assert re.findall(r"</span><b>([^<]+)</b><span class=\"gist", page) == ["b.csv", "runs/a.csv", "runs/keras"]


@pytest.mark.parametrize(
    ("labels", "heading"),
    [
        ("healthy", "No problem found in the run"),
        ("healthy pruned", "No problem found in either run"),
        ("healthy healthy healthy", "No problem found in any of the 3 runs"),
        ("healthy healthy unknown", "No problem found, but 1 of 3 runs went unchecked"),
        ("unknown", "The run went unchecked"),
        ("killed", "The run went wrong"),
        ("warning unknown", "1 of 2 runs went wrong"),
        ("warning critical", "Both runs went wrong"),
        ("warning failed critical", "All 3 runs went wrong"),
    ],
)
def test_a_heading_reads_naturally_for_none_one_and_all(labels, heading):
    assert html.heading_of(Counter(labels.split())) == heading


def test_the_index_names_the_file_of_each_training():
    page = html.page(*(Report(source, "training 1") for source in ("a.log", "b.log")))
    assert re.findall(r"\w\.log training 1", unfolded(page)) == ["a.log training 1", "b.log training 1"]


def test_a_preflight_leads_with_what_is_wrong_and_tables_the_machine(tmp_path):
    done = cli("preflight", "--no-test-cuda", "--dataset", tmp_path / "nope.csv", "--html", tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert "<h1>The dataset could not be read" in page and "nope.csv" in page
    assert ("Note:" in page + done.stdout, "CPU cores" in page, "CPU cores" in done.stdout) == (False, True, True)
