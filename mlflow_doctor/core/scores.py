"""The kinds of score, such as accuracy and reward, and which way each is better."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple


class ScoreKind(NamedTuple):
    """A family of scores that are read alike."""

    name: str
    pattern: str
    """One word of a metric's name must match this."""
    higher_is_better: bool = True
    is_share: bool = True
    """It lies between 0 and 1, or between 0 and 100."""


# Of several scores, the earliest kind here is the main one.
ACCURACY = ScoreKind("accuracy", r"acc1?|accu|accuracy|accuracies|top1")
AUC = ScoreKind("AUC", r"auc|auroc|rocauc")
F1 = ScoreKind("F1", r"f1|fscore|dice|m?iou")
MAP = ScoreKind("mAP", r"m?ap(\d\d)?b?|aucpr|auprc")
RANKING = ScoreKind("ranking score", r"(ndcg|mrr|hits?|hitrate)\d{0,4}|(recall|precision|hr)atk", is_share=False)
"""A good one may be 0.05, so it is read by what it has gained, and not by how far it is from 1."""
TOP_K = ScoreKind("top-k accuracy", r"acc5|top5")
ERROR = ScoreKind("error", r"m?error|err|wer|cer|eer", higher_is_better=False, is_share=False)
PERPLEXITY = ScoreKind("perplexity", r"ppl|perplexity", higher_is_better=False, is_share=False)
REWARD = ScoreKind("reward", r"rew|rewards?|returns?", is_share=False)
OTHER = ScoreKind("score", r"score", is_share=False)
KINDS = (ACCURACY, AUC, F1, MAP, RANKING, TOP_K, ERROR, PERPLEXITY, REWARD, OTHER)

# Any other word makes a metric the score of one class or part, or a statistic of a score.
_QUALIFIER = re.compile(
    r"\d+|[bkm]|top|macro|micro|weighted|balanced|binary|multi|multiclass|sparse|categorical|token|roc|pr|rate|cosine"
    r"|coco|bbox|box|ep|episode|episodic|rollout|env|objective|rlhf|set|at|ratio|dot"
)
_OTHER_SCORES = frozenset(
    {"r2", "bleu", "rouge", "rouge1", "rouge2", "mcc", "psnr", "ssim", "pearson", "spearman", "match"}
)
_OTHER_ERRORS = frozenset({"mae", "mape", "mse", "rmse", "fid", "brier"})
_STATISTICS = frozenset(
    {"std", "var", "min", "max", "weight", "coef", "count", "num", "time", "rank", "loss", "system", "cache"}
)


def kind_of(words: Iterable[str]) -> ScoreKind:
    """Return the kind of score that the words name. An unknown one is better when higher, as in scikit-learn."""
    words = set(words)
    kinds = [kind for kind in KINDS if any(re.fullmatch(kind.pattern, word) for word in words)]
    if ERROR in kinds:  # As in `top1_error`.
        return ERROR
    if ACCURACY in kinds and (TOP_K in kinds or ("top" in words and "1" not in words) or "5" in words):
        return TOP_K
    if AUC in kinds and "pr" in words:
        return MAP
    return next(iter(kinds), OTHER)


def score_direction(words: Iterable[str]) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 for no score. It knows more names than have a role."""
    words = set(words)
    if words & _STATISTICS:
        return 0
    if words & _OTHER_ERRORS and "neg" not in words:
        return -1
    if not (any(map(_names_a_kind, words)) or words & _OTHER_SCORES):
        return 0
    if "neg" in words or kind_of(words).higher_is_better:
        return 1
    return -1


def names_a_score(words: Iterable[str]) -> bool:
    """Return whether these words, which are a name without its split, name a score and nothing more."""
    telling = [word for word in words if not _QUALIFIER.fullmatch(word)]
    return bool(telling) and all(map(_names_a_kind, telling))


def _names_a_kind(word: str) -> bool:
    return any(re.fullmatch(kind.pattern, word) for kind in KINDS)
