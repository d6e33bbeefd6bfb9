"""Advice and evidence that several rules give, with numbers from the run."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.curves.analysis.setup import setup

SLIGHT_CUT, USUAL_CUT, DEEP_CUT = 2, 3, 10
"""The factors by which people lower a learning rate, for a nuisance, a setback and a wreck."""
_RECENT_NORMS = 200
"""The usual gradient norm is taken from this many points before the trouble."""
_USUAL_QUANTILE = 0.9
"""Nine in ten norms are below the one that is called usual."""
_CLIP_HEADROOM = 1.5
"""A limit this far above the usual norm leaves ordinary steps alone."""
_LOOSE_CLIP = 3
"""A limit of more than this many times the usual norm protects little."""


def round_number(value: float) -> str:
    """One significant digit, as people write a setting."""
    return number(float(f"{value:.0e}"))


def lower_lr(run: Run, step: float, factor: float = USUAL_CUT) -> str:
    known = run.derive(setup)
    then = known.lr.at(step)
    rate = then if then > 0 else known.peak_lr
    if not rate:
        return f"Divide the learning rate by {factor:g}."
    return f"Lower the learning rate from {number(rate)} to {round_number(rate / factor)}."


def clip(run: Run, last_good_step: float) -> str:
    norms = run.series("grad_norm").between(-np.inf, last_good_step).tail(_RECENT_NORMS).finite().values
    usual = float(np.sort(norms)[int(len(norms) * _USUAL_QUANTILE)]) if len(norms) else 0
    limit = run.derive(setup).clips_at
    if limit and (not usual or limit <= _LOOSE_CLIP * usual):
        return f"Gradients are clipped at {number(limit)} already, so look at the data and the learning rate."
    if not usual:
        return "Clip the gradient norm, at 1.0 to begin with."
    advised = round_number(usual * _CLIP_HEADROOM)
    return f"Clip the gradient norm at {advised}: 9 in 10 norms before were under {number(usual)}."


def roll_back(last_good_step: int | None) -> list[str]:
    return [] if last_good_step is None else [f"Resume from a checkpoint at or before step {last_good_step}."]


def first_layer(run: Run, rule: str) -> list[Evidence]:
    """The first layer that the probe saw affected, if the loop was watched."""
    seen = (run.loop or {}).get("first_affected", {}).get(rule)
    return [Evidence(seen["name"], f"the first layer affected, at optimizer step {seen['step']}")] if seen else []
