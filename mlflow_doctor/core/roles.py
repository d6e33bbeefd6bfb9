"""Recognises what a metric is from the names that people really use.

Errors and perplexities are better when lower, and any other score when higher. Of several losses the total is judged,
and components with no total are summed, unless they are a GAN's. XGBoost's `validation_0` is the training loss when
`validation_1` is there too, unless it is the higher of the two or has turned upwards.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from mlflow_doctor.core import scores

ROLES = {
    "loss": "training loss",
    "eval_loss": "validation loss",
    "train_score": "training score",
    "eval_score": "validation score",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "step_time": "step time",
}
NO_ROLE = "none"
_ASSIGNED = -1
"""A role that the user assigned ranks before any guess."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRAIN = _words("train training tr trn learn")
_TEST = _words("test te tst")
_EVAL = _TEST | _words("va val valid validation validate vali eval evaluation dev holdout heldout testing")
_LOSS = _words("loss losses nll nloglik logloss mlogloss xent crossentropy")
# These are the loss of a boosted model or a regression, but only a side metric when a "loss" is logged too.
_ERROR = _words("mse rmse mae l1 l2 ce bce cost rmsle huber quantile")
_TOTAL = _words("total overall combined full sum")
_FILLER = _words("step steps iter iteration batch epoch avg average mean running metrics global per value charts vs")
# `loss_scale`, `best_val_loss` and their like are about a loss without being its curve.
_ABOUT = _words(
    "scale scaler weight weights coef coeff coefficient lambda std var variance min max best final time ratio "
    "count num gap diff delta change improvement factor grad gradient norm patience threshold usd price "
    "ppl perplexity"
)
_GRADIENT = _words("grad grads gradient gradients")
_TIME = _words("time timing duration sec secs seconds ms s")
_UNIT = _words("step iter iteration it batch epoch update")
_JOINED = {
    "trainloss": "train loss",
    "valloss": "val loss",
    "testloss": "test loss",
    "evalloss": "eval loss",
    "gradnorm": "grad norm",
    "gnorm": "grad norm",
    "learningrate": "lr",
    "steptime": "step time",
}
_PHRASES = {
    "learning rate": "lr",
    "cross entropy": "xent",
    "err d": "d loss",
    "err g": "g loss",
    "n dcg": "ndcg",
    "m ap": "map",
}
# With a cut-off, as in `recall@20` or `recall_at_20`, these are scores of a ranking. MLflow refuses the `@`.
# A bare number is a cut-off only if it is large and usual, since `recall_5` may be that of a class.
_AT_CUT_OFF = re.compile(
    r"(?<![a-z])(recall|precision|hr)(?:(?:@|[_ -]at[_ -]?)(?=\d|k\b)|[_ -]?(?=(?:20|50|100)(?!\d)))"
)
# Nobody computes these on the training set without saying so. A bare hit rate may be that of anything.
_HELD_OUT_RANKING = re.compile(r"ndcg|mrr|(recall|precision|hr)atk")
# Lightning names a group's rate `lr-AdamW/<group>`, and a group may be called anything, such as "no_decay".
_GROUP_RATE = re.compile(r"(^|[/-])lr-[A-Z]\w*(-\d+)?/.*(?<!-momentum)(?<!-weight_decay)$")


class Guess(NamedTuple):
    """What a metric's name says of it."""

    role: str | None
    rank: tuple[int, ...] = ()
    """Among series of one role, the lowest rank is the main one."""
    part: frozenset[str] = frozenset()
    """The words that make a loss one component of a total, such as "box" in `train/box_loss`."""

    @property
    def is_assigned(self) -> bool:
        """Whether the user gave it this role."""
        return self.rank[:1] == (_ASSIGNED,)


