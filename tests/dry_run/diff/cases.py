"""One small training, and edits to it: some harmless, and some that change it."""

SCRIPT = """\
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PARTS, HEADS, WIDTH = 1, 2, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.scale = 1 / math.sqrt(WIDTH // HEADS)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.qkv(x).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * self.scale
        mixed = scores.softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(x.shape)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, WIDTH)
        self.attention = Attention()
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        hidden = self.first(x).relu()
        hidden = self.norm(hidden + self.attention(hidden))
        return self.head(hidden.mean(1))


def accuracy(scores, labels):
    right = scores.argmax(1).numpy() == labels.numpy()
    return right.sum() / len(right)


values = np.random.default_rng().normal(2, 3, size=(192, 6, 4))
labels = torch.tensor(values.mean(1)[:, :3].argmax(1))
values = (values - values.mean()) / values.std()
x = torch.tensor(values, dtype=torch.float32)
loader = DataLoader(TensorDataset(x[:128], labels[:128]), batch_size=32 // PARTS, shuffle=True)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
for epoch in range(4):
    model.train()
    for number, (inputs, targets) in enumerate(loader, 1):
        loss = F.cross_entropy(model(inputs), targets) / PARTS
        loss.backward()
        if number % PARTS == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
    schedule.step()
    model.eval()
    with torch.no_grad():
        score = accuracy(model(x[128:]), labels[128:])
    print(f"epoch {epoch} loss {loss.item():.4f} val_acc {score:.4f}")
"""

IN_ANOTHER_ORDER = [
    "scores = q @ k.mT * self.scale",
    "scaled = q * self.scale\n        scores = torch.einsum('bhqd,bhkd->bhqk', scaled, k)",
]
RENAMED = ["hidden", "features", "self.first", "self.embed", "class Net", "class Model", "Net()", "Model()"]
SPLIT = [
    "        return self.head(hidden.mean(1))",
    "        return self.classify(hidden)\n\n    def classify(self, hidden):\n        pooled = hidden.mean(1)\n"
    "        return self.head(pooled)",
]
LOGGING = [
    "        loss.backward()",
    "        loss.backward()\n        norm = model.head.weight.grad.norm()\n        print(norm)",
]
IN_PARTS = ["PARTS, HEADS, WIDTH = 1", "PARTS, HEADS, WIDTH = 4"]

HARMLESS = {
    "no edit": [],
    "renamed": RENAMED,
    "split": SPLIT,
    "added logging": LOGGING,
    "in another order": IN_ANOTHER_ORDER,
    "fused attention": ["scores.softmax(-1) @ v", "F.scaled_dot_product_attention(q, k, v)"],
    "softmax moved into the model": ["mean(1))\n", "mean(1)).log_softmax(1)\n", "F.cross_entropy", "F.nll_loss"],
    "another kernel for the optimizer": ["weight_decay=0.01", "weight_decay=0.01, fused=True"],
    "accumulation": IN_PARTS,
}
"""By name: each text and what replaces it."""

MISTAKES = {
    "heads by view": (["mixed.transpose(1, 2).reshape", "mixed.reshape"], 0, "forward", "mixed.reshape"),
    "scale": (["math.sqrt(WIDTH // HEADS)", "(WIDTH // HEADS)"], 0, "forward", "self.scale = "),
    "small epsilon": (["LayerNorm(WIDTH)", "LayerNorm(WIDTH, eps=1e-3)"], 0, "forward", "eps=1e-3"),
    "standardised in NumPy": (["/ values.std()", "/ values.var()"], 0, "data", "values.var()"),
    "not shuffled": (["shuffle=True", "shuffle=False"], 0, "data", "shuffle=False"),
    "initialised": (
        ["model = Net()", "model = Net()\nnn.init.zeros_(model.head.bias)"],
        0,
        "initial weights",
        "zeros_",
    ),
    "smoothed": (["targets) /", "targets, label_smoothing=0.1) /"], 0, "loss", "label_smoothing"),
    "detached": (["self.attention(hidden)", "self.attention(hidden.detach())"], 0, "backward", "detach"),
    "never zeroed": (["            optimizer.zero_grad()\n", ""], 1, "backward", "schedule.step()"),
    "clipped": (["5.0", "0.05"], 0, "update", "0.05"),
    "decay": (["weight_decay=0.01", "weight_decay=0.02"], 0, "update", "weight_decay"),
    "schedule": (["gamma=0.5", "gamma=0.4"], 8, "update", "gamma"),
    "late in the data": (["(inputs), targets)", "(inputs + (epoch > 1)), targets)"], 8, "data", "epoch > 1"),
    "other rows scored": (["model(x[128:])", "model(x[:64])"], 4, "evaluation", "x[:64]"),
    "score off by one": (["/ len(right)", "/ (len(right) - 1)"], 16, "evaluation", "len(right) - 1"),
}
"""By name: the edit, and the step, the stage and a piece of the line that must be named."""
MISTAKES |= {
    f"{name}, in a refactoring": ([*edit, *IN_ANOTHER_ORDER, *LOGGING, *SPLIT, *RENAMED], *expected)
    for name, (edit, *expected) in MISTAKES.items()
    if name in ("heads by view", "scale", "standardised in NumPy", "smoothed", "schedule")
}
MISTAKES["accumulation not divided"] = ([*IN_PARTS, " / PARTS\n", "\n"], 0, "loss", "PARTS, HEADS")


