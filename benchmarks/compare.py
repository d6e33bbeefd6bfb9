"""Does `compare` put the planted difference first, and call two seeds of one script the same?

    python benchmarks/compare.py --seed 1

Each training is real, and is logged to a real store. Any two runs also differ in several harmless ways.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
import uuid
import warnings
from typing import Any

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import torch
from click.testing import CliRunner
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor.cli.main import main

DEFAULTS = {"lr": 3e-3, "weight_decay": 0.0, "dropout": 0.1, "hidden": 64, "epochs": 8, "optimizer": "Adam"}
# The change to the training, and the names under which it may rightly come first. Only DEFAULTS are logged as params.
CAUSES = {
    "high rate": ({"lr": 0.5}, ["lr"]),
    "low rate": ({"lr": 5e-5}, ["lr"]),
    "weight decay": ({"weight_decay": 0.3}, ["weight_decay"]),
    "dropout": ({"dropout": 0.9}, ["dropout"]),
    "narrow": ({"hidden": 2}, ["hidden"]),
    "short": ({"epochs": 1}, ["epochs"]),
    "optimizer": ({"optimizer": "SGD"}, ["optimizer"]),
    "rate in the code": ({"rate_factor": 0.02}, ["learning rate", "highest learning rate"]),
    "no zero_grad": ({"zero_grad": False}, ["missing-zero-grad", "gradients"]),
    "unscaled inputs": ({"scale": 500}, ["unnormalized-inputs", "size of the inputs of 0"]),
    "frozen layer": ({"frozen": True}, ["frozen count *.bias", "trainable 0.bias"]),
    "noisy labels": ({"noisy": True}, ["training dataset"]),
    "slow commit": ({"pause": 0.03}, ["commit"]),
}
SEEDS = 6


def load(task: str) -> tuple[torch.Tensor, torch.Tensor]:
    if task == "digits":
        x, y = datasets.load_digits(return_X_y=True)
    elif task == "clusters":
        x, y = datasets.make_classification(2000, 20, n_informative=12, n_classes=4, random_state=0)
    else:
        x, y = datasets.make_friedman1(2000, noise=0.5, random_state=0)
        y = ((y - y.mean()) / y.std()).astype("float32")[:, None]
    return torch.tensor((x - x.mean(0)) / (x.std(0) + 1)).float() * 2, torch.tensor(y)


def train(
    task: str,
    seed: int,
    zero_grad: bool = True,
    scale: float = 1,
    frozen: bool = False,
    noisy: bool = False,
    pause: float = 0,
    rate_factor: float = 1,
    **changes: Any,
) -> str:
    settings, chance = DEFAULTS | changes, random.Random(seed)
    torch.manual_seed(seed)
    x, y = load(task)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = x[order], y[order]
    if noisy:
        y[400:1200] = y[400:1200].flip(0)
    is_classifier, hidden = y.ndim == 1, settings["hidden"]
    outputs = int(y.max()) + 1 if is_classifier else 1
    model = nn.Sequential(
        nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Dropout(settings["dropout"]), nn.Linear(hidden, outputs)
    )
    model[0].requires_grad_(not frozen)
    optimizer = getattr(torch.optim, settings["optimizer"])(
        model.parameters(), lr=settings["lr"] * rate_factor, weight_decay=settings["weight_decay"]
    )
    criterion = nn.CrossEntropyLoss() if is_classifier else nn.MSELoss()
    harmless = {
        "seed": seed,
        "output_dir": f"/scratch/{uuid.uuid4().hex[:6]}",
        "started": time.strftime("%Y-%m-%d %H:%M:%S"),
        "print_freq": chance.choice([10, 50, 100]),
        "save_total_limit": chance.choice([1, 3]),
        "label": chance.choice(["retry", "second go", "nightly"]),
    }
    with mlflow.start_run(tags={"mlflow.source.git.commit": "b2" * 20 if pause else "a1" * 20}) as run:
        mlflow.log_params(settings | harmless)
        mlflow.log_input(mlflow.data.from_numpy(x[400:].numpy(), targets=y[400:].numpy()), "training")
        loader, step = DataLoader(TensorDataset(x[400:], y[400:]), 64, shuffle=True), 0
        for _ in range(settings["epochs"]):
            model.train()
            for inputs, targets in loader:
                if zero_grad:
                    optimizer.zero_grad()
                loss = criterion(model(inputs * scale), targets)
                loss.backward()
                optimizer.step()
                time.sleep(pause)
                mlflow.log_metric("loss", loss.item(), step := step + 1)
            model.eval()
            with torch.no_grad():
                predicted = model(x[:400] * scale)
            metrics = {"val_loss": criterion(predicted, y[:400]).item()}
            if is_classifier:
                metrics["val_acc"] = (predicted.argmax(1) == y[:400]).float().mean().item()
            mlflow.log_metrics(metrics, step)
    return run.info.run_id


def compare(run: str, baseline: str) -> dict[str, Any]:
    return json.loads(CliRunner().invoke(main, ["compare", run, baseline, "--format", "json"]).stdout)["comparison"]


def measure(seed: int) -> None:
    first, worse, same = [], [], []
    for task in ("digits", "clusters", "regression"):
        mlflow.set_experiment(task)
        good = [train(task, 100 * seed + number) for number in range(SEEDS)]
        for pair in itertools.combinations(good, 2):
            found = compare(*pair)
            same.append(found["verdict"] == "same")
            if not same[-1]:
                print(f"{task}, two seeds: {found['summary']}")
        for number, (cause, (changes, names)) in enumerate(CAUSES.items(), SEEDS):
            found = compare(train(task, 100 * seed + number, **changes), good[number % SEEDS])
            top = found["differences"][0]["name"]
            first.append(top in names)
            worse.append(found["verdict"] == "worse")
            print(f"{task}, {cause}: {found['verdict']} from step {found['parts_at_step']}; first is {top}")
    for what, results in (("planted first", first), ("called worse", worse), ("seeds the same", same)):
        print(f"{what}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="Keep the store here.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(arguments.folder or scratch)
        mlflow.set_tracking_uri(f"sqlite:///{os.getcwd()}/mlflow.db")
        measure(arguments.seed)
