"""The short way through routine steps sees exactly what the long way would."""

from dataclasses import dataclass
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, default_collate

from mlflow_doctor.collect.probe.recording.recorder import Recorder
from mlflow_doctor.collect.probe.recording.schedule import Schedule
from mlflow_doctor.collect.probe.recording.watch import Watch
from tests.probe.loops import Net, data, observed

STEPS = 90


@dataclass
class Recipe:
    accumulation: int = 1
    optimizers: str = "one"
    has_loader: bool = True
    has_norm: bool = False
    has_average: bool = False
    has_scaler: bool = False
    augments: bool = False
    validation: str = "none"
    trouble: str = "none"
    onset: int = 50

    def train(self):
        torch.manual_seed(0)
        self.model, self.x, self.y = Net(norm=self.has_norm), *data(184)
        parameters = list(self.model.parameters())
        parts = [parameters] if self.optimizers == "one" else [parameters[:2], parameters[2:]]
        optimizers = [torch.optim.SGD(part, 0.01) for part in parts]
        self.scaler = torch.amp.GradScaler("cpu", enabled=self.has_scaler)
        average, batches = parameters[0].detach().clone(), self.batches()
        for self.step in range(STEPS):
            rounds = [[each] for each in optimizers] if self.optimizers == "in turn" else [optimizers]
            for turn, stepping in enumerate(rounds):
                if not self.has("no zeroing"):
                    self.model.zero_grad()
                for _ in range(self.accumulation + turn):
                    self.backward(*next(batches))
                for optimizer in () if self.has("no step") else stepping:
                    self.scaler.step(optimizer)
                self.has("no step") or self.scaler.update()
            if self.has_average:
                with torch.no_grad():
                    average.lerp_(parameters[0], 0.1)
            if self.step % 31 == 30:
                self.validate()

    def has(self, trouble):
        return self.trouble == trouble and self.step >= self.onset

    def batches(self):
        loader = DataLoader(TensorDataset(self.x, self.y), 8, shuffle=True, collate_fn=self.collate)
        for _ in count():
            yield from loader if self.has_loader else zip(self.x.split(8), self.y.split(8), strict=True)

    def collate(self, examples):
        x, y = default_collate(examples)
        if self.augments:
            with torch.no_grad():
                x = x + 0.01 * torch.randn_like(x)
        return x, y

    def backward(self, x, y):
        self.model.training = not self.has("eval mode")
        factor = {"jump": 1e3, "overflow": float("inf")}.get(self.trouble, 1) if self.step == self.onset else 1
        self.scaler.scale(F.cross_entropy(self.model(x), y) * factor).backward()

    def validate(self):
        if self.validation == "in eval mode":
            self.model.eval()
        if self.validation != "none":
            with torch.set_grad_enabled(self.validation == "with gradients"):
                self.model(self.x)
        self.model.train()


recipes = st.builds(
    Recipe,
    accumulation=st.integers(1, 3),
    optimizers=st.sampled_from(["one", "together", "in turn"]),
    has_loader=st.booleans(),
    has_norm=st.booleans(),
    has_average=st.booleans(),
    has_scaler=st.booleans(),
    augments=st.booleans(),
    validation=st.sampled_from(["none", "in eval mode", "in train mode", "with gradients"]),
    trouble=st.sampled_from(["none", "no zeroing", "no step", "eval mode", "jump", "overflow"]),
    onset=st.integers(20, 70),
)


def without_times(value):
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if key not in ("times", "start", "end")}
        return {key: without_times(each) for key, each in kept.items() if (key, type(each)) != ("since", float)}
    return [without_times(each) for each in value] if isinstance(value, list) else repr(value)


@settings(max_examples=30, phases=[Phase.generate])  # shrinking would take minutes
@given(recipes)
def test_the_record_is_the_same_with_and_without_coasting(recipe):
    coasted = observed(recipe.train)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "_begin_coast", lambda _: None)
        assert without_times(coasted) == without_times(observed(recipe.train))
    assert coasted["steps"] >= 20


@pytest.mark.parametrize(
    "changes",
    [{}, {"accumulation": 3}, {"optimizers": "together"}, {"optimizers": "in turn"}, {"has_norm": True},
     {"has_average": True}, {"has_scaler": True}, {"has_loader": False}, {"augments": True}],
    ids=str,
)  # fmt: skip
def test_most_backwards_of_a_steady_loop_take_the_short_way(changes, monkeypatch):
    def counting(watch, event, *details):
        told.append(event == "before_backward" and recipe.step >= 30)
        tell(watch, event, *details)

    recipe, told, tell = Recipe(**changes), [], Watch.tell
    monkeypatch.setattr(Watch, "tell", counting)
    monkeypatch.setattr(Schedule, "_can_afford", lambda *_: False)
    backwards = observed(recipe.train)["backwards"] * (STEPS - 30) / STEPS
    assert 0 < sum(told) < backwards / 3