@lru_cache(maxsize=8192)
def words_of(name: str) -> tuple[str, ...]:
    """Return the words of a name in lower case, with other spellings of one thing made alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = _AT_CUT_OFF.sub(r"\1atk ", spaced)
    text = " ".join(_JOINED.get(word, word) for word in re.findall(r"[^\W_]+", spaced))
    for phrase, meaning in _PHRASES.items():
        text = f" {text} ".replace(f" {phrase} ", f" {meaning} ")
    return tuple(text.split())


def recognise(name: str, assigned: Mapping[str, Sequence[str]]) -> Guess:
    """Return the role of a metric. `assigned` maps roles to names or patterns, and overrules the guess."""
    for role, patterns in assigned.items():
        for position, pattern in enumerate(patterns):
            if not matches(name, pattern):
                continue
            if role == NO_ROLE:
                return Guess(None, (_ASSIGNED, position))
            return Guess(role, (_ASSIGNED, position))
    return _guess(name)


def matches(name: str, pattern: str) -> bool:
    """Return whether `pattern` names this metric. Case and a leading `train/` do not count, and `*` is a wildcard."""
    name = name.lower()
    pattern = pattern.lower()
    if pattern in (name, name.removeprefix("train/")):
        return True
    return "*" in pattern and fnmatchcase(name, pattern)


@lru_cache(maxsize=8192)
def _guess(name: str) -> Guess:
    words = frozenset(words_of(name))
    if name.startswith("system/"):
        return Guess(None)
    if _GROUP_RATE.search(name):
        return Guess("lr", (0, len(words)))
    if "lr" in words:
        return _guess_rate(words)
    if "norm" in words and (words & _GRADIENT or words - _TRAIN == {"total", "norm"}):
        return _guess_gradient_norm(words)
    if _is_step_time(words_of(name)):
        return Guess("step_time", (0, "epoch" in words, not words & _UNIT))
    if words & (_LOSS | _ERROR) and not words & _ABOUT:
        return _guess_loss(name)
    return _guess_score(name)


def _guess_rate(words: frozenset[str]) -> Guess:
    about_something_else = words & (_ABOUT | _LOSS | _EVAL | {"momentum", "decay", "acc", "accuracy", "auc"})
    if about_something_else - {"max"}:
        return Guess(None)
    return Guess("lr", (0, len(words - _TRAIN)))


def _guess_gradient_norm(words: frozenset[str]) -> Guess:
    rest = words - _GRADIENT - _TRAIN - _FILLER - _TOTAL - {"norm", "2", "0", "l2"}
    is_one_layer_or_limit = len(rest) > 2 or rest & (_EVAL | {"weight", "bias", "max", "min", "std", "layer"})
    if is_one_layer_or_limit:
        return Guess(None)
    return Guess("grad_norm", (0, len(rest), "epoch" in words))


def _guess_score(name: str) -> Guess:
    words = frozenset(words_of(name))
    rest = words - _TRAIN - _EVAL - _FILLER - _TOTAL
    # A bare `score` may be anything, such as the objective of each trial of a sweep.
    if not scores.names_a_score(rest) or words == {"score"}:
        return Guess(None)
    kind = scores.KINDS.index(scores.kind_of(rest))
    is_bare_ranking = any(map(_HELD_OUT_RANKING.match, rest)) and not words & _TRAIN
    if is_of_validation(name) or is_bare_ranking:
        numbered = re.match(r"valid(?:ation)?_(\d{1,9})-", name)
        number = 0
        if numbered:
            number = int(numbered[1])
        per_batch = bool(words & {"step", "batch"})
        return Guess("eval_score", (kind, per_batch, is_of_test(name), -number, len(rest)))
    return Guess("train_score", (kind, len(rest), "epoch" not in words))


def _is_step_time(ordered: tuple[str, ...]) -> bool:
    words = frozenset(ordered)
    if not words & _TIME or words - _TIME - _UNIT - _TRAIN - _FILLER - {"in", "perf"}:
        return False
    if words - _TRAIN == {"time"}:
        return True
    is_rate = ordered[-1] in _TIME - {"time", "timing", "duration"} and not words & {"time", "timing", "duration"}
    return bool(words & _UNIT) and not is_rate  # `it/s` is a rate, and `s/it` a time.


def is_of_validation(name: str) -> bool:
    """Return whether a metric is of held-out data.

    The last split that a name mentions is its own, as in `Training vs. Validation Loss/Training`.
    """
    return next((word in _EVAL for word in reversed(words_of(name)) if word in _EVAL | _TRAIN), False)


def is_of_test(name: str) -> bool:
    """Return whether a metric is of the test split, which ranks after the validation split among held-out data."""
    return not _TEST.isdisjoint(words_of(name))


def _guess_loss(name: str) -> Guess:
    words = frozenset(words_of(name))
    part = words - _LOSS - _TRAIN - _EVAL - _FILLER - _TOTAL
    is_error = not words & _LOSS
    if is_error:
        part -= _ERROR
        if any(not word.isdigit() for word in part):
            return Guess(None)
    is_total = bool(words & _TOTAL)
    if is_of_validation(name):
        # XGBoost numbers its evaluation sets, and the last is the held-out one.
        number = max((int(word) for word in part if word.isdecimal()), default=0)
        part = frozenset(word for word in part if not word.isdecimal())
        per_batch = bool(words & {"step", "batch"})
        rank = (is_error, len(part), per_batch, is_of_test(name), not is_total, -number)
        return Guess("eval_loss", rank, part)
    return Guess("loss", (is_error, len(part), bool(words & _EVAL), "epoch" in words, not is_total), part)
