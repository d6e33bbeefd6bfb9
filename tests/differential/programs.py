"""Assembles small training programs from parts, by a seed.

    python -m tests.differential.programs EMPTY_DATABASE SEED...

runs each in a process of its own, and prints its exit code, a digest of its results and its peak memory. The same
command with MLFLOW_DOCTOR=off must print the same.
"""

import dataclasses
import hashlib
import json
import os
import random
import shutil
import sys
import threading
import traceback
from collections import UserDict, namedtuple
from collections.abc import Mapping
from pathlib import Path

import mlflow
import mlflow.store.tracking.sqlalchemy_store  # Each program would import it.
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

ROWS, WIDTH = 8, 8


class Net(nn.Module):
    def __init__(self, body, call=lambda body, x: body(x), width=WIDTH):
        super().__init__()
        self.body, self.call, self.head = body, call, nn.Linear(width, 3)
        self.spare = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.call(self.body, x))


def chain(layer, x):
    x = layer(x)
    for _ in range(9000):
        x = x * 0.9999
    return x


def tokens(x):
    return (x.float().abs() * 20).long() % 50


def dense():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2))


MODELS = {
    "dense": lambda: Net(dense()),
    "deep graph": lambda: Net(nn.Linear(WIDTH, WIDTH), chain),
    "wide graph": lambda: Net(
        nn.Linear(WIDTH, WIDTH), lambda layer, x: torch.stack([layer(x) for _ in range(2500)]).mean(0)
    ),
    "many tensors": lambda: Net(
        nn.ParameterList(torch.randn(WIDTH) / 50 for _ in range(2200)),
        lambda each, x: x + torch.stack(list(each)).sum(0),
    ),
    "one large tensor": lambda: Net(nn.Embedding(3_000_000, WIDTH), lambda table, x: table(tokens(x)).sum(1) * 3000),
    "recurrent": lambda: Net(nn.GRU(1, WIDTH), lambda rnn, x: rnn(x.T.repeat(8, 1)[..., None])[1][0]),
    "attention": lambda: Net(
        nn.Sequential(nn.Embedding(50, WIDTH), nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)),
        lambda body, x: body(tokens(x)).mean(1),
    ),
    "checkpointed": lambda: Net(dense(), lambda body, x: checkpoint(body, x, use_reentrant=False)),
    "reentrant": lambda: Net(dense(), lambda body, x: checkpoint(body, x.clone().requires_grad_(), use_reentrant=True)),
    "lazy": lambda: Net(nn.LazyLinear(WIDTH)),
    "parametrised": lambda: Net(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "functional dropout": lambda: Net(nn.Linear(WIDTH, WIDTH), lambda layer, x: F.dropout(layer(x), 0.3)),
}


class LazyBatch(Mapping):
    """Each read draws a random number, as augmentation on access does."""

    def __init__(self, x, y):
        self.fields = {"x": x, "y": y}

    def __getitem__(self, key):
        return self.fields[key] + (torch.rand(()) if key == "x" else 0)

    def __iter__(self):
        torch.rand(())
        return iter(self.fields)

    def __len__(self):
        torch.rand(())
        return 2


class LazyDict(UserDict):
    def __getitem__(self, key):
        torch.rand(())
        return super().__getitem__(key)


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    y: torch.Tensor


Pair = namedtuple("Pair", "x y")
BATCHES = {
    "list": (lambda x, y: [x, y], tuple),
    "named tuple": (Pair, tuple),
    "dict": (lambda x, y: {"x": x, "y": y, "ids": ["a"] * len(x)}, lambda batch: (batch["x"], batch["y"])),
    "lazy mapping": (LazyBatch, lambda batch: (batch["x"], batch["y"])),
    "lazy UserDict": (lambda x, y: LazyDict(x=x, y=y), lambda batch: (batch["x"], batch["y"])),
    "dataclass": (Fields, lambda batch: (batch.x, batch.y)),
    "arrays": (lambda x, y: (x.numpy(), y.numpy()), lambda batch: map(torch.from_numpy, batch)),
}


class Rows:
    def __init__(self, count, has_nan):
        self.x, self.y = torch.randn(count, WIDTH), torch.randint(3, (count,))
        self.x[count // 2, 0] = float("nan") if has_nan else 0

    def __len__(self):
        random.random()
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + np.random.rand() / 10, self.y[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(self.rows.__getitem__, range(len(self.rows)))


LOADERS = {
    "shuffled": lambda rows, collate: DataLoader(rows, ROWS, shuffle=True, collate_fn=collate),
    "workers": lambda rows, collate: DataLoader(rows, ROWS, shuffle=True, collate_fn=collate, num_workers=2),
    "persistent workers": lambda rows, collate: DataLoader(
        rows, ROWS, collate_fn=collate, num_workers=1, persistent_workers=True
    ),
    "iterable": lambda rows, collate: DataLoader(Stream(rows), ROWS, collate_fn=collate),
    "none": lambda rows, collate: [
        collate([rows[at + row] for row in range(ROWS)]) for at in range(0, len(rows), ROWS)
    ],
}
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4),
    "fused": lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-4, fused=True),
    "closure": lambda weights: torch.optim.RMSprop(weights, 0.01, eps=1e-4),
    "by hand": lambda weights: None,
}
PARTS = {
    "model": MODELS,
    "batch": BATCHES,
    "loader": LOADERS,
    "optimizer": OPTIMIZERS,
    "dtype": ("float32", "float64", "bfloat16", "float16", "autocast"),
    "store": ("sqlite", "sqlite", "sqlite", "sqlite", "memory"),
    "thread": ("main", "other", "small stack"),
    "accumulation": (1, 1, 2),
    "data": ("finite", "finite", "finite", "nan"),
    "ending": ("ends", "ends", "raises", "exits", "left open"),
}


