"""Columns that say where a row belongs, and are not metrics themselves."""

import re
from functools import lru_cache

from mlflow_doctor.core.roles import recognise, words_of

# Each best first.
STEPS = (
    "global step",
    "global steps",
    "step",
    "steps",
    "iteration",
    "iterations",
    "iter",
    "iters",
    "itr",
    "it",
    "iter num",
    "step num",
    "update",
    "updates",
    "num updates",
    "batch",
    "batch idx",
    "batch index",
    "_step",
)
EPOCHS = ("epoch", "epochs", "ep", "epoch num", "round")
CLOCKS = (
    "timestamp",
    "wall time",
    "walltime",
    "datetime",
    "date",
    "time",
    "runtime",
    "elapsed",
    "elapsed time",
    "time elapsed",
    "total time",
)
SPLITS = ("split", "phase", "mode", "stage", "set", "subset", "type")
METRIC_NAMES = ("key", "metric", "metric name", "tag", "name")
RUN_IDS = ("run id", "run uuid")
RUN_NAMES = ("run", "run name")
LABELS = frozenset((*SPLITS, *METRIC_NAMES, *RUN_IDS, *RUN_NAMES))

TRAIN_SPLITS = frozenset({"train", "training"})
EVAL_SPLITS = frozenset({"val", "valid", "validation", "eval", "evaluation", "dev", "test", "testing"})

_TOO_LONG_FOR_A_NAME = 60


@lru_cache(maxsize=8192)
def plain(name: str) -> str:
    """Return a name without its spelling: `trainer/global_step` and `Global Step` are both "global step"."""
    if name == "_step":  # W&B's count of `log` calls must not be taken for the user's step.
        return name
    words = words_of(re.sub(r"\(.*\)|\[.*\]", "", name))
    if len(words) > 1 and words[0] in ("train", "trainer", "training", "current"):
        words = words[1:]
    ends_in_unit = len(words) > 1 and words[-1] in ("s", "sec", "secs", "seconds")
    if ends_in_unit and " ".join(words[:-1]) in CLOCKS:
        words = words[:-1]
    return " ".join(words)


def is_axis(name: str) -> bool:
    """Return whether a column of this name counts steps or epochs."""
    return plain(name) in STEPS or plain(name) in EPOCHS


def is_known(name: str) -> bool:
    """Return whether a training log would have a column of this name."""
    if len(name) >= _TOO_LONG_FOR_A_NAME:
        return False
    return is_axis(name) or recognise(name, {}).role is not None
