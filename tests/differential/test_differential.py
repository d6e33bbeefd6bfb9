"""Each program gives the same results with the doctor on and off. `make test-differential` runs many more."""

import json
import os
import subprocess
import sys

from tests.differential.programs import choices
from tests.support import python_path

PROGRAMS = int(os.environ.get("DIFFERENTIAL_PROGRAMS", 2))
OUR_MEGABYTES = 60
"""What the doctor's imports and threads may add, whatever the size of the model."""


def outcomes(switch, database, folder):
    folder.mkdir()
    command = [sys.executable, "-m", "tests.differential.programs", database, *map(str, range(PROGRAMS))]
    environment = {**os.environ, "MLFLOW_DOCTOR": switch, "PYTHONPATH": python_path()}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_the_doctor_changes_no_exit_code_weight_or_random_state(empty_database, tmp_path):
    on, off = (outcomes(switch, empty_database, tmp_path / switch) for switch in ("on", "off"))
    differences = []
    for seed, without in off.items():
        watched, parts = on[seed], choices(int(seed))
        is_same = all(watched.get(key) == without.get(key) for key in ("exit", "digest", "error"))
        if not is_same or watched["peak_mb"] > without["peak_mb"] + OUR_MEGABYTES:
            differences.append((seed, parts, watched, without))
    assert not differences, "\n".join(map(str, differences))
    trained = [seed for seed, each in off.items() if "digest" in each]
    assert len(trained) >= 0.8 * PROGRAMS, "too many programs fail by themselves to show anything"
    assert all(on[seed]["watched"] and not off[seed]["watched"] for seed in trained)
