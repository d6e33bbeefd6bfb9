"""What a user pickles under the probe loads and works in a process that cannot import us."""

from tests.support import run_script
from tests.versions import DILL_COPIES_OPTIMIZERS

SAVING = """
import io, pickle, subprocess, sys, types
import cloudpickle, dill, torch
from mlflow_doctor import Doctor

class Own(torch.optim.SGD):
    def step(self):
        return super().step()

def doubled(x):
    return 2 * x

def train(count):
    for _ in range(count):
        own.zero_grad()
        model(doubled(torch.ones(2))).sum().backward()
        own.step()
    return model.bias.item()

def torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()

def dill_by_value(value):
    return dill.dumps(value, recurse=True)

def dill_by_name(value):
    return dill.dumps(value, byref=True)

with Doctor({"trace": ["doubled"]}, probe=True) as doctor:
    model = torch.nn.Linear(2, 1)
    own = Own(model.parameters(), 0.5)
    adam = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(adam, 1)
    scaler = torch.amp.GradScaler("cpu")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4, 2)), 2)
    for (x,) in loader:
        scaler.scale(model(x).sum()).backward()
        scaler.step(adam)
        scaler.update()
        scheduler.step()
    methods = [model.zero_grad, model.eval, adam.zero_grad, adam.state_dict, scheduler.step, scaler.update]
    everything = model, adam, scheduler, scaler, loader, methods
    ways = pickle.dumps, cloudpickle.dumps, torch_save, dill_by_value
    saved = {"things": {way.__name__ + way.__module__: way(everything) for way in ways}}
    saved["methods"] = dill_by_name([adam.zero_grad, adam.load_state_dict, adam.state_dict, adam.step])
    train(2)
    saved["functions"] = [cloudpickle.dumps(train), dill_by_value(train)]
    for copy, count in zip(saved["functions"], (3, 5)):
        dill.loads(copy)(count)
from mlflow_doctor.core.evidence.updates import OptimizerSteps
steps = [each.steps for each in doctor.report().run.measurements(OptimizerSteps)]
assert sorted(steps) == [2, 2, 3, 5], f"the copies that were loaded here went unwatched: {steps}"

saved["bias"] = train(4)
subprocess.run([sys.executable, "loading.py"], input=pickle.dumps(saved), check=True)
"""

LOADING = """
import sys
sys.modules["mlflow_doctor"] = None
import io, pickle, dill, torch

saved = pickle.load(sys.stdin.buffer)
for way, data in saved["things"].items():
    if way.startswith("torch_save"):
        model, adam, scheduler, scaler, loader, methods = torch.load(io.BytesIO(data), weights_only=False)
    else:
        model, adam, scheduler, scaler, loader, methods = dill.loads(data)
    before = model.bias.item()
    for (x,) in loader:
        scaler.scale(model(x).sum()).backward()
    scaler.step(adam)
    for method in methods:
        method()
    adam.load_state_dict(adam.state_dict())
    type("Further", (type(adam),), {"step": lambda self: None})(model.parameters()).step()
    assert model.bias.item() < before and model.bias.grad is None, way

zero_grad, load_state_dict, state_dict, step = dill.loads(saved["methods"])
load_state_dict(state_dict())
zero_grad()
for copy in saved["functions"]:
    assert abs(dill.loads(copy)(4) - saved["bias"]) < 1e-6
compiled = torch.compile(dill.loads(saved["functions"][0]), backend="eager")
assert abs(compiled(4) - saved["bias"]) < 1e-6
print("loaded")
"""


@DILL_COPIES_OPTIMIZERS
def test_models_optimizers_their_methods_and_traced_functions_load_without_us(tmp_path):
    (tmp_path / "loading.py").write_text(LOADING)
    assert run_script(SAVING, tmp_path).stdout.split() == ["loaded"]
