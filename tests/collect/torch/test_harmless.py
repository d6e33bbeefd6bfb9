"""The probe changes nothing: not results, not compilation, not warnings, and not how long anything lives."""

import copy
import gc
import inspect
import io
import json
import os
import pickle
import sys
import threading
import warnings
import weakref

import dill
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mlflow_doctor import collect, observers
from mlflow_doctor.collect.torch import compat, graph, tensors
from mlflow_doctor.collect.torch.patches import install
from mlflow_doctor.collect.torch.recording.handlers import backward
from mlflow_doctor.collect.torch.recording.instances import instances_of
from mlflow_doctor.collect.torch.records.schedule import Rates
from mlflow_doctor.core import storage
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.forward import SameBatch
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import ParameterGroup
from mlflow_doctor.engine.probe import PROBE
from mlflow_doctor.rules.loop import (
    DeadUnits,
    DoubleSoftmax,
    EvaluatingInTrainMode,
    LabelsAllIgnored,
    UnnormalizedInputs,
)
from mlflow_doctor.testing import assert_skipped, make_run
from tests.observers.loops import Images, Loop, Net, Sliced, Tokens, collected, observed, started, watch
from tests.support import run_script
from tests.versions import DILL_COPIES_OPTIMIZERS


def ignore(step, **metrics):
    pass


def take_steps(model, count, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(count):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(4, 8)), torch.randint(3, (4,))).backward()
        optimizer.step()


