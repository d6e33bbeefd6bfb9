"""A script that waits on purpose is no hang, also where its sleep does not show in the stack."""

import pytest

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.time import OTHER, Frame, Position, Stall, StoppedRanks
from mlflow_doctor.rules import Hung
from mlflow_doctor.testing import assert_fires, make_run
from tests.collect.machine.machines import machine

OWN_LINE = Frame("__main__", "train", 12, "train.py")
IN_QUEUE = Frame("threading", "wait", 327)


@pytest.mark.parametrize(
    ("host", "stack", "severity"),
    [
        ({}, [OWN_LINE], "warning"),
        ({"system": "Darwin arm64"}, [OWN_LINE], "info"),
        ({"python": "3.10.14"}, [OWN_LINE], "info"),
        ({"system": "Darwin arm64"}, [OWN_LINE, IN_QUEUE], "warning"),
    ],
)
def test_a_wait_at_the_script_s_own_line_is_info_where_a_sleep_looks_the_same(host, stack, severity):
    position = Position(counter="", steps=50, backwards=0, phase=OTHER, stack=stack)
    stall = Stall(50, 1.0, [StoppedRanks([0], ["box"], position, seconds=900, idle_seconds=900)])
    run = make_run(evidence=[LoopCounts(steps=50), stall, machine(**host)], finished=False)
    assert_fires(Hung, run, severity=severity)
