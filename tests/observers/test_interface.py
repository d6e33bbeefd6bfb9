"""What the public observer interface promises, to our own observers and to a plugin's alike."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from mlflow_doctor import LoopObserver, Measurement, NotChecked, events, hookimpl, listen
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.observers import parameter_updates
from tests.observers.loops import Loop, watch
from tests.observers.test_updates import UnscalesFirst


@dataclass
class Seen(Measurement):
    kind = "seen"
    what: str
    step: int


class Listener(LoopObserver):
    measures = (Seen,)

    def __init__(self):
        self.seen = []

    def note(self, what):
        self.seen.append(Seen(what, self.loop.step))

    def measurements(self):
        return self.seen[:500]


@pytest.fixture
def with_observers():
    def run(loop, *classes):
        plugin.offered = classes
        return watch(loop, may_fail=True).report

    class Plugin:
        @hookimpl
        def doctor_loop_observers(self):
            return [each() for each in self.offered]

    registry().add(plugin := Plugin(), "a test")
    yield run
    registry()._manager.unregister(plugin)


def test_the_events_of_a_step_come_in_order(with_observers):
    class Everything(Listener):
        def hear(self, event):
            self.note(type(event).__name__)

    for kind in events.Event.__subclasses__():
        if getattr(events, kind.__name__, None) is kind and kind is not events.ModuleCalled:
            listen(kind)(Everything.hear)
    seen = with_observers(UnscalesFirst, Everything).run.measurements(Seen)
    assert [each.what for each in seen if each.step == 3] == [
        "BatchRequested", "BatchFetched", "GradientsZeroed", "DropoutCalled", "LossComputed", "LossRead",
        "BackwardStarted", "GraphWalked", "BackwardFinished", "GradientsUnscaled", "GradientsClipped", "StepStarted",
        "GradientsReady", "LightCheck", "StepFinished",
    ]  # fmt: skip
    assert {"EvalModeSet", "EvaluationStarted", "EvaluationEnded"} <= {each.what for each in seen if each.step == 20}


def test_an_observer_says_how_often_and_reads_values_late(with_observers):
    class EachStep(Listener):
        @listen(events.BackwardStarted, every=1)
        def read(self, event):
            self.loop.read_later(event.loss * 0 + self.loop.step, lambda value: self.seen.append(Seen("", int(value))))

    assert [each.step for each in with_observers(Loop, EachStep).run.measurements(Seen)] == [*range(60)]


@pytest.mark.parametrize("failure", [ZeroDivisionError, SystemExit])
def test_an_observer_that_fails_is_switched_off_alone(with_observers, capsys, failure):
    class NeverZeroes(Loop):
        def zero(self):
            pass

    def fail(self, event):
        raise failure("its own fault")

    fails = type(f"Fails{failure.__name__}", (Listener,), {"fail": listen(events.StepStarted)(fail)})
    report = with_observers(NeverZeroes, fails)
    assert "missing-zero-grad" in report.flagged_rules and torch.is_grad_enabled()
    with pytest.raises(NotChecked, match="its own fault"):
        report.run.measurements(Seen)
    assert capsys.readouterr().err.count("its own fault") == 1


def test_a_measurement_that_cannot_be_stored_costs_only_its_observer(with_observers):
    class Untidy(Listener):
        def measurements(self):
            return [Seen(SimpleNamespace(), 0)]

    report = with_observers(Loop, Untidy)
    assert "missing-zero-grad" in report.passed
    with pytest.raises(NotChecked, match="cannot hold a SimpleNamespace"):
        report.run.measurements(Seen)


def test_a_run_is_not_healthy_once_one_of_our_own_observers_has_failed(monkeypatch):
    monkeypatch.setattr(parameter_updates, "_weights", lambda _: 1 / 0)
    report = watch(Loop, may_fail=True).report
    assert report.status == "unknown" and "parameters-not-in-optimizer" not in report.passed
    assert "ZeroDivisionError" in str(report.gaps)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_frozen_teacher_has_no_mode_and_hides_nothing():
    class Distils(Loop):
        def make_optimizer(self):
            self.teacher = torch.jit.freeze(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(8, 3)).eval()))
            return torch.optim.Adam([*self.model.stem.parameters(), *self.model.body.parameters()])

        def loss(self, x, y):
            return super().loss(x, self.teacher(x).argmax(1))

    assert watch(Distils).flagged == {"parameters-not-in-optimizer"}
