"""What a param that differs between two runs bears on, as far as its name and its values tell."""

from __future__ import annotations

import math
import re
from typing import Literal

from mlflow_doctor.core.roles import words_of

ParamKind = Literal["learning", "input", "number", "text", "version", "speed", "bookkeeping", "seed"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The words in the names of params that bear on what is learned, on speed alone, and on neither.
_LEARNING = _words(
    "lr momentum beta beta1 beta2 betas eps epsilon decay wd dropout batch bs epochs epoch optimizer optim opt "
    "scheduler schedule warmup clip hidden width depth layers heads dim units model arch architecture backbone "
    "activation init lora alpha gamma lambda smoothing temperature augment augmentation aug noise normalize "
    "normalise norm shuffle dataset data samples size len length accumulation accum precision fp16 bf16 amp dtype "
    "loss criterion estimators leaves subsample freeze frozen pretrained steps iters iterations l1 l2 fraction"
)
_SPEED = _words("workers jobs threads pin prefetch compile device devices gpus benchmark checkpointing cache tf32")
_BOOKKEEPING = _words("log logging print verbose save eval report progress tqdm plot debug checkpoint ckpt")
_EVALUATION = _words("test testing val valid validation eval evaluation predict inference")
_PORTIONS = _words("batch bs every freq frequency interval steps iters iterations epoch epochs")
"""Beside a word for evaluation, these say how often it is done, or how much at once."""
_IDENTITY = _words(
    "dir directory folder output out run job id uuid time timestamp date started created host hostname port pid "
    "user owner author notes note comment description tag tags experiment project trial attempt url uri"
)
_INPUTS = _words("data dataset train model pretrained init resume config tokenizer vocab")
"""A path is kept if its param has one of these words, and its last part differs."""
_SHAPING = _words("resume load from split fraction alpha sigma std target transform")
"""With one of these, a word such as `checkpoint`, `eval` or `log` is about the training after all."""
_SHAPES = _words("dim size channels features rank")
_GENERATED = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{32}|20\d\d-?[01]\d-?[0-3]\d[T_ -]?\d\d|\b1\d{9}\b| at 0x")
_YEAR_2001 = 1e9
"""In seconds since 1970."""
_PATH = re.compile(r"(\w+://|[~.]{0,2}/|[A-Za-z]:\\).*|.*[/\\].*\.\w{1,8}")


def kind_of_param(name: str, now: str, then: str) -> ParamKind | None:
    """Return what a param bears on, or None if it differs between any two runs, as an output path does."""
    words = frozenset(words_of(name))
    own_words = frozenset(words_of(re.split(r"[./]", name)[-1]))  # Without a prefix, such as `model.` or `data/`.
    is_plain = as_number(now) is not None or now.lower() in ("true", "false")
    # `model_checkpoint` names where training starts, and `checkpoint_dir` where it saves.
    is_input = own_words & _INPUTS and not words & (_BOOKKEEPING - {"checkpoint", "ckpt"} | {"output", "out", "cache"})
    if "seed" in words or {"random", "state"} <= words:
        return "seed"
    if _PATH.fullmatch(now) or _PATH.fullmatch(then):
        ends = [re.split(r"[/\\]", path.rstrip("/\\"))[-1] for path in (now, then)]
        if is_input and ends[0] != ends[1] and not _is_generated(ends[0]):
            return "input"
        return None
    if _is_generated(now) or words == {"name"} or _names_a_process_rank(own_words):
        return None
    if words & {"commit", "sha", "git"} or ("version" in words and not is_input):
        return "version"
    if own_words & _IDENTITY and not own_words & (_SHAPES | _INPUTS | _LEARNING):
        return None
    if own_words & _SPEED and "batch" not in own_words:  # As in `per_device_train_batch_size`.
        return "speed"
    if _is_bookkeeping(words, own_words) and (is_plain or not is_input):
        return "bookkeeping"
    if own_words & _LEARNING:
        return "learning"
    if is_plain or words & _LEARNING:
        return "number"
    return "text"


def _is_bookkeeping(words: frozenset[str], own_words: frozenset[str]) -> bool:
    """Return whether a param is about logging, saving, or the pace of evaluation, as `test_batch_size` is.

    `test_size` and `log_alpha` are not: one takes rows from the training, and the other is a logarithm.
    """
    if words & _EVALUATION and own_words & _PORTIONS and "train" not in words:
        return True
    return bool(own_words & _BOOKKEEPING) and not own_words & _SHAPING


def _names_a_process_rank(words: frozenset[str]) -> bool:
    """Return whether the words are such as `local_rank`. A bare `rank` may be that of a LoRA."""
    return len(words) > 1 and words - {"local", "global", "node"} == {"rank"}


def is_incidental(name: str, value: str) -> bool:
    """Return whether a param holds an id, a time, or a path that is no input."""
    return bool(_PATH.fullmatch(value) or _is_generated(value)) and kind_of_param(name, value, "") is None


def _is_generated(text: str) -> bool:
    """Return whether a value is an id or a time. The many digits of a sampled rate may spell a date by chance."""
    value = as_number(text)
    return bool(_GENERATED.search(text)) and (value is None or value > _YEAR_2001)


def as_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    return value


def is_equal(now: str, then: str) -> bool:
    return now == then or (as_number(now) is not None and as_number(now) == as_number(then))  # 1e-3 is 0.001.
