from collections import Counter

import pytest

from mlflow_doctor.collect.loop import timer


class Clock:
    """Stands in for the timer's clock. Only planted delays move it, so no test depends on the machine's speed."""

    def __init__(self):
        self.now, self.delays, self.spent = 1.0, {}, Counter()

    def spend(self, phase):
        self.now += self.delays.get(phase, 0)
        self.spent[phase] += self.delays.get(phase, 0)


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(timer, "perf_counter", lambda: made.now)
    return made
