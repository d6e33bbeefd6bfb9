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


def silent_for(seconds, pauses, status="RUNNING"):
    times = 1e9 + np.cumsum(pauses)
    loss = Series("loss", np.arange(len(times)), falling(len(times)), times)
    activity = Activity(status, last_logged_at=times[-1])
    return make_run(loss=loss, evidence=[activity], observed_at=times[-1] + seconds)


def test_silence_is_judged_by_the_runs_own_rhythm():
    brisk = np.full(100, 5.0)
    assert "2 h" in assert_fires(Stalled(), silent_for(7200, brisk), step=99).problem
    assert_quiet(Stalled(), silent_for(600, brisk))
    assert_quiet(Stalled(), silent_for(7200, changed(brisk, 50, 1500)))  # it has a long evaluation
    assert_quiet(Stalled(), silent_for(7200, np.full(10, 3600.0)))
    assert_quiet(Stalled(), silent_for(7200, brisk, "FINISHED"))
