"""The one table of torch's loss functions, for the probe and for dry runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["classes", "binary", "regression", "other"]


@dataclass(frozen=True)
class Loss:
    """What is known of one loss function of `torch.nn.functional`."""

    kind: Kind = "other"
    operations: tuple[str, ...] = ()
    """Its names in the autograd graph, if it is one operation there that saves its `target`."""
    logarithms: str = ""
    """The argument that must hold log-probabilities, if one must."""


_NLL_LOSS = ("NllLoss", "NllLoss2D")

LOSSES = {
    "cross_entropy": Loss("classes", _NLL_LOSS),
    "nll_loss": Loss("classes", _NLL_LOSS, logarithms="input"),
    "binary_cross_entropy": Loss("binary", ("BinaryCrossEntropy",)),
    "binary_cross_entropy_with_logits": Loss("binary", ("BinaryCrossEntropyWithLogits",)),
    "mse_loss": Loss("regression", ("MseLoss",)),
    "smooth_l1_loss": Loss("regression", ("SmoothL1Loss",)),
    "huber_loss": Loss("regression", ("HuberLoss",)),
    "l1_loss": Loss("regression"),
    "soft_margin_loss": Loss(operations=("SoftMarginLoss",)),
    "kl_div": Loss(logarithms="input"),
    "ctc_loss": Loss(logarithms="log_probs"),
    "cosine_embedding_loss": Loss(),
    "gaussian_nll_loss": Loss(),
    "hinge_embedding_loss": Loss(),
    "linear_cross_entropy": Loss(),
    "margin_ranking_loss": Loss(),
    "multi_margin_loss": Loss(),
    "multilabel_margin_loss": Loss(),
    "multilabel_soft_margin_loss": Loss(),
    "poisson_nll_loss": Loss(),
    "triplet_margin_loss": Loss(),
    "triplet_margin_with_distance_loss": Loss(),
}
"""By the name of the function."""


def functions(*kinds: Kind) -> tuple[str, ...]:
    """Return the names of the functions of these kinds."""
    return tuple(name for name, loss in LOSSES.items() if loss.kind in kinds)


def operations(*kinds: Kind) -> tuple[str, ...]:
    """Return the names in the autograd graph of the losses of these kinds, or with no kind, of all."""
    chosen = [loss for loss in LOSSES.values() if not kinds or loss.kind in kinds]
    return tuple(dict.fromkeys(name for loss in chosen for name in loss.operations))