# Run twice in fresh processes, since hooks are never taken out again and Dynamo caches across a process.
EVERYTHING = """
import functools, hashlib, json, os, random, sys, warnings
from mlflow_doctor.engine import probe
probe.install_probe()
assert "torch" not in sys.modules
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, TensorDataset
from mlflow_doctor import Config, RunContext

torch.set_num_threads(1)
is_on = os.environ["MLFLOW_DOCTOR"] == "on"
assert hasattr(torch.autograd.backward, "__wrapped__") == is_on
results = {}

def train(case):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    torch._dynamo.reset(), counters.clear()
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
    model.register_parameter("spare", nn.Parameter(torch.zeros(2)))
    kind = {"subclass": Subclass, "unbroken": Signed}.get(case)
    kind = kind or functools.partial(torch.optim.AdamW, fused=case == "fused")
    optimizer = kind(model.parameters(), torch.tensor(0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.randint(3, (64,))), 8, shuffle=True)
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs) if case == "model" else module.forward

    forward = torch.compile(model, backend=backend, fullgraph=True) if case == "model" else model
    update = optimizer.step
    if case in ("optimizer", "method", "subclass", "unbroken"):
        update = torch.compile(update if case == "method" else lambda: optimizer.step(), backend=backend)

    def step(x, y):
        model.zero_grad()
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=case == "autocast"):
            loss = F.cross_entropy(forward(x), y)
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        update()

    step = torch.compile(step, backend=backend) if case == "step" else step
    if case == "eager":
        scheduler.step()  # torch warns of this, and must go on pointing at this line
    for epoch in range(4):
        model.train()
        for batch in loader:
            step(*batch)
            scheduler.step()
        with torch.no_grad():
            forward.eval()(batch[0])
    state = [each.numpy().tobytes() for each in (*model.state_dict().values(), torch.get_rng_state())]
    digest = hashlib.sha256(b"".join(state) + repr((random.getstate(), np.random.get_state())).encode()).hexdigest()
    return {"state": digest, "graphs": len(graphs), "breaks": sum(counters["graph_break"].values())}

class Subclass(torch.optim.AdamW):
    def step(self):
        return super().step()

class Signed(torch.optim.Optimizer):  # its step has no graph break
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each -= each.grad.sign() * self.param_groups[0]["lr"]

class Scripted(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            y = x * 2
        return y + x

for case in ("eager", "fused", "autocast", "model", "optimizer", "method", "step", "subclass", "unbroken"):
    collector = probe.loop_collector(RunContext("", Config()))
    is_on and collector.start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results[case] = train(case)
        torch.jit.script(Scripted())(torch.ones(1))
    collector.stop()
    results[case]["warnings"] = sorted({(str(each.message), each.filename, each.lineno) for each in caught})
    if is_on and case != "unbroken":
        from mlflow_doctor.core.evidence.store import EvidenceStore
        loop = EvidenceStore(collector.collect(True)).to_dict()["given"]
        missing = {each["what"] for each in loop.get("missing", ())}
        if case == "model" and torch.__version__ < "2.5":  # It does not say what dtype a compiled region returns.
            missing -= {"compute_dtype", "output_dtype"}
        assert loop["loop"][0]["steps"] == 32 and not missing, (case, loop["loop"], loop.get("missing"))
        assert {each["state"] for each in loop["parameters"]} >= {"updated", "no-gradient"}, case
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def on_and_off(tmp_path_factory):
    """Both scripts in one process, since importing Dynamo takes longer than either. Each prints one line."""
    folder = tmp_path_factory.mktemp("compiled")
    return [run_script(EVERYTHING + COMPILED_DIRECTLY, folder, MLFLOW_DOCTOR=switch) for switch in ("on", "off")]


@pytest.mark.trial
def test_results_graphs_breaks_and_warnings_are_the_same_with_and_without(on_and_off):
    on, off = on_and_off
    results, without = (json.loads(done.stdout.splitlines()[0]) for done in on_and_off)
    assert results == without
    assert len(on.stderr.splitlines()) <= len(off.stderr.splitlines())
    assert results["model"]["graphs"] == 2 and results["step"]["graphs"] > 1
    assert results["optimizer"]["breaks"] > 0 and results["unbroken"]["graphs"] > 0
    assert any("before `optimizer.step()`" in warning[0] for warning in results["eager"]["warnings"])


COMPILED_DIRECTLY = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
weights, optimizer, utils = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1), torch.nn.utils
calls = {  # the function, whether it compiles whole, and its arguments
    "optimizer.zero_grad": (optimizer.zero_grad, False),
    "model.zero_grad": (model.zero_grad, True, False),
    "model.eval": (model.eval, True),
    "clip by value": (utils.clip_grad_value_, True, weights, 0.1),
    "clip by norm": (utils.clip_grad_norm_, True, weights, 0.1),
    "plateau": (torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step, False, 1.0),
    "next batch": (iter(torch.utils.data.DataLoader(torch.ones(20))).__next__, False),
}
if torch.__version__ >= "2.6":
    calls["clip with norm"] = (utils.clip_grads_with_norm_, True, weights, 0.1, torch.tensor(2.0))
results = {}
for name, (function, whole, *arguments) in calls.items():
    collector, graphs = probe.loop_collector(RunContext("", Config())), []
    os.environ["MLFLOW_DOCTOR"] == "on" and collector.start()
    torch._dynamo.reset(), counters.clear()
    whole = whole and torch.__version__ >= "2.5"  # Torch 2.4 breaks these graphs, with us or without.
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=whole)
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        compiled(*arguments)
        optimizer.step()
    collector.stop()
    results[name] = [len(graphs), sum(counters["graph_break"].values()), model.weight.tolist()]
print(json.dumps(results))
"""


@pytest.mark.trial
def test_what_we_wrap_can_itself_be_given_to_compile(on_and_off):
    on, off = (json.loads(done.stdout.splitlines()[1]) for done in on_and_off)
    for name, (graphs, breaks, weights) in off.items():
        assert (on[name][0], on[name][2]) == (graphs, weights) and on[name][1] <= breaks, name
    if torch.__version__ < "2.5":
        pytest.skip("needs torch 2.5: an older one breaks the graph of a module's method, which we run uncompiled")
    assert on == off
    assert on["clip by value"][:2] == [1, 0] and on["optimizer.zero_grad"][:2] == [0, 1]


MADE_BEFORE_THE_PROBE = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
update = torch.compile(optimizer.step, backend="eager")
from mlflow_doctor import Doctor
with Doctor(probe=True) as doctor:
    for _ in range(40):
        optimizer.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        update()
