"""What the probe touches is bounded, however deep, wide or large the user's model is."""

import threading
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from mlflow_doctor.collect.torch import compat, tensors
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.recording.survey import MOST_FOLLOWED
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import ParameterGroup
from tests.observers.loops import observed


def depth_walked(depths):
    value = torch.ones(1, requires_grad=True)
    for _ in range(20_000):
        value = value * 1
    graph = Graph([value])
    depths.append((len(graph.of("Mul")), graph.is_partial))
    graph.release()


def test_the_walk_stops_far_short_of_what_the_threads_stack_could_free():
    depths, earlier = [], threading.stack_size(1 << 20)
    try:
        (thread := threading.Thread(target=depth_walked, args=(depths,))).start()
    finally:
        threading.stack_size(earlier)
    thread.join()
    depth_walked(depths)
    (small, is_partial), (large, _) = depths
    assert is_partial and small <= 513 and small < large <= 3001


def test_a_float16_norm_beyond_its_range_copies_only_small_pieces():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if getattr(result, "dtype", None) is torch.float32 else 0)
            return result

    gradient, sizes = torch.full((2048, 2048), 100, dtype=torch.float16), []
    with Sizes():
        assert tensors.norms([gradient]) == pytest.approx([204_800], rel=1e-3)
    assert 0 < max(sizes) <= gradient.numel() / 16


def test_only_some_of_very_many_tensors_are_followed():
    def train():
        weights = nn.ParameterList(torch.ones(1) for _ in range(3000))
        optimizer = torch.optim.SGD(weights, 0.1)
        for _ in range(2):
            torch.cat(list(weights)).sum().backward()
            optimizer.step()

    loop = observed(train)
    assert (
        loop[LoopCounts].parameter_count == 3000
        and sum(each.tensors for each in loop.all(ParameterGroup)) == MOST_FOLLOWED
    )


def test_no_code_of_a_batch_is_run():
    class Lazy(Mapping):
        def __getitem__(self, key=None):
            reads.append(key)
            return torch.ones(2, 2)

        __iter__ = __len__ = __getattr__ = __getitem__

    def train():
        model = nn.Linear(2, 2)
        for batch in DataLoader(range(4), collate_fn=lambda _: Lazy()):
            model(batch["x"]).sum().backward()

    reads = []
    assert observed(train)[LoopCounts].backwards == 4 and reads == ["x"] * 4


def test_cudas_check_for_synchronisation_is_off_for_our_reads_alone(monkeypatch):
    modes = [2]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with pytest.raises(ZeroDivisionError):
        compat.unnoticed(lambda: 1 / modes[-1])
    assert modes == [2, 0, 2]
