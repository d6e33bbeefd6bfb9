"""The errors that need one process. Where the original needs hardware or an old library, its effect is injected."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.invariants.harness import Size, Training

Batch = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.stem = nn.Linear(32, size.width)
        block = nn.Sequential(nn.Linear(size.width, size.width), nn.LayerNorm(size.width), nn.ReLU(), nn.Dropout(0.1))
        self.blocks = nn.Sequential(*(copy.deepcopy(block) for _ in range(size.depth)))
        self.head = nn.Linear(size.width, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))


def batches(size: Size) -> Iterator[Batch]:
    for _ in range(size.steps):
        x = torch.randn(size.batch, 32)
        yield x, x[:, :4].argmax(1)


def fit(model: nn.Module, size: Size, data: Iterable[Batch] | None = None, optimizer: Any = None) -> Iterator[float]:
    optimizer = optimizer or torch.optim.Adam(model.parameters(), size.rate)
    for x, y in batches(size) if data is None else data:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss.item()


def compiled_optimizer(size: Size, broken: bool) -> Iterator[float]:
    def backend(graph: Any, inputs: Any) -> Callable[..., Any]:
        return (lambda *tensors: ()) if broken else graph.forward

    torch.compiler.reset()
    model = Classifier(size)
    optimizer = torch.optim.SGD(model.parameters(), size.rate)
    optimizer.step = torch.compile(optimizer.step, backend=backend)
    return fit(model, size, optimizer=optimizer)


def stale_optimizer(size: Size, broken: bool) -> Iterator[float]:
    model = Classifier(size)
    early = torch.optim.Adam(model.parameters(), size.rate)
    for module in model.modules():  # as a wrapper does when it takes the parameters over
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone()))
    return fit(model, size, optimizer=early if broken else None)


def frozen_set(size: Size, broken: bool) -> Iterator[float]:
    model = Classifier(size)
    (model if broken else model.stem).requires_grad_(False)
    model.head.requires_grad_(True)
    return fit(model, size)


def no_zero_grad(size: Size, broken: bool) -> Iterator[float]:
    model = Classifier(size)
    optimizer = torch.optim.Adam(model.parameters(), size.rate)
    if broken:
        optimizer.zero_grad = lambda: None
    return fit(model, size, optimizer=optimizer)


class Synthetic(Dataset):
    def __init__(self, size: Size) -> None:
        self.length, self.chance = size.steps * size.batch, np.random.default_rng(size.seed)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> tuple[Any, int]:
        x = self.chance.standard_normal(32, np.float32)
        return x, int(x[:4].argmax())


def _seed_worker(worker: int) -> None:
    info = torch.utils.data.get_worker_info()
    info.dataset.chance = np.random.default_rng(info.seed)


def worker_seeds(size: Size, broken: bool) -> Iterator[float]:
    loader = DataLoader(Synthetic(size), size.batch, num_workers=2, worker_init_fn=None if broken else _seed_worker)
    return fit(Classifier(size), size, loader)


def autocast_dtype(size: Size, broken: bool) -> Iterator[float]:
    class Mixed(Classifier):
        def forward(self, x: Tensor) -> Tensor:
            with torch.autocast("cpu", torch.bfloat16):
                hidden = self.blocks(self.stem(x))
                with torch.autocast("cpu", torch.bfloat16, enabled=not broken):  # an operator that misses the cast
                    return self.head(hidden.float())

    return fit(Mixed(size), size)


def dropout_in_eval(size: Size, broken: bool) -> Iterator[float]:
    class Attending(Classifier):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(F.dropout(x, 0.1, training=broken or self.training))

    model = Attending(size)
    held_out = torch.randn(size.batch, 32)
    yield from fit(model, size)
    with torch.no_grad():
        model.eval()(held_out)


class Processor:
    def __init__(self, broken: bool) -> None:
        self.broken = broken

    def __call__(self, images: list[Any]) -> dict[str, Tensor]:
        return {"pixel_values": torch.stack(images[:1] if self.broken else images)}


def processor_batch(size: Size, broken: bool) -> Iterator[float]:
    processor = Processor(broken)
    processed = (processor(list(x))["pixel_values"] for x, _ in batches(size))
    return fit(Classifier(size), size, ((x, x[:, :4].argmax(1)) for x in processed))


class Writer(Classifier):
    overrun = 0

    def generate(self, prompt: Tensor, max_new_tokens: int) -> Tensor:
        for _ in range(max_new_tokens + self.overrun):
            prompt = torch.cat([prompt, self(F.one_hot(prompt[:, -1], 32).float()).argmax(1, keepdim=True)], 1)
        return prompt


def generation_length(size: Size, broken: bool) -> Iterator[float]:
    model = Writer(size)
    model.overrun = int(broken)
    yield from fit(model, size)
    with torch.no_grad():
        model.eval().generate(torch.randint(4, (size.batch, size.depth)), max_new_tokens=size.steps // 2)


class Initialised(Classifier):
    def init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)


def repeated_initialisation(size: Size, broken: bool) -> Iterator[float]:
    model = Initialised(size)
    if broken:  # as when each nested model initialises its own parts too
        model.blocks.apply(model.init_weights)
    return fit(model.apply(model.init_weights), size)


CASES: dict[str, Training] = {
    "a compiled optimizer updates nothing": compiled_optimizer,
    "the optimizer holds parameters that the model no longer uses": stale_optimizer,
    "the wrong parameters are frozen": frozen_set,
    "no zero_grad": no_zero_grad,
    "DataLoader workers share a NumPy seed": worker_seeds,
    "the output is not of the autocast dtype": autocast_dtype,
    "dropout is active in eval mode": dropout_in_eval,
    "a processor returns a batch of 1": processor_batch,
    "generate passes max_new_tokens": generation_length,
    "weights are initialised several times": repeated_initialisation,
}
TRACE = [f"{__name__}.{name}" for name in ("Processor.__call__", "Writer.generate", "Initialised.init_weights")]
