import functools
import sys

import pytest

from tests.dry_run.isolation import machines


@pytest.fixture(autouse=True)
def only_on_linux():
    if sys.platform != "linux":
        pytest.skip("these ways to isolate are those of Linux")


@pytest.fixture(params=machines.MACHINES)
def on_machine(request):
    """Calls a function as on each kind of machine, where the way in its `way` attribute is the best that works."""
    machine, way = request.param
    if way == "overlay":  # Every Linux that we support must allow the other.
        machines.require(machine, way)
    call = functools.partial(machines.on, machine)
    call.way = way
    return call