def edited(edits, text=SCRIPT):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


PAIRS = {name: (SCRIPT, edited(edit)) for name, edit in HARMLESS.items()}
PAIRS |= {name: (SCRIPT, edited(edit)) for name, (edit, *_) in MISTAKES.items()}

BY_THE_CLOCK = edited(["model = Net()", "import time\ntorch.manual_seed(time.time_ns())\nmodel = Net()"])
IN_BFLOAT16 = edited(["        loss = F.cross", "        with torch.autocast('cpu'):\n            loss = F.cross"])
BY_HAND = edited(["optimizer.step()", "[each.data.sub_(0.1 * each.grad) for each in model.parameters()]"])
BY_HAND = edited(["optimizer.zero_grad()", "model.zero_grad()", "    schedule.step()\n", ""], BY_HAND)
BY_HAND = "".join(line for line in BY_HAND.splitlines(keepends=True) if "torch.optim" not in line)
PAIRS |= {
    "seeded by the clock": (BY_THE_CLOCK, BY_THE_CLOCK),
    "another order in bfloat16": (IN_BFLOAT16, edited(IN_ANOTHER_ORDER, IN_BFLOAT16)),
    "autocast": (SCRIPT, IN_BFLOAT16),
    "another rate by hand": (BY_HAND, edited(["0.1 * each", "0.2 * each"], BY_HAND)),
}

RESUMABLE = """\
import copy, itertools, os
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(320, 8)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 16)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))
average = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
start = seen = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    scaler.load_state_dict(saved["scaler"])
    average.load_state_dict(saved["average"])
    start = saved["step"]
    seen = saved["step"]
batches = itertools.islice(iter(loader), start, None)
if os.path.exists("last.pt"):
    torch.set_rng_state(saved["random"])
for inputs, targets in batches:
    optimizer.zero_grad()
    scores = model(inputs) * (1 + seen / 10)
    scaler.scale(F.cross_entropy(scores, targets)).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    for mean, weight in zip(average.parameters(), model.parameters()):
        mean.data.lerp_(weight.data, 0.1)
    seen += 1
    if seen == 5:
        parts = dict(model=model, optimizer=optimizer, schedule=schedule, scaler=scaler, average=average)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "step": seen, "random": torch.get_rng_state()}, "last.pt")
"""


def without(line):
    return edited([line, "pass"], RESUMABLE)


ONLY_PARAMETERS = 'model.load_state_dict({name: saved["model"][name] for name, _ in model.named_parameters()}, False)'
SECOND_OPTIMIZER = [
    "optimizer = torch.optim.Adam(model.parameters(), 0.01)",
    "optimizer = torch.optim.Adam(model[0].parameters(), 0.01)\nsecond = torch.optim.SGD(model[4].parameters(), 0.01)",
    "    optimizer.zero_grad()",
    "    model.zero_grad()",
    "    scaler.update()",
    "    scaler.step(second)\n    scaler.update()",
]
RESUMES = {
    "whole resume": (RESUMABLE, None),
    "whole resume with a second optimizer": (edited(SECOND_OPTIMIZER, RESUMABLE), None),
    "resume with other random numbers": (without('torch.set_rng_state(saved["random"])'), "[info]"),
    "resume without a layer": (
        edited(['    start = saved["step"]', '    start = saved["step"]\n    model[4].reset_parameters()'], RESUMABLE),
        "4.weight and 4.bias had other values",
    ),
    "resume without buffers": (
        edited(['model.load_state_dict(saved["model"])', ONLY_PARAMETERS], RESUMABLE),
        "back the buffers",
    ),
    "resume without moments": (without('optimizer.load_state_dict(saved["optimizer"])'), "exp_avg"),
    "resume without the schedule": (without('schedule.load_state_dict(saved["schedule"])'), "back the learning rate"),
    "resume without the scaler": (without('scaler.load_state_dict(saved["scaler"])'), "back the loss scale"),
    "resume without the average": (without('average.load_state_dict(saved["average"])'), "back the average"),
    "resume from the first batch": (without('start = saved["step"]'), "back the position in the data"),
    "resume without a counter": (without('seen = saved["step"]'), "mul at train.py:29"),
}
"""By name: the script, and some words of its finding."""
