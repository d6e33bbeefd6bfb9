import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.render import description


def section(problem, link="#link"):
    return description.section(Report(diagnoses=[Diagnosis("a", "warning", problem)]), link, "doctor/report.html")


def written(text, new):
    return description.with_section(text, new, 8000)


@pytest.mark.parametrize(
    "text",
    ["<img src=x onerror=alert(1)>", "[click](http://x.example) **b** `c` _d_", "<!-- mlflow-doctor:end -->", "a\n# b"],
)
def test_users_text_stays_text(text):
    rendered = MarkdownIt().render(section(text))
    assert set(re.findall(r"<(\w+)", rendered)) == {"p", "strong", "a", "ul", "li"}
    assert (rendered.count("<a "), " ".join(text.split()) in html.unescape(rendered)) == (1, True)
    assert written(written("mine", section(text)), "") == "mine"


@given(before=st.text("ab *#", min_size=1, max_size=30), after=st.text(max_size=30))
def test_the_users_description_is_untouched(before, after):
    edited = written(written(before, section("one")) + after, section("two"))
    assert ("two" in edited, edited.count("mlflow-doctor:begin")) == (True, 1)
    assert written(edited, "") == before + after


DAMAGE = {
    "line ends": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: text.replace("\n\n", "\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "first line": lambda text: text.partition("\n")[2],
    "last line": lambda text: text.rpartition("\n")[0],
    "all comments": lambda text: re.sub("<!--.*?-->", "", text),
    "checksums": lambda text: re.sub("<!-- mlflow-doctor:lines.*?-->", "", text),
    "tightened comments": lambda text: text.replace("<!-- ", "<!--").replace(" -->", "-->"),
    "encoding": lambda text: text.replace("·", "?"),
    "pasted twice": lambda text: f"{text}\n\n{text}",
}


@pytest.mark.parametrize("link", ["#link", None])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_section_is_replaced_and_not_doubled(damage, link):
    damaged = f"above\n\n{damage(section('one', link))}\n\nbelow"
    assert written(damaged, section("two")) == section("two") + "\n\nabove\n\nbelow"


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_note_typed_inside_our_section_is_moved_out_of_it(damage):
    typed = "mine\n\n" + damage(section("one")).replace("one.", "one.\n- expected, see my notes", 1)
    assert written(typed, "").rstrip() == "mine\n\n- expected, see my notes"


def test_what_a_user_added_to_our_lines_is_kept_without_a_second_verdict():
    typed = section("one").replace("(#link)", "(#link) (I know)").replace("one.", "one. On purpose!")
    assert written(typed, "") == "(I know)\n\n- **a**: one. On purpose!"


def test_a_quotation_of_our_section_is_the_users():
    quoted = "Yesterday it said:\n> " + section("one").split("\n")[2]
    assert written(written(quoted, section("one")), "") == quoted


def test_the_section_is_two_lines_and_leaves_out_what_is_accepted():
    found = [Diagnosis(rule, "warning", "Bad", location="train.py:3", suggestions=["Mend it."]) for rule in "abcdef"]
    accepted = Diagnosis("z", "warning", "Known", accepted="on purpose")
    shown = re.sub("<!--.*?-->", "", description.section(Report(diagnoses=[accepted, *found]), "#")).strip()
    assert shown.split("\n\n") == [
        "**mlflow-doctor: warning** · a, b, c, d and 2 more · [open the full report](#)",
        "- **a**: train.py:3: Bad. Mend it.",
    ]
    assert description.section(Report(diagnoses=[accepted]), "#") == ""


def test_our_markdown_that_a_user_has_pasted_is_theirs():
    pasted = "**mlflow-doctor: worse** · train (1a2b3c4d) is worse than train (5e6f7a8b): loss is 2 against 1"
    assert written(pasted, "") == pasted
