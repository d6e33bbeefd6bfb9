"""The rows of DataLoaders and the targets of losses: mistakes, and sound loops that look like them."""

import sys
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from mlflow_doctor.collect.torch.recording import forward_tracer
from mlflow_doctor.rules import EvaluationDropsRows, SplitLeakage, TargetLeak, TargetMismatch
from tests.observers.loops import data, mlp, watch


def fit(log, model, loader, loss=F.cross_entropy, held_out=(), batches=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model.train()
    for step, (x, y) in enumerate(loader):
        value = loss(model(x), y)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        log(step, loss=value.item())
    model.eval()
    with torch.no_grad():
        for each in held_out:
            losses = [loss(model(x), y).item() for _, (x, y) in zip(range(batches or 99), each, strict=False)]
            log(step, val_loss=sum(losses) / len(losses))


def loader(x, y, rows=slice(None), **options):
    return DataLoader(TensorDataset(x[rows], y[rows]), batch_size=32, **options)


def split(*held_out, rows=data, batches=None, **options):
    def train(log):
        x, y = rows(640)
        loaders = [loader(x, y, each, **options) for each in held_out]
        fit(log, mlp(), loader(x, y, slice(400), shuffle=True), held_out=loaders, batches=batches)

    return train


def few_values(count):
    x = torch.randint(2, (count, 8)).float()
    return x, x[:, :2].sum(1).long()


def k_fold(log):
    x, y = data(640)
    for trained, scored in ((slice(320), slice(320, None)), (slice(320, None), slice(320))):
        fit(log, mlp(), loader(x, y, trained), held_out=[loader(x, y, scored)])


def pseudo_labels(log):
    x, y = data(640)
    model = mlp()
    everything = loader(x, y)
    fit(log, model, loader(x, y, slice(320)), held_out=[everything])
    fit(log, model, everything)


def segmentation(image_of):
    def train(log):
        masks = torch.randint(2, (320, 6, 6))
        images = image_of(masks.float(), torch.randn(320, 6, 6))
        fit(log, nn.Conv2d(images.shape[1], 2, 1), loader(images, masks))

    return train


def bounded(target_of):
    def train(log):
        x, _ = data(320)
        fit(log, nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), loader(x, target_of(x)), F.mse_loss)

    return train


def soft_labels(kept):
    def train(log):
        x, y = data(320)
        soft = (F.one_hot(y) * 0.7 + 0.1) * (torch.rand(320, 1) < kept)
        fit(log, mlp(), loader(x, soft), lambda output, target: -(target * output.log_softmax(1)).sum(1).mean())

    return train


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def validating(batches_of, rows=240):
    """Two epochs, each of which is followed by a validation on the batches that the function gives."""

    def train(log):
        x, y = data(400 + rows)
        model, training = mlp(), loader(x, y, slice(400))
        held_out = Pairs(x[400:], y[400:])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for epoch in range(2):
            model.train()
            for inputs, labels in training:
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                for inputs, labels in batches_of(held_out):
                    log(epoch * 5, val_loss=F.cross_entropy(model(inputs), labels).item())

    return train


def first(count):
    return lambda rows: islice(DataLoader(rows, 32), count)


def sampled(indices):
    return lambda rows: DataLoader(TensorDataset(rows.x, rows.y), 32, sampler=indices)


def slices(starts):
    return lambda rows: ((rows.x[start : start + 32], rows.y[start : start + 32]) for start in starts)


def padded(rows):
    yield from slices(range(0, 224, 32))(rows)
    yield F.pad(rows.x[224:], (0, 0, 0, 16)), F.pad(rows.y[224:], (0, 16))


CASES = {
    "only the full batches": (validating(first(7)), "evaluation-drops-rows", "16 of its 240 rows"),
    "all the batches": (validating(first(8)), None, ""),
    "the first few batches": (validating(first(4)), None, ""),
    "a look at one batch of two": (validating(first(1), rows=50), None, ""),
    "a sampler that cuts the tail": (validating(sampled(range(224))), "evaluation-drops-rows", "16 of its 240 rows"),
    "the share of one rank": (validating(sampled(range(0, 256, 2)), rows=256), None, ""),
    "only the full slices": (validating(slices(range(0, 224, 32))), "evaluation-drops-rows", "16 of its 240 rows"),
    "all the slices": (validating(slices(range(0, 240, 32))), None, ""),
    "the first few slices": (validating(slices(range(0, 128, 32))), None, ""),
    "a last slice that overlaps": (validating(slices([*range(0, 224, 32), 208])), None, ""),
    "a last slice that is padded": (validating(padded), None, ""),
    "the same rows": (split(slice(200)), "split-leakage", "100% of the validation's rows"),
    "overlapping slices": (split(slice(300, 500)), "split-leakage", "50% of the validation's rows"),
    "a sound split": (split(slice(400, None)), None, ""),
    "a training score beside it": (split(slice(200), slice(400, None)), None, ""),
    "equal by chance": (split(slice(400, None), rows=few_values), None, ""),
    "k-fold": (k_fold, None, ""),
    "a pass that makes pseudo-labels": (pseudo_labels, None, ""),
    "drop_last": (split(slice(400, None), drop_last=True), "evaluation-drops-rows", "16 of its 240 rows"),
    "drop_last of one row": (split(slice(415, None), drop_last=True), None, ""),
    "a quick validation": (split(slice(400, None), drop_last=True, batches=2), None, ""),
    "the mask as a channel": (segmentation(lambda m, n: torch.stack([n, m], 1)), "target-leak", "channel 1"),
    "a noisy image": (segmentation(lambda m, n: (m + n / 2)[:, None]), None, ""),
    "restoring a code": (segmentation(lambda m, n: m[:, None]), None, ""),
    "standardised targets": (bounded(lambda x: x), "target-mismatch", "Sigmoid"),
    "a few outliers": (bounded(lambda x: 0.5 + x / 4), None, ""),
    "empty soft labels": (soft_labels(0.02), "target-mismatch", "all zeros"),
    "smoothed and partly ignored": (soft_labels(0.6), None, ""),
}


@pytest.mark.parametrize(("train", "rule", "says"), CASES.values(), ids=CASES)
def test_verdict(train, rule, says):
    watched = watch(train, detectors=[SplitLeakage, TargetLeak, TargetMismatch, EvaluationDropsRows])
    assert watched.flagged == {rule} - {None}
    assert set(watched.live) <= {rule}
    if rule:
        assert says in watched.diagnosis(rule).problem
        assert "test_rows.py:" in watched.diagnosis(rule).location


@pytest.mark.parametrize("stride", [0, 1], ids=["a test of latency", "a rolling forecast"])
def test_slices_that_repeat_or_overlap_are_not_traced_for_ever(stride, monkeypatch):
    monkeypatch.setattr(forward_tracer, "_MOST_EVENTS", 2000)
    traced = []

    def train(log):
        x, y = data(650)
        model = mlp()
        fit(log, model, loader(x, y, slice(96)))
        model.eval()
        with torch.no_grad():
            for call in range(400):
                model(x[call * stride : call * stride + 32])
                traced.append(sys.getprofile() is not None)

    assert not watch(train, detectors=[EvaluationDropsRows]).report.diagnoses
    assert traced[100] and not traced[-1]
