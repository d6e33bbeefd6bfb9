"""A signal may land anywhere inside the probe, and the user may then train on with the traceback still held."""

import inspect
import os
import random
import signal
import sys

import pytest
import torch

from mlflow_doctor import collect, observers
from tests.observers.loops import Images, watch
from tests.support import run_script

OURS = (os.path.dirname(collect.__file__), os.path.dirname(observers.__file__))
RAISED = [KeyboardInterrupt, SystemExit, TimeoutError, RuntimeError]


class Sender:
    """Signals at the given place, counted among those where Python looks for signals: as a call begins or returns."""

    def __init__(self, place):
        self.left = place

    def __call__(self, frame, event, argument):
        if event == "call" and frame.f_code.co_name == "wrapper":
            return  # that is where torch's own function would have begun
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # it may be a generator that is being closed, where Python does not look
        if event in ("call", "c_return") and is_ours(frame):
            self.left -= 1
            if self.left < 0:
                signal.raise_signal(signal.SIGUSR1)


def is_ours(frame):
    while frame.f_globals["__name__"] == "contextlib":
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(OURS)


def modes():
    return (
        torch.is_grad_enabled(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_exception_arrives_torch_is_left_as_it_was_and_a_healthy_loop_stays_quiet(seed, on_signal):
    def handler(number, frame):
        sent.append(number)
        raise kind

    class Interrupted(Images):
        def train_step(self, x, y):
            before = modes()
            if self.step and chance.random() < 0.5:
                sys.setprofile(Sender(int(2000 ** chance.random())))
            try:
                return super().train_step(x, y)
            except kind as error:
                held.append(error)
                assert modes() == before
                return super().train_step(x, y)
            finally:
                sys.setprofile(None)

    kind = RAISED[seed % len(RAISED)]
    chance = random.Random(seed)
    sent, held = [], []
    on_signal(handler)
    watched = watch(Interrupted)
    assert len(held) == len(sent)
    assert len(held) > 3 and watched.loop.steps > 40
    assert not watched.flagged and not watched.live


FIRST_STEPS = """
import sys, threading, torch
from mlflow_doctor import Doctor

class Noting:
    def find_spec(self, name, path=None, target=None):
        if name.startswith(("mlflow_doctor.collect", "mlflow_doctor.observ")):
            print(threading.current_thread().name)

with Doctor(probe=True):
    sys.meta_path.insert(0, Noting())
    torch.ones(2, requires_grad=True).sum().backward()
"""


def test_the_first_step_imports_the_probe_where_no_handler_can_run(tmp_path):
    assert set(run_script(FIRST_STEPS, tmp_path).stdout.split()) == {"mlflow-doctor-import"}
