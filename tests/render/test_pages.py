import html as html_text
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlflow_doctor import Diagnosis, Report, Series
from mlflow_doctor.core.config import Config
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render import html, markdown
from mlflow_doctor.render.plot import COLUMNS, plot, thin
from mlflow_doctor.testing import make_run
from tests.curves import changed, falling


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
