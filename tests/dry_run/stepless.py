"""Loops that `check` stops before any optimizer has stepped."""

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


MISTAKES = {"forgets its step": (backpropagates,)}
LOOK_ALIKES = {
    "measures Fisher information": (partial(backpropagates, read_gradient=True),),
    "measures saliency": (partial(backpropagates, read_gradient=True, of_input=True),),
}
