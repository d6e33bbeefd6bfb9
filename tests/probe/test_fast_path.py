"""The fast path only saves time: the evidence is what the recorder would have found alone."""

import pytest

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.torch.fast_path import FastPath
from mlflow_doctor.collect.torch.recorder import Recorder
from tests.probe import test_look_alikes as healthy
from tests.probe.loops import Images, Loop, Sliced, Tokens, watch

CLOCKED = {"stretches", "peak_memory", "opened_at", "start", "end", "starting_seconds"}


class Spikes(Loop):
    def loss(self, x, y):
        return super().loss(x, y) * (3 if self.step == 45 else 1)


@pytest.fixture(autouse=True)
def only_the_opening_samples(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: False)


def evidence(loop):
    found = watch(loop, detectors=[]).report.run.evidence["loop"]
    measurements = {
        kind: [{name: value for name, value in record.items() if name not in CLOCKED} for record in records]
        for kind, records in found["measurements"].items()
    }
    return {key: found[key] for key in ("steps", "backwards", "epochs", "sampled_steps")} | measurements


@pytest.mark.parametrize(
    "loop",
    [Spikes, Sliced, Images, Tokens, healthy.Gan, healthy.CheckpointedReentrant, healthy.PseudoLabelsEachStep],
)
def test_the_evidence_is_the_same_without_it(monkeypatch, loop):
    with_fast_path = evidence(loop)
    monkeypatch.setattr(FastPath, "choose", lambda *_: None)
    assert with_fast_path == evidence(loop)


def test_a_routine_step_does_not_reach_the_recorder(monkeypatch):
    heard, receive = set(), Recorder.receive
    monkeypatch.setattr(Recorder, "receive", lambda self, *call: (heard.add(self.loop.step), receive(self, *call)))
    watch(Loop, detectors=[])
    assert heard & {*range(42, 60)} == {52, 53}  # The light check, and the backward after it.
