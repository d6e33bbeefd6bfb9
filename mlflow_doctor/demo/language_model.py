"""A script for `mlflow-doctor check`. Its attention has no causal mask, so it learns to read the answer."""

import torch
from torch import nn

TOKENS = 50
LENGTH = 16
WIDTH = 32
STEPS = 5000
BATCH_SIZE = 32


class LanguageModel(nn.Module):
    """One Transformer layer that predicts the next token, and is free to look at it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.place = nn.Embedding(LENGTH, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=2 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(self.embed(ids) + self.place(torch.arange(LENGTH))))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        text = torch.randint(TOKENS, (BATCH_SIZE, LENGTH + 1))
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
