"""Loops whose mistakes `check` finds by watching. It stops most of them before any optimizer has stepped."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def backpropagates(read_gradient=None, of_input=False):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5000):
        x = torch.randn(16, 8, requires_grad=of_input)
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        if read_gradient:
            (x if of_input else model.weight).grad.square()


def validates_on_raw_inputs():
    model = nn.Sequential(nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100):
        for x in torch.randn(8, 64, 8):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(255 * torch.randn(64, 8))


def has_memory_only_for_its_own_batch():
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(16, 8)

    def allocate(module, given):
        if not torch.equal(given[0], x):
            torch.empty(1 << 60, dtype=torch.uint8)

    model.register_forward_pre_hook(allocate)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()


MISTAKES = {
    "forgets its step": (backpropagates,),
    "validates on raw inputs": (validates_on_raw_inputs,),
    "runs out of memory": (has_memory_only_for_its_own_batch,),
}
LOOK_ALIKES = {
    "measures Fisher information": (partial(backpropagates, read_gradient=True),),
    "measures saliency": (partial(backpropagates, read_gradient=True, of_input=True),),
}
