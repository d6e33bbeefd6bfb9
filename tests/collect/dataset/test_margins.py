"""Rows of units, further headers and totals are not data, and examples that look like them are."""

import pytest

from mlflow_doctor.engine.preflight import inspect_data

ROWS = [f"{20 + n % 47},{1000 + 37.5 * n},{('Oslo', 'Rome', 'Lima')[n % 3]},{n % 2}" for n in range(60)]
TABLE = ["age,income,city,label", *ROWS]
TEXTS = ["text,label", *(f"some words about {n},{('pos', 'neg')[n % 2]}" for n in range(60))]
WORDS = ["word,label", *(f"word{n},{n % 2}" for n in range(60))]


def profile(tmp_path, lines, separator=","):
    path = tmp_path / "rows.csv"
    path.write_text("\n".join(lines).replace(",", separator) + "\n")
    return inspect_data(path, None, None, ()).datasets[0]


def around(lines, above=(), below=()):
    return [lines[0], *above, *lines[1:], *below]


@pytest.mark.parametrize(
    ("clean", "above", "below"),
    [
        (TABLE, ["years,EUR,,"], []),
        (TABLE, ["-,-,,-"], []),
        (TABLE, ["Age of the customer in years,Income,Home town,Has left", "[a],[EUR],,[0/1]"], []),
        (TABLE, [], ["Total,126375,,30"]),
        (TABLE, [], [",,,", "2359,126375,Total:,30", "39.3,2106.25,Average,0.5"]),
        (TABLE, [], ["2359,126375,,30"]),
        (TABLE, [], ["2359,126375,Summe,"]),
        (TABLE, [], ["Total: 60 rows"]),
        (TEXTS, ["Review text,Sentiment"], ["Total,60"]),
        (TEXTS, ["(free text),(pos or neg)"], []),
        (WORDS, ["Word,Class"], ["Total,30"]),
    ],
)
def test_they_change_nothing(tmp_path, clean, above, below):
    assert profile(tmp_path, around(clean, above, below)) == profile(tmp_path, clean)


def test_a_long_export_of_joined_files(tmp_path):
    joined = ["Customers,,,", *TABLE, *ROWS * 80, *TABLE, "Total,9999999,,2460"]
    assert profile(tmp_path, joined, ";") == profile(tmp_path, [*TABLE, *ROWS * 81])


@pytest.mark.parametrize(
    ("clean", "above", "below"),
    [
        (TABLE, ["unknown,unknown,Oslo,1"], ["99999,99999999,Rome,0"]),
        (TABLE, ["NA,NA,NA,NA"], ["31,1200,,"]),
        (TABLE, ["31,1200,Bern,2"], ["31,1200,Bern,3"]),
        (TEXTS, ["a fine review,neutral"], ["Total waste of money,"]),
        (WORDS, ["it was fine all in all,positive"], ["total,1"]),
    ],
)
def test_an_odd_example_is_still_one(tmp_path, clean, above, below):
    assert profile(tmp_path, around(clean, above, below)).rows == 62


@pytest.mark.parametrize(("one", "other"), ["01", "xy"])
def test_an_example_may_be_spelt_like_the_header(tmp_path, one, other):
    rows = [f"{one},{other}", f"{one},{one}", f"{other},{other}"] * 10
    assert profile(tmp_path, [f"{one},{other}", *rows]).rows == 30


def test_a_very_long_cell_in_the_last_row(tmp_path):
    assert profile(tmp_path, [*TEXTS, "word " * 40_000 + ",pos"]).rows == 61


@pytest.mark.parametrize(
    "lines",
    [
        ["amount,label", *(f"{1 + n % 50}.5,ok" for n in range(1000)), "9000.0,fraud", "12000.5,fraud"],
        ["a,label", *(f"{n % 5},{'good' if 30 < n < 400 else 'average'}" for n in range(403))],
        ["word,times", *(f"w{n},{n}" for n in range(50)), "count,7", "mean,3", "sum,12"],
        ["name,size", *(f"n{n},{2**n}" for n in range(20))],
        ["tokens,tags", *(f"['w{n}'],['t{n}']" for n in range(50))],
        ["name,ratio", "a,<0.1", "b,.301", "c,inf", *(f"n{n},{n}.5" for n in range(50))],
        ["name,age,label", "Ann,unknown,rare", *(f"n{n},{20 + n},{'ab'[n % 2]}" for n in range(50))],
        ["day,x,y", "2020-01-01,-,-", *(f"2020-02-{n + 1:02},{n}.5,{n}.25" for n in range(28))],
    ],
)
def test_no_example_is_lost(tmp_path, lines):
    assert profile(tmp_path, lines).rows == len(lines) - 1


def test_the_report_says_what_was_left_out(tmp_path):
    profile(tmp_path, around(TABLE, ["years,EUR,,"], ["Total,126375,,30"]))
    (line,) = inspect_data(tmp_path / "rows.csv", None, None, ()).facts.values()
    assert line.endswith("2 rows of units, headings or totals left out")
