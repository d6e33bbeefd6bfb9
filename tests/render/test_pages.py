import html as html_text
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlflow_doctor import Diagnosis, Evidence, Report, Series
from mlflow_doctor.core.config import Config
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render import html, markdown
from mlflow_doctor.render.plot import COLUMNS, plot, thin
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


@pytest.mark.parametrize(
    "text",
    ["<img src=x onerror=alert(1)>", "[click](http://x.example) **b** `c` _d_", "<!-- mlflow-doctor:end -->", "a\n# b"],
)
def test_users_text_stays_text_in_markdown(text):
    section = markdown.section(Report(diagnoses=[Diagnosis("a-rule", "warning", text, suggestions=[text])]), "#link")
    rendered = MarkdownIt().render(section)
    assert set(re.findall(r"<(\w+)", rendered)) == {"p", "strong", "a", "ul", "li"}
    assert (rendered.count("<a "), html_text.unescape(rendered).count(" ".join(text.split())) >= 2) == (1, True)
    assert markdown.with_section(markdown.with_section("mine", section, 8000), "", 8000) == "mine"


@given(before=st.text("ab *#", min_size=1, max_size=30), after=st.text(max_size=30))
def test_the_users_description_is_untouched(before, after):
    first, second = (markdown.section(Report(diagnoses=[Diagnosis("a", "warning", p)]), "#") for p in ("one", "two"))
    edited = markdown.with_section(markdown.with_section(before, first, 8000) + after, second, 8000)
    assert ("two" in edited, edited.count("mlflow-doctor:begin")) == (True, 1)
    assert markdown.with_section(edited, "", 8000) == before + after


@pytest.mark.parametrize("is_old", [False, True])
def test_a_note_typed_inside_our_section_is_moved_out_of_it(is_old):
    first, second = (markdown.section(Report(diagnoses=[Diagnosis("a", "warning", p)]), "#") for p in ("one", "two"))
    if is_old:
        first = re.sub("<!-- mlflow-doctor:lines.*?-->", "", first)
    typed = markdown.with_section("mine", first, 8000).replace("one.", "one.\n- expected, see my notes")
    edited = markdown.with_section(typed, second, 8000)
    assert ("one" in edited, markdown.with_section(edited, "", 8000)) == (False, "mine\n\n- expected, see my notes")


def test_a_line_of_ours_that_the_user_added_to_is_kept():
    section = markdown.section(Report(diagnoses=[Diagnosis("a", "warning", "one")]), "#")
    assert markdown.with_section(section.replace("one.", "one. On purpose!"), "", 8000) == "- **a**: one. On purpose!"


def text_of(page):
    return " ".join(re.sub(r"(?s)<(style|title).*?</\1>|<[^>]+>", " ", page).split())


def test_the_verdict_is_said_once_with_its_place_and_no_warning_is_folded():
    where = Evidence("train.py:12", "the step is taken here")
    cause = Diagnosis("cause", "warning", "It is wrong", step=1800, evidence=[where], suggestions=["Mend it."])
    symptom = Diagnosis("symptom", "critical", "It broke", step=1810, explained_by="cause")
    page = html.page(Report(diagnoses=[cause, symptom], finished=False, last_step=2000))
    header = text_of(page.partition("</header>")[0])
    assert (text_of(page).count("It is wrong"), text_of(page).count("Mend it."), "<details" in page) == (1, 1, False)
    for part in ("In train.py:12", "as of step 2000", "critical because it led to symptom , at step 1810"):
        assert part in header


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


def test_several_logs_get_an_index_that_counts_the_unreadable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("step,loss\n1,2\n2,1\n")
    Path("b.csv").write_text("step,loss\n1,2\n2,nan\n3,nan\n")
    cli("analyze", "a.csv", "b.csv", "nope.csv", "--html", "out.html")
    index = Path("out.html").read_text().partition("</nav>")[0]
    assert "1 of 2 runs went wrong, and 1 more could not be read" in index and "nope.csv" in index
    assert re.findall(r'href="#report-(\d)"', index) == ["2", "1"]


def test_the_index_names_the_file_of_each_training():
    page = html.page(*(Report(source, "training 1") for source in ("a.log", "b.log")))
    assert re.findall(r"\w\.log", page.partition("</nav>")[0]) == ["a.log", "b.log"]


def test_a_preflight_leads_with_what_is_wrong_and_tables_the_machine(tmp_path):
    done = cli("preflight", "--no-test-cuda", "--dataset", tmp_path / "nope.csv", "--html", tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert "<h1>The dataset could not be read" in page and "nope.csv" in page
    assert ("Note:" in page + done.stdout, "CPU cores" in page, "CPU cores" in done.stdout) == (False, True, True)
