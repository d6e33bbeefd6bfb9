"""The scripts that are reviewed. Each word in PRIVATE is in their data or their secrets, and must reach no listing."""

import sys

PRIVATE = ["Zebulon", "hunter2hunter2", "sk-abcdefghijklmnopqrstuvw7", "73125.5", "31.4159", "churned"]
ROWS = "".join(f"Zebulon {row},{73125.5 + row},{31.4159 * (row % 7)},{'churned' * (row % 2)}\n" for row in range(40))

RANKING = """\
import csv
import numpy as np

API_TOKEN = "sk-abcdefghijklmnopqrstuvw7"


def discounted_gain(relevance):
    ranks = np.arange(len(relevance))
    gain = relevance / np.log2(ranks + 3)
    return gain.sum()


def never_called():
    return "dead code"


rows = list(csv.reader(open("people.csv")))
for name, income, score, state in rows:
    income = float(income)
    person = {name: income, "state": state}
features = np.array([[float(row[1]), float(row[2])] for row in rows])
first = features[0]
labels = np.array([len(row[3]) > 0 for row in rows], float)
if len(rows) > 1000:
    features = features[:1000]
order = np.argsort(-features[:, 1])
print(f"eval_score {discounted_gain(labels[order]) / discounted_gain(np.sort(labels)[::-1]):.4f}")
"""

TRAINING = """\
import argparse, os
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.05)
parser.add_argument("--password")
args = parser.parse_args()


class People(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [line.split(",") for line in open("people.csv")] * 400

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        name, income, score, state = self.rows[index]
        features = torch.tensor([float(income) / 1e5, float(score) / 100])
        return features, len(state) // 8


def evaluate():
    features, labels = next(iter(loader))
    return (model(features).argmax(1) == labels).float().mean()


try:
    from no_such_package import resume
except ImportError:

    def resume(path):
        model.load_state_dict(torch.load(path))


loader = torch.utils.data.DataLoader(People(), 16, shuffle=True, num_workers=1, multiprocessing_context="fork")
model = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 2))
if os.path.exists("last.pt"):
    resume("last.pt")
optimizer = torch.optim.SGD(model.parameters(), args.rate)
for epoch in range(1000):
    for features, labels in loader:
        scores = model(features)
        loss = nn.functional.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
    accuracy = evaluate()
"""


def laid_out(folder, source):
    (folder / "people.csv").write_text(ROWS)
    (folder / "train.py").write_text(source)
    return [sys.executable, "train.py"]
