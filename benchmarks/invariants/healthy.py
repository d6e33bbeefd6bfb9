"""Four healthy pipelines, to be run at sizes that are drawn at random."""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.invariants.harness import Size, Training
from benchmarks.invariants.single import Classifier


def _fit(
    model: nn.Module,
    size: Size,
    x: Tensor,
    y: Tensor,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    *,
    per_epoch: bool = False,
    accumulate: int = 1,
    bf16: bool = False,
) -> Iterator[float]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], size.rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 0.9**at if per_epoch else min(1, at / 5))
    loader, taken = DataLoader(TensorDataset(x, y), size.batch, shuffle=True), 0
    while taken < size.steps * accumulate:
        model.train()
        for _, (inputs, targets) in zip(range(size.steps * accumulate - taken), loader, strict=False):
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = loss_of(model(inputs), targets)
            loss.backward()
            taken += 1
            if taken % accumulate == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                if not per_epoch:
                    scheduler.step()
                yield loss.item()
        if per_epoch:
            scheduler.step()
        with torch.no_grad():
            loss_of(model.eval()(x[:16]), y[:16])


def tabular(size: Size, broken: bool) -> Iterator[float]:
    x = torch.randn(500, 32)
    return _fit(Classifier(size), size, x, x[:, :4].argmax(1), F.cross_entropy, per_epoch=True)


def images(size: Size, broken: bool) -> Iterator[float]:
    sizes = [3] + [size.width // 2] * size.depth
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise(sizes)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(sizes[-1], 3))
    x = torch.rand(300, 3, 5, 5)
    return _fit(model, size, x, x.mean((2, 3)).argmax(1), F.cross_entropy, accumulate=2)


def language(size: Size, broken: bool) -> Iterator[float]:
    layers = [nn.TransformerEncoderLayer(size.width, 2, 2 * size.width, batch_first=True) for _ in range(size.depth)]
    parts = {"embed": nn.Embedding(40, size.width), "layers": nn.Sequential(*layers), "out": nn.Linear(size.width, 40)}
    model = nn.Sequential(OrderedDict(parts))
    model.out.weight = model.embed.weight
    nn.init.normal_(model.embed.weight, std=0.02)
    ids = torch.randint(40, (300, 4))
    return _fit(model, size, ids, (ids + 1) % 40, lambda out, y: F.cross_entropy(out.transpose(1, 2), y), bf16=True)


def fine_tuning(size: Size, broken: bool) -> Iterator[float]:
    model = Classifier(size)
    model.stem.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    x = torch.randn(400, 32)
    return _fit(model, size, x, x[:, :4].tanh(), F.mse_loss)


PIPELINES: list[Training] = [tabular, images, language, fine_tuning]


def varied_size(chance: random.Random) -> Size:
    return Size(
        steps=chance.choice([12, 30, 60]),
        width=chance.choice([8, 16, 32, 64]),
        depth=chance.randint(1, 4),
        batch=chance.choice([4, 8, 16, 50]),
        rate=10 ** chance.uniform(-4, -2),
        seed=chance.randrange(1000),
    )