from mlflow_doctor.core.evidence.loop import LoopCounts
print(doctor.report().run.evidence[LoopCounts].steps)
"""


@pytest.mark.trial
def test_a_step_that_was_compiled_before_the_probe_woke_is_seen(tmp_path):
    assert run_script(MADE_BEFORE_THE_PROBE, tmp_path).stdout.split()[-1] == "40"


def test_a_watched_model_copies_pickles_and_saves_as_it_would_have():
    def saved():
        torch.manual_seed(0)
        model = Net()
        model.spare = nn.Linear(2, 2)  # so that the search for modules that run is made too
        optimizer = torch.optim.Adam(model.parameters())
        sizes = []
        for _ in range(6):
            take_steps(model, 1, optimizer)
            torch.save((model, optimizer), file := io.BytesIO())
            again = pickle.loads(pickle.dumps(copy.deepcopy(model)))
            sizes.append((len(file.getvalue()), [sorted(vars(each)) for each in again.modules()]))
        return sizes

    without, seen = saved(), []
    assert observed(lambda: seen.extend(saved()))[LoopCounts].steps == 6
    assert seen == without


def test_a_deleted_model_is_freed_at_once_while_the_run_is_open():
    def train():
        loop = Loop(ignore)
        take_steps(loop.model, 2, loop.optimizer)
        parameter = next(loop.model.parameters())
        references = [weakref.ref(each) for each in (loop.model, loop.optimizer, parameter, parameter.grad, loop.x)]
        del loop, parameter
        assert [each() for each in references] == [None] * 5

    take_steps(Net(), 1)  # torch's lazy imports leave cycles around the first optimizer
    gc.disable()
    try:
        assert ParameterGroup in observed(train)
    finally:
        gc.enable()


def test_every_tensor_of_a_watched_loop_can_be_swapped():
    def train():
        loop = Images(ignore)
        twin = copy.deepcopy(loop.model)
        for count in (1, 3):
            for _ in range(count):
                loop.model.train()
                loop.train_step(loop.x[:8], loop.y[:8])
            for model in (loop.model, twin):
                model.double().float().load_state_dict(copy.deepcopy(model.state_dict()))

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert observed(train)[LoopCounts].steps == 64
        tensor = torch.ones(1)
        theirs = weakref.ref(tensor)
        with pytest.raises(RuntimeError, match="has weakref"):
            torch.utils.swap_tensors(theirs(), torch.ones(1))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class WithAFrozenPart(Net):
    def forward(self, x):
        with torch.no_grad():
            x = self.stem(x)
        return self.head(self.body(x))


class CallLog(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("count", [0, 3, 30])
def test_nothing_of_ours_shows_in_an_export_a_trace_or_a_mode(count):
    def recorded():
        model, x = WithAFrozenPart(), torch.ones(2, 8)
        with CallLog() as log:
            take_steps(model, count)
        exported = torch.export.export(model.eval(), (x,))
        traced = torch.jit.trace(model, x)
        seen.append((log.calls, exported.graph_module.code, [node.kind() for node in traced.inlined_graph.nodes()]))

    seen = []
    recorded()
    observed(recorded)
    assert seen[0] == seen[1]


@DILL_COPIES_OPTIMIZERS
def test_what_we_wrap_can_be_copied_by_dill():
    def train():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        take_steps(model, 2, optimizer)
        assert dill.loads(dill.dumps(optimizer, recurse=True)).defaults == optimizer.defaults

    observed(train)


def test_what_we_wrap_keeps_its_arguments():
    observed(lambda: take_steps(Net(), 2))
    assert inspect.getfullargspec(nn.Module.zero_grad).args == ["self", "set_to_none"]


def calls_backward(x):
    torch.autograd.backward([x.sum()])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_call_of_backward_can_be_scripted():
    x = torch.ones(2, requires_grad=True)
    observed(lambda: torch.jit.script(calls_backward)(x))
    assert x.grad.tolist() == [1, 1]


def test_the_search_for_models_keeps_nothing_alive_and_wakes_no_proxy():
    class Proxy:
        @property
        def __class__(self):
            raise AssertionError("its code was run")

    proxy, model = Proxy(), nn.Identity()
    reference = weakref.ref(proxy)
    assert any(each is model for each in instances_of(nn.Module))
    del proxy
    assert reference() is None


def test_an_unsampled_step_reads_no_tensor_but_a_loss_that_is_on_the_cpu():
    def spy(frame, event, function):
        is_ours = frame.f_code.co_filename.startswith(
            (os.path.dirname(collect.__file__), os.path.dirname(observers.__file__))
        )
        if event == "c_call" and is_ours:
            owner = getattr(function, "__self__", None)
            if isinstance(owner, torch.Tensor) or getattr(function, "__module__", "") == "torch":
                calls.append(function.__name__)

    class Spied(Loop):
        def train_step(self, x, y):
            calls.clear()
            was_sampling = is_sampling()
            loss = super().train_step(x, y)
            (sampled if was_sampling or is_sampling() else idle).append(list(calls))
            return loss

    def is_sampling():
        return collector.recorder is None or collector.recorder.loop.sampler.is_sampling

    collector, calls, idle, sampled = started(), [], [], []
    sys.setprofile(spy)
    try:
        Spied(ignore)
    finally:
        sys.setprofile(None)
        collector.stop()
    assert len(idle) > 10 and "index_select" in sampled[1]
    assert {name for step in idle for name in step} <= {
        "tolist",
        "is_inference",
        "is_grad_enabled",
        "numel",
        "untyped_storage",
    }
    assert all(step.count("tolist") == 1 for step in idle)


def test_a_checkpoint_is_not_run_an_extra_time():
    def forwards():
        model, count = Net(), []
        model.body.register_forward_pre_hook(lambda *_: count.append(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(4):
            hidden = checkpoint(model.body, torch.randn(4, 8), use_reentrant=False)
            F.cross_entropy(model.head(hidden), torch.randint(3, (4,))).backward()
            optimizer.step()
        counts.append(len(count))

    counts = []
    forwards()
    assert observed(forwards)[LoopCounts].steps == 4
    assert counts == [8, 8]


def test_the_users_exceptions_get_through_and_the_probe_carries_on():
    def train():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.ones(1).backward()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        take_steps(model, 5, optimizer)

    loop = observed(train)
    assert loop[LoopCounts].steps == 5
    assert {group.state for group in loop.all(ParameterGroup)} == {"updated"}


def test_a_failure_of_the_probe_never_reaches_the_loop(monkeypatch):
    monkeypatch.setattr(Rates, "read", lambda *_: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loop = observed(lambda: take_steps(Net(), 8))
    assert "ZeroDivisionError" in loop.lacks(LoopCounts)
    assert torch.is_grad_enabled()


def test_without_a_private_api_the_rules_that_need_it_are_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(backward, "Graph", lambda roots: roots[0].no_such_attribute if roots else graph.Graph([]))
    loop = observed(lambda: take_steps(Net(), 10))
    assert "no_such_attribute" in assert_skipped(DoubleSoftmax, make_run(evidence=loop))
    assert {group.state for group in loop.all(ParameterGroup)} == {"updated"}


@pytest.mark.parametrize("rule", [DeadUnits, LabelsAllIgnored, UnnormalizedInputs])
def test_a_torch_that_hides_its_saved_tensors_is_a_listed_skip(monkeypatch, capsys, rule):
    monkeypatch.setattr(compat, "SHOWS_SAVED_HOOKS", False)
    monkeypatch.setattr(compat, "HOOKED_REGIONS", type(compat.HOOKED_REGIONS)())
    loop = observed(lambda: take_steps(Net(), 10))
    assert "safe to read" in assert_skipped(rule, make_run(evidence=loop))
    assert "failed" not in capsys.readouterr().err


def test_a_hook_that_cannot_be_installed_is_a_listed_skip(monkeypatch):
    monkeypatch.setattr(PROBE, "unobserved", {})
    monkeypatch.setattr(install, "OPTIONAL", {"evaluation": lambda probe: torch.no_such_hook})
    install.install_optional(PROBE)
    loop = observed(lambda: Loop(ignore))
    assert "no_such_hook" in assert_skipped(EvaluatingInTrainMode, make_run(evidence=loop))


def test_a_profiler_of_the_users_is_left_in_place():
    def profile(*_):
        pass

    model = Net()
    model.spare = nn.Linear(2, 2)
    sys.setprofile(profile)
    try:
        observed(lambda: take_steps(model, 6))
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    observed(lambda: take_steps(model, 3))  # ends while ours is set
    assert sys.getprofile() is None


def test_freed_storage_and_tensors_without_values_are_never_read():
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    unreadable = [freed, torch.ones(3, device="meta"), torch.ones(0), torch.ones(3).to_sparse(), torch.ones(3).cfloat()]
    assert [tensors.readable(each) for each in unreadable] == [None] * 5


def test_the_newest_run_owns_the_loop_and_a_restarted_one_carries_on():
    outer, model = started(), Net()
    take_steps(model, 2)
    assert observed(lambda: take_steps(model, 3))[LoopCounts].steps == 3
    take_steps(model, 2)
    outer.stop()
    take_steps(model, 5)
    outer.start()
    take_steps(model, 1)
    outer.stop()
    assert collected(outer)[LoopCounts].steps == 5


def test_threads_that_each_have_a_run_are_kept_apart():
    def trial(count):
        collector = started()
        barrier.wait()
        take_steps(Net(), count)
        barrier.wait()
        collector.stop()
        seen[count] = collected(collector)[LoopCounts].steps

    barrier, seen = threading.Barrier(2), {}
    threads = [threading.Thread(target=trial, args=(count,)) for count in (15, 40)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {15: 15, 40: 40}


def test_a_run_without_training_has_no_observations():
    assert not observed(lambda: Net().eval()(torch.ones(1, 8)))


def test_the_setting_turns_the_probe_off():
    with pytest.raises(AssertionError, match="no PyTorch loop"):
        watch(Sliced, {"probe": False})


def test_observations_stay_small_for_a_model_of_many_differently_named_tensors():
    def train():
        names = [f"{'a_rather_long_name_' * 5}{chr(97 + at % 26)}{chr(97 + at // 26)}" for at in range(600)]
        model = nn.Sequential()
        for name in names:
            model.add_module(name, nn.Linear(8, 8))
        take_steps(model, 3)

    assert len(storage.dumps(observed(train).to_dict(), indent=None)) < 200_000


def test_observations_hold_no_data():
    class Secret(Tokens):
        def make_data(self):
            ids = torch.full((160, 6), 287)
            return ids, ids

    loop = observed(lambda: Secret(ignore))
    assert "287" not in repr([loop.all(Fact), loop.all(SameBatch)]).replace(__file__, "")


def test_what_the_walk_assumes_of_autograd():
    weight, x = nn.Parameter(torch.ones(3, 8)), torch.ones(4, 8)
    walked = graph.Graph([F.cross_entropy(F.linear(x, weight), torch.zeros(4, dtype=torch.long))])
    ((reached, _),), (entry,) = walked.parameters(), walked.entries()
    assert reached is weight and entry.weight is weight and entry.data is x
    assert {"NllLoss", "LogSoftmax", "Mm"} <= walked.nodes.keys()


RELEASED_PICKLES = {
    "probe.attach.audience": ["AUDIENCE"],
    "probe.attach.step_hooks": ["_watched"],
    "probe.attach.wrapping": ["_callee", "_framed", "never_compiled", "no_shortcut", "tell"],
    "torch.hooks": ["_note_load"],
    "torch.router": ["ROUTER"],
    "torch.step_hooks": ["_watched"],
    "torch.wrappers": ["_callee", "_framed", "never_compiled", "tell"],
}


def test_what_an_optimizer_that_an_earlier_release_pickled_refers_to_still_loads():
    for module, names in RELEASED_PICKLES.items():
        for name in names:
            assert dill.loads(f"cmlflow_doctor.collect.{module}\n{name}\n.".encode()) is not None
        assert dill.loads(f"cdill._dill\n_import_module\n(Vmlflow_doctor.collect.{module}\ntR.".encode()) is not None
