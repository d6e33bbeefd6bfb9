import numpy as np
import pytest

from mlflow_doctor import Crashed, Series, Stalled
from mlflow_doctor.core.evidence.process import Activity, Ending
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, make_run
from tests.curves import changed, falling


def crash(kind, message, **params):
    ending = Ending("crash", "FAILED", exception=kind, message=message, where="train.py:7 in main")
    return make_run(loss=falling(20), evidence=[ending], params=params)


@pytest.mark.parametrize(
    ("kind", "message", "meaning", "advice"),
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB", "GPU ran out", "from 32 to 16"),
        ("RuntimeError", "DefaultCPUAllocator: can't allocate memory", "machine ran out", "num_workers"),
        ("RuntimeError", "DataLoader worker (pid 7) is killed by signal: Bus error.", "shared memory", "--shm-size"),
        ("OSError", "[Errno 28] No space left on device", "disk is full", "save_total_limit"),
        ("IndexError", "Target 10 is out of bounds.", "out of range", "number of classes"),
        ("MlflowException", "API request to http://127.0.0.1/api failed with exception", "tracking server", "RETRIES"),
        ("KeyError", "'{batch}'", "crashed", "train.py:7"),
    ],
)
def test_common_crashes_come_with_their_fix(kind, message, meaning, advice):
    found = assert_fires(Crashed(), crash(kind, message, batch_size=32), severity="critical", step=19)
    assert meaning in found.problem
    assert advice in found.suggestions[0]


def test_an_ending_that_was_not_seen_is_not_called_a_crash():
    assert_fires(Crashed(), make_run(evidence=[Ending("unobserved", "FAILED")]), severity="info")
    assert_skipped(Crashed(), make_run(evidence=[Ending("unobserved", "FINISHED")]))


def silent_for(seconds, pauses, status="RUNNING", heartbeat_ago=None):
    times = 1e9 + np.cumsum(pauses)
    loss = Series("loss", np.arange(len(times)), falling(len(times)), times)
    activity = Activity(status, last_logged_at=times[-1])
    if heartbeat_ago is not None:
        activity.last_system_metric_at = times[-1] + seconds - heartbeat_ago
    return make_run(loss=loss, evidence=[activity], observed_at=times[-1] + seconds)


def test_silence_is_judged_by_the_runs_own_rhythm():
    brisk = np.full(100, 5.0)
    assert "2 h" in assert_fires(Stalled(), silent_for(7200, brisk), step=99).problem
    assert_quiet(Stalled(), silent_for(100, brisk))
    assert_quiet(Stalled(), silent_for(4000, changed(brisk, [30, 60], 1500)))  # it has long evaluations
    assert_quiet(Stalled(), silent_for(7200, np.full(10, 3600.0)))
    assert_quiet(Stalled(), silent_for(7200, brisk, "FINISHED"))


def test_a_run_that_is_overdue_is_neither_passed_nor_warned_of():
    brisk = np.full(100, 5.0)
    assert "logged nothing for 3 min" in assert_skipped(Stalled(), silent_for(180, brisk))
    assert_quiet(Stalled(), silent_for(600, brisk, heartbeat_ago=10))
    assert_skipped(Stalled(), silent_for(600, brisk, heartbeat_ago=595))
    resumed = changed(brisk, 50, 86400)
    assert_quiet(Stalled(), silent_for(600, resumed))
    assert_skipped(Stalled(), silent_for(1000, resumed))
    assert_quiet(Stalled(), silent_for(7200, [3600.0] * 2))
    assert_skipped(Stalled(), silent_for(12000, [3600.0] * 2))