def choices(seed):
    """Consecutive seeds go through every value of every part, each part in an order of its own."""
    chosen = {}
    for part, options in PARTS.items():
        turn, position = divmod(seed, len(options))
        chosen[part] = random.Random(f"{part} {turn}").sample(list(options), len(options))[position]
    return chosen


def train(parts, log, results):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    is_mixed = parts["dtype"] == "autocast"
    dtype = torch.float32 if is_mixed else getattr(torch, parts["dtype"])
    model = MODELS[parts["model"]]().to(dtype)
    pack, unpack = BATCHES[parts["batch"]]
    loaders = [
        LOADERS[parts["loader"]](
            Rows(count, parts["data"] == "nan"), lambda rows: pack(*map(torch.stack, zip(*rows, strict=True)))
        )
        for count in (6 * ROWS, 2 * ROWS)
    ]
    optimizer = OPTIMIZERS[parts["optimizer"]](model.parameters())
    scheduler = optimizer and torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler = torch.amp.GradScaler("cpu", enabled=is_mixed and parts["optimizer"] in ("SGD", "AdamW", "fused"))

    def loss_of(batch):
        x, y = unpack(batch)
        with torch.autocast("cpu", torch.float16, enabled=is_mixed):
            return F.cross_entropy(model(x.to(dtype)).float(), y)

    def backward(batch):
        scaler.scale(loss := loss_of(batch)).backward()
        losses.append(loss.item())

    losses = []
    for epoch in range(3):
        model.train()
        for position, batch in enumerate(loaders[0], 1):
            if parts["optimizer"] == "closure":
                optimizer.zero_grad()
                optimizer.step(lambda batch=batch: backward(batch))
                continue
            backward(batch)
            if position % parts["accumulation"]:
                continue
            if optimizer:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1e4)
                scaler.step(optimizer)
                scaler.update()
            for each in () if optimizer else model.parameters():
                each.data.add_(0 if each.grad is None else each.grad, alpha=-0.01)
            model.zero_grad()
        if scheduler:
            scheduler.step()
        model.eval()
        with torch.no_grad():
            log({"loss": losses[-1], "val_loss": sum(loss_of(each).item() for each in loaders[1])}, epoch)
        model.load_state_dict(model.state_dict())
    digest = hashlib.sha256(repr((losses, random.getstate(), np.random.get_state())).encode())
    for each in (*model.state_dict().values(), torch.get_rng_state()):
        digest.update(each.reshape(-1).view(torch.uint8).numpy())
    results["digest"] = digest.hexdigest()


def program(parts, database, results):
    shutil.copy(database, "mlflow.db")
    mlflow.set_tracking_uri("sqlite:///:memory:" if parts["store"] == "memory" else "sqlite:///mlflow.db")
    run, logged = mlflow.start_run(), []

    def log(metrics, step):
        if parts["store"] == "memory" and parts["thread"] != "main":  # That database exists only in its own thread.
            logged.append((metrics, step))
        else:
            mlflow.log_metrics(metrics, step, run_id=run.info.run_id)

    if parts["thread"] == "main":
        train(parts, log, results)
    else:
        threading.stack_size(1 << 18 if parts["thread"] == "small stack" else 0)
        thread = threading.Thread(target=train, args=(parts, log, results))
        thread.start()
        thread.join()
    for each in logged:
        mlflow.log_metrics(*each)
    if parts["ending"] == "raises":
        raise LookupError("the script's own")
    if parts["ending"] == "exits":
        sys.exit(3)
    if parts["ending"] == "ends":
        mlflow.end_run()


def as_child(parts, database):
    results = {}
    threading.excepthook = lambda failure: results.update(error=traceback.format_exception_only(failure.exc_value))
    try:
        program(parts, database, results)
    finally:
        Path("results.json").write_text(json.dumps(results))


def main(database, *seeds):
    """Forking spares each program the imports. The child leaves by returning, so that exit handlers run."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()  # That imports Dynamo.
    database, outcomes = Path(database).resolve(), {}
    for seed in map(int, seeds):
        (folder := Path(str(seed)).resolve()).mkdir()
        if not (child := os.fork()):
            os.chdir(folder)
            os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT), 2)
            return as_child(choices(seed), database)
        _, status, usage = os.wait4(child, 0)
        results = json.loads(path.read_text()) if (path := folder / "results.json").exists() else {}
        was_watched = any('"backwards"' in each.read_text() for each in folder.rglob("evidence.json"))
        outcomes[seed] = {
            "exit": os.waitstatus_to_exitcode(status),
            **results,
            "peak_mb": usage.ru_maxrss // 1024,
            "watched": was_watched,
        }
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
