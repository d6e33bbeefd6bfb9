"""What the probe assumes of the private parts of torch. After an upgrade, a failure here names the part that moved."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.losses import LOSSES
from mlflow_doctor.collect.torch.patches import install
from mlflow_doctor.collect.torch.recording.loaders import Loaders
from mlflow_doctor.engine.probe import PROBE
from tests.observers.loops import Images, Loop, Regression, Tokens, observed, watch
from tests.versions import needs_torch


def test_a_change_in_place_raises_the_version():
    tensor = torch.ones(2)
    assert compat.version(tensor) + 1 == compat.version(tensor.mul_(2))


def test_only_a_function_mode_sees_a_value_being_read():
    loss = torch.ones((), requires_grad=True) * 2

    class Refuses(TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError

    with Refuses():
        assert (loss.ndim, loss.is_cpu, loss.tolist(), compat.count_function_modes()) == (0, True, 2, 0)
    with torch.device("cpu"):
        assert compat.count_function_modes() == 1


def test_an_operation_tells_its_order_its_settings_and_its_shape():
    scores = torch.ones(4, 3, requires_grad=True)
    graph = Graph([F.nll_loss(scores.log_softmax(-1), torch.zeros(4, dtype=torch.long))])
    (loss,), (softmax,) = graph.of("NllLoss"), graph.of("LogSoftmax")
    assert softmax.order < loss.order and softmax.shape == (4, 3)
    assert (loss.setting("ignore_index"), softmax.setting("dim")) == (-100, -1)


@pytest.mark.skipif(not compat.SHOWS_SAVED_HOOKS, reason="needs a torch whose saved tensors name their hooks")
def test_a_tensor_that_was_saved_under_a_hook_is_not_unpacked():
    x = torch.ones(2, requires_grad=True)
    plain, hooked = (Graph([each]).of("Exp")[0] for each in (x.exp(), checkpoint(torch.exp, x, use_reentrant=False)))
    assert plain.saved("result") is not None and hooked.saved("result") is None


def test_an_operations_lifetime_ends_with_its_graph():
    loss = torch.ones(1, requires_grad=True).exp()
    graph = Graph([loss])
    alive = graph.of("Exp")[0].lifetime()
    graph.release()
    loss.backward()
    assert alive() is not None
    del loss
    assert alive() is None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("order", ["sequential", "shuffled", "distributed"])
def test_a_loader_tells_its_length_and_each_batchs_rows(workers, drop_last, order):
    rows = list(range(23))
    sampler = DistributedSampler(rows, 2, 0) if order == "distributed" else None
    loader = DataLoader(rows, 5, order == "shuffled", sampler, num_workers=workers, drop_last=drop_last)
    seen = []

    def read():
        with pytest.MonkeyPatch.context() as patch:
            original = Loaders.note_batch
            patch.setattr(
                Loaders,
                "note_batch",
                lambda *given, **named: seen.append(original(*given, **named)) or seen[-1],
            )
            for batch in loader:
                assert (seen[-1][1].indices, seen[-1][0].length) == (batch.tolist(), len(loader))

    observed(read)
    assert len(seen) == len(loader)


@pytest.mark.parametrize(
    ("sampler", "length"), [(range(3), 1), (range(5), 1), (range(6), 2), ({0, 1, 2, 3, 4, 5}, None)]
)
def test_the_length_of_a_pass_is_known_after_its_first_batch_if_its_rows_are_listed(sampler, length):
    iterator = iter(DataLoader(range(6), 5, sampler=sampler))
    next(iterator)
    assert compat.batches_in_pass(iterator) == length


def test_a_subclass_of_tensor_can_be_a_parameter():
    class Own(torch.Tensor):
        def detach(self):
            return super().detach().as_subclass(Own)

    assert compat.is_parameter(nn.Parameter(torch.ones(1).as_subclass(Own))) and not compat.is_parameter(torch.ones(1))


def test_the_table_has_each_of_torchs_losses():
    public = [name for name in vars(F) if not name.startswith("_")]
    assert {name for name in public if name.endswith("_loss") or "cross_entropy" in name} <= LOSSES.keys()


@pytest.fixture
def older_autograd(monkeypatch):
    """Operations have no `_input_metadata`, and saved tensors no `unpack_hook`, as in torch 2.4."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    for method in ("__enter__", "__exit__"):
        monkeypatch.setattr(hooks, method, getattr(hooks, method))  # This takes our patch away afterwards.
    monkeypatch.setattr(compat, "RESULT_METADATA", "no_such_attribute")
    monkeypatch.setattr(compat, "SHOWS_SAVED_HOOKS", False)
    monkeypatch.setattr(compat, "HOOKED_REGIONS", type(compat.HOOKED_REGIONS)())
    install.OPTIONAL["saved tensors"](PROBE)


def test_an_older_autograd_has_no_hooked_tensor_unpacked(older_autograd):
    x = torch.ones(2, requires_grad=True)
    hooked = checkpoint(torch.exp, x, use_reentrant=False)
    assert Graph([hooked]).of("Exp")[0].saved("result") is None
    assert Graph([x.exp()]).of("Exp")[0].saved("result") is not None


def test_an_older_autograd_tells_the_shape_of_an_operand_that_is_broadcast(older_autograd):
    column, row = torch.ones(4, 1, requires_grad=True), torch.ones(4)
    graph = Graph([((column + 1).log() * row + column.bfloat16() - row / column.sum(1)).mean()])
    assert [graph.of(name)[-1].shape for name in ("Log", "ToCopy", "Sum", "Mul")] == [(4, 1), (4, 1), (4,), (4, 4)]


class SoftmaxTwice(Loop):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x).softmax(1), y)


class CrossesItsTargets(Regression):
    def loss(self, x, y):
        return (self.model(x) - y).pow(2).mean()


@pytest.mark.parametrize(
    ("loop", "rules"),
    [
        (Images, set()),
        (Tokens, set()),
        (SoftmaxTwice, {"double-softmax"}),
        (CrossesItsTargets, {"loss-shape-mismatch"}),
    ],
)
def test_an_older_autograd_fails_no_observer(older_autograd, loop, rules):
    watched = watch(type("Short", (loop,), {"epochs": 1}))
    assert watched.flagged == rules
    assert {"loss-shape-mismatch", "double-softmax"} - rules <= set(watched.report.passed)


def test_tf32_is_read_from_the_older_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not compat.allows_tf32()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert compat.allows_tf32()


@needs_torch("2.9", "fp32_precision is new")
def test_tf32_is_read_where_the_older_flags_raise():
    cudnn = torch.backends.cudnn
    try:
        cudnn.conv.fp32_precision = "ieee"
        assert compat.allows_tf32()
        cudnn.rnn.fp32_precision = "ieee"
        assert not compat.allows_tf32()
    finally:
        cudnn.allow_tf32 = True
