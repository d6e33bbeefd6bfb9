"""Seeded, real, small trainings: healthy, or with one planted fault. All data is generated here."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Row = tuple[int, dict[str, float]]
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]

SCHEDULES = ("constant", "cosine", "one_cycle", "restarts", "step_decay", "long_warmup")
# Each fault, and the rules that would be a right diagnosis of it.
FAULTS = {
    "nan_batch": {"non-finite"},
    "bad_batches": {"loss-spike", "divergence", "gradient-explosion", "non-finite"},
    "lr_jump": {"lr-anomaly", "lr-too-high", "divergence", "loss-spike", "non-finite"},
    "lr_dies": {"lr-anomaly", "not-learning"},
    "lr_too_low": {"lr-too-low", "not-learning"},
    "no_step": {"not-learning"},
    "labels_masked": {"loss-collapse", "gradient-vanishing"},
    "gradient_ascent": {"divergence", "non-finite", "lr-too-high", "gradient-explosion"},
    "tiny_dataset": {"overfitting"},
}


@dataclass
class Task:
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    loss: Loss
    lr: float


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def _cross_entropy(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), targets)


def _squared_error(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs), targets)


def classifier() -> Task:
    inputs = torch.randn(20_000, 16)
    scores = inputs @ torch.randn(16, 7) + torch.randn(20_000, 7)
    return Task(_mlp(16, 64, 64, 7), inputs, scores.argmax(1), _cross_entropy, 2e-3)


def easy_classifier() -> Task:
    """Its loss ends near zero, with bursts over several decades."""
    targets = torch.randint(4, (20_000,))
    inputs = torch.randn(4, 12)[targets] * 1.3 + torch.randn(20_000, 12)
    return Task(_mlp(12, 48, 4), inputs, targets, _cross_entropy, 3e-3)


def regression() -> Task:
    inputs = torch.randn(20_000, 8)
    targets = 40 * (inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3].sin() + 0.4 * torch.randn(20_000, 1))
    return Task(_mlp(8, 64, 64, 1), inputs, targets, _squared_error, 5e-3)


def likelihood() -> Task:
    """A Gaussian negative log-likelihood, which goes below zero."""
    inputs = torch.randn(20_000, 6)
    targets = inputs[:, :1].tanh() + 0.05 * torch.randn(20_000, 1)

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        mean, log_sigma = model(x).chunk(2, 1)
        return (log_sigma + 0.5 * ((y - mean) / log_sigma.exp()) ** 2).mean()

    return Task(_mlp(6, 48, 2), inputs, targets, loss, 1e-3)


def diffusion() -> Task:
    """Noise prediction, with one noise level a batch, which makes the loss swing widely."""
    angles = torch.rand(20_000, 1) * 2 * math.pi
    points = torch.cat([angles.cos(), angles.sin()], 1)

    def loss(model: nn.Module, x: Tensor, _: Tensor) -> Tensor:
        level = torch.rand(1 if torch.is_grad_enabled() else len(x), 1).expand(len(x), 1)
        noise = torch.randn_like(x)
        return F.mse_loss(model(torch.cat([(1 - level).sqrt() * x + level.sqrt() * noise, level], 1)), noise)

    return Task(_mlp(3, 64, 64, 2), points, points, loss, 2e-3)


def fine_tune() -> Task:
    """A trained classifier, moved to slightly different labels at a low rate."""
    task = classifier()
    optimizer = torch.optim.Adam(task.model.parameters(), 5e-3)
    for picks in torch.randint(len(task.inputs), (300, 64)):
        optimizer.zero_grad()
        task.loss(task.model, task.inputs[picks], task.targets[picks]).backward()
        optimizer.step()
    moved = (task.targets == 0) & (task.inputs[:, 0] > 1)
    return Task(task.model, task.inputs, torch.where(moved, 1, task.targets), task.loss, 3e-4)


TASKS = {task.__name__: task for task in (classifier, easy_classifier, regression, likelihood, diffusion, fine_tune)}


def _rate(schedule: str, done: float) -> float:
    return {
        "constant": 1.0,
        "cosine": min(done / 0.05, (1 + math.cos(math.pi * done)) / 2),
        "one_cycle": 0.04 + 0.96 * (done / 0.3 if done < 0.3 else (1 - done) / 0.7),
        "restarts": (1 + math.cos(math.pi * (done * 4 % 1))) / 2,
        "step_decay": 0.1 ** int(done / 0.4),
        "long_warmup": min(done / 0.4, (1 - done) / 0.6),
    }[schedule]


def train(name: str, case: str, seed: int) -> Iterator[Row]:
    """`case` is a schedule or a fault. The seed also picks the length, the batch size and what is logged, how often."""
    choose = random.Random(f"{name} {case} {seed}")
    torch.manual_seed(choose.getrandbits(32))
    task, steps = TASKS[name](), choose.choice((600, 1000, 1600))
    batch = choose.choice((4, 16, 64) if case in SCHEDULES else (32, 64))
    every = choose.choice((1, 5, 20, steps // 30))
    per_epoch, logs_eval = every > 20, case == "tiny_dataset" or choose.random() < 0.6
    extras = [extra for extra in ("grad_norm", "lr") if choose.random() < 0.6 or (extra, case) == ("lr", "lr_dies")]
    schedule = case if case in SCHEDULES else "constant"
    onset = int(steps * choose.uniform(0.3, 0.7))
    rows = 40 if case == "tiny_dataset" else len(task.inputs) - 2000
    optimizer = torch.optim.Adam(task.model.parameters())
    losses = []
    for step in range(1, steps + 1):
        rate = task.lr * _rate(schedule, step / steps)
        rate *= {"lr_jump": 300 if step >= onset else 1, "lr_dies": max(0, 1 - step / onset), "lr_too_low": 1e-4}.get(
            case, 1
        )
        optimizer.param_groups[0]["lr"] = rate
        picks = torch.randint(rows, (batch,))
        inputs = task.inputs[picks]
        if case == "nan_batch" and step == onset:
            inputs = inputs * math.nan
        if case == "bad_batches" and step in (onset, onset + steps // 8):
            inputs = inputs * 3000 + 1000
        loss = task.loss(task.model, inputs, task.targets[picks])
        loss = loss * 0 if case == "labels_masked" and step >= onset else loss
        optimizer.zero_grad()
        (-loss if case == "gradient_ascent" else loss).backward()
        norm = nn.utils.clip_grad_norm_(task.model.parameters(), math.inf) if step % every == 0 else None
        if case != "no_step":
            optimizer.step()
        losses.append(loss.item())
        if norm is not None:
            known = {"grad_norm": norm.item(), "lr": rate}
            row = {"loss": sum(losses) / len(losses)} | {extra: known[extra] for extra in extras}
            losses.clear()
            if logs_eval and (per_epoch or step % 100 == 0):
                with torch.no_grad():
                    row["val_loss"] = task.loss(task.model, task.inputs[-2000:], task.targets[-2000:]).item()
            yield step // every if per_epoch else step, row


def train_gan(seed: int) -> Iterator[Row]:
    """A healthy GAN. Its two losses wander and never fall."""
    torch.manual_seed(seed)
    generator, critic = _mlp(4, 48, 48, 2), _mlp(2, 48, 48, 1)
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3, betas=(0.5, 0.999)) for each in (critic, generator)]
    for step in range(1, 1001):
        real, fake = torch.randn(64, 2) * 0.3 + torch.randint(2, (64, 2)) * 2, generator(torch.randn(64, 4))
        row = {}
        for name, optimizer in zip(("d_loss", "g_loss"), optimizers, strict=True):
            if name == "d_loss":
                loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
            else:
                loss = F.softplus(-critic(fake)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            row[name] = loss.item()
        yield step, row
