"""The samples a second of the time budget are counted, and never worked out from the shape of a tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.observers.loops import watch

TOKENS = torch.arange(100 * 7).reshape(100, 7) % 5


def facts_of(clock, batches, backwards_a_batch=1, batches_a_step=1):
    def train(log):
        model = torch.nn.Embedding(5, 5)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            for number, batch in enumerate(batches, 1):
                clock.now += 1
                for _ in range(backwards_a_batch):
                    F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
                if number % batches_a_step == 0:
                    optimizer.step()
                    optimizer.zero_grad()

    return next(each.facts for each in watch(train).report.sections if each.title == "Where the time goes")


@pytest.mark.parametrize(("backwards_a_batch", "batches_a_step"), [(1, 1), (2, 1), (1, 2)])
def test_each_row_of_a_loader_counts_once(clock, backwards_a_batch, batches_a_step):
    facts = facts_of(clock, DataLoader(TOKENS, 32), backwards_a_batch, batches_a_step)
    samples = 1000 - 32 * batches_a_step  # The first step is not timed, and each epoch ends with a batch of 4.
    seconds = 40 - batches_a_step
    assert facts["Samples a second"] == f"{samples / seconds:.3g}, from {samples} samples trained on in that time"


def test_without_a_loader_no_rate_is_guessed(clock):
    assert "Samples a second" not in facts_of(clock, TOKENS.split(32))
