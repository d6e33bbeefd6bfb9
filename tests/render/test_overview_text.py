import html
import io
import re

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.render.overview import as_markdown, print_overview
from tests.overviews import critical, outcome, summed


def printed(overview, width=80, **options):
    console = Console(file=io.StringIO(), width=width, markup=False)
    print_overview(console, overview, **options)
    return console.file.getvalue().splitlines()


def test_many_healthy_runs_are_one_line_unless_asked_for():
    overview = summed(outcome(f"run-{n}", Report()) for n in range(30))
    assert printed(overview) == ["30 runs: 30 healthy"]
    assert sum("run-" in line for line in printed(overview, verbose=True)) == 30


def test_long_names_fit_80_columns_and_keep_their_ends():
    report = Report(diagnoses=[Diagnosis("parameters-not-in-optimizer", "critical", "A long sentence. " * 9)])
    origin = {"owner": "someone@example.com", "experiment": "/Users/someone/実験/" * 3, "started_at": 1.5e9}
    runs = [
        outcome(f"{'roberta-large-' * 6}{n:02}", report, state="running", run_id=f"{n:02}" * 16, **origin)
        for n in range(12)
    ]
    lines = printed(summed(runs))
    assert max(map(cell_len, lines)) <= 80
    assert lines[1] == "CRITICAL parameters-not-in-optimizer, 12 runs"
    assert re.fullmatch(r"  robe\S+-00  someone  /Use.+  2017-07-1\d +00000000  running", lines[2])
    assert "  and 7 more, which --verbose lists" in lines


def test_a_sweep_is_listed_best_first_when_asked_for():
    results = {"poor": 3.0, "good": 0.3, "fair": 0.31}
    trials = [outcome(name, Report(), metrics={"val_loss": value}, parent="study") for name, value in results.items()]
    lines = printed(summed([outcome("study", critical("a")), *trials]), width=200, verbose=True)
    assert re.findall(r"val_loss (\S+)( \(.*\))? under study", "\n".join(lines)) == [
        ("0.3", " (best)"),
        ("0.31", ""),
        ("3", " (far behind)"),
    ]


@pytest.mark.parametrize("url", [None, "http://127.0.0.1/a (b)/#/experiments/1/runs/2"])
def test_users_text_stays_text_in_markdown(url):
    text = "<img src=x> [a](http://x.example) **b** `c` | @all"
    report = Report(diagnoses=[Diagnosis("a-rule", "warning", text), Diagnosis("b", "warning", "B", accepted=text)])
    runs = [
        outcome(text, report, {text: n}, {"val_loss": n}, run_id=str(n), owner=text, experiment=text, url=url)
        for n in range(2)
    ]
    rendered = MarkdownIt().render(as_markdown(summed(runs)))
    assert set(re.findall(r"<(\w+)", rendered)) - {"a"} == {"p", "strong", "ul", "li"}
    assert rendered.count("<a ") == 4 * bool(url)
    assert html.unescape(rendered).count(text) == 4 * 4 + 3
    assert "<strong>ACCEPTED b</strong>, 2 runs" in rendered
