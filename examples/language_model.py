"""A sound, tiny language model that learns to count, and logs to MLflow. The manual breaks it in several ways."""

import argparse

import mlflow
import torch
from torch import nn

TOKENS = 20
WIDTH = 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        future = torch.ones_like(scores).triu(1).bool()
        mixed = scores.masked_fill(future, -1e9).softmax(-1) @ v
        return x + mixed.transpose(1, 2).reshape(x.shape)


def count_upwards(rows: int) -> torch.Tensor:
    """Return rows of tokens, each one or two above the last."""
    return (torch.randint(TOKENS, (rows, 1)) + torch.randint(1, 3, (rows, 7)).cumsum(1)) % TOKENS


def next_token_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--name", help="The name of the MLflow run.")
arguments = parser.parse_args()

torch.manual_seed(0)
held_out = count_upwards(256)
model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), Attention(), nn.Linear(WIDTH, TOKENS))
optimizer = torch.optim.Adam(model.parameters(), arguments.lr)

with mlflow.start_run(run_name=arguments.name):
    mlflow.log_param("lr", arguments.lr)
    for step in range(120):
        loss = next_token_loss(model, count_upwards(32))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0:
            with torch.no_grad():
                val_loss = next_token_loss(model, held_out)
            mlflow.log_metrics({"loss": loss.item(), "val_loss": val_loss.item()}, step)
