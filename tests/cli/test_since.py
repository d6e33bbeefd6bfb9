from datetime import datetime

import pytest

from mlflow_doctor.cli.since import parse_since
from mlflow_doctor.core.errors import InputError

NOW = 1_800_000_000.0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1d", NOW - 86400),
        ("90m", NOW - 5400),
        ("1.5 hours", NOW - 5400),
        ("2w", NOW - 14 * 86400),
        ("99999w", 0),
        ("2025-03-01", datetime(2025, 3, 1).timestamp()),
        ("2025-03-01T09:00Z", 1740819600),
        ("2025-03-01 10:00+01:00", 1740819600),
    ],
)
def test_durations_and_dates(text, expected):
    assert parse_since(text, NOW) == expected


@pytest.mark.parametrize("text", ["", "1", "-1d", "1M", "1y", "2025-13-01", "1/3/2025"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(InputError, match="such as 30m, 12h, 1d"):
        parse_since(text, NOW)


def test_the_future_is_refused():
    with pytest.raises(InputError, match="lies in the future"):
        parse_since("2099-01-01", NOW)
