"""The timing of a GPU, against a stand-in for a stream that works through a queue behind the host."""

import pytest
import torch

from mlflow_doctor.collect.loop.timer import PhaseTimer
from mlflow_doctor.collect.torch.recording import cuda_clock
from mlflow_doctor.core.evidence.time import Stretch


@pytest.fixture
def stream(clock, monkeypatch):
    class Stream:
        free_at, events = 0.0, 0

        def launch(self, seconds):
            self.free_at = max(self.free_at, clock.now) + seconds

        def synchronize(self):
            clock.now = max(self.free_at, clock.now)

    class Event:
        """As in torch: in milliseconds, and an error before the stream has reached both. It has no way to wait."""

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at, stream.events = max(stream.free_at, clock.now), stream.events + 1

        def query(self):
            return self.at <= clock.now

        def elapsed_time(self, end):
            if not (self.query() and end.query()):
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
            return 1000 * (end.at - self.at)

    made = Stream()
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: made)
    return made


def train(clock, stream, unit, wait, steps=800, logging=0):
    """The GPU takes 3, 6 and 1 units for a step. The host waits for it only when it copies the next batch."""
    timer = PhaseTimer()
    timer.device = cuda_clock.CudaClock("cuda:0")
    for step in range(steps):
        timer.begin("data")
        clock.now += unit * wait(step)
        timer.mark("data", "other")
        stream.synchronize()
        for phase, units in (("forward", 3), ("backward", 6), ("optimizer", 1)):
            stream.launch(unit * units)
            timer.mark(phase, "other")
        timer.end_step()
        if logging:
            before = timer.begin_logging()
            stream.synchronize()  # The value is a tensor, which MLflow reads.
            clock.now += unit * logging
            timer.end_logging(before, True)
    whole = Stretch.joined(timer.stretches())
    return timer.device, {phase: whole.per_step(phase) / unit for phase in ("data", "forward", "backward", "logging")}


@pytest.mark.parametrize("unit", [0.001, 0.1], ids=["quick", "slow"])
@pytest.mark.parametrize(
    ("wait", "idle"),
    [(lambda _: 8, 0), (lambda _: 25, 15), (lambda step: 50 * (step % 8 == 0), 5)],
    ids=["hidden", "in part", "every eighth batch"],
)
def test_only_the_wait_that_idles_the_gpu_counts(clock, stream, unit, wait, idle):
    device, units = train(clock, stream, unit, wait)
    assert units == pytest.approx({"data": idle, "forward": 3, "backward": 6, "logging": 0}, abs=0.4)
    assert device.failure is None and stream.events < 800 * (1 if unit < 0.01 else 7)


def test_the_gpus_work_is_not_charged_to_the_call_that_waits_for_it(clock, stream):
    _, units = train(clock, stream, 0.001, lambda _: 0, logging=2)
    assert units == pytest.approx({"data": 0, "forward": 3, "backward": 6, "logging": 2}, abs=0.3)


def test_nothing_is_recorded_into_a_graph_that_is_being_captured(clock, stream, monkeypatch):
    monkeypatch.setattr(cuda_clock, "is_capturing", lambda: True)
    device, _ = train(clock, stream, 0.1, lambda _: 0, steps=20)
    assert stream.events == device.timed_steps == 0


def test_an_error_of_cudas_only_ends_the_timing(clock, stream, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: 1 / 0)
    device, _ = train(clock, stream, 0.1, lambda _: 0, steps=20)
    assert "division" in device.failure and stream.events <= 6
