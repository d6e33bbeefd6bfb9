"""Advice and evidence that several rules give, with numbers from the run."""

from __future__ import annotations

import numpy as np

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.curves.analysis.setup import setup


def round_number(value: float) -> str:
    """One significant digit, as people write a setting."""
    return number(float(f"{value:.0e}"))


def lower_lr(run: Run, step: float, factor: float = 3) -> str:
    known = run.derive(setup)
    then = known.lr.at(step)
    rate = then if then > 0 else known.peak_lr
    if not rate:
        return f"Divide the learning rate by {factor:g}."
    return f"Lower the learning rate from {number(rate)} to {round_number(rate / factor)}."


def clip(run: Run, last_good_step: float) -> str:
    norms = run.series("grad_norm").between(-np.inf, last_good_step).tail(200).finite().values
    usual = float(np.sort(norms)[int(len(norms) * 0.9)]) if len(norms) else 0
    limit = run.derive(setup).clips_at
    if limit and (not usual or limit <= 3 * usual):
        return f"Gradients are clipped at {number(limit)} already, so look at the data and the learning rate."
    if not usual:
        return "Clip the gradient norm, at 1.0 to begin with."
    return f"Clip the gradient norm at {round_number(usual * 1.5)}: 9 in 10 norms before were under {number(usual)}."


def roll_back(last_good_step: int | None) -> list[str]:
    return [] if last_good_step is None else [f"Resume from a checkpoint at or before step {last_good_step}."]


def first_layer(run: Run, rule: str) -> list[Evidence]:
    """The first layer that the probe saw affected, if the loop was watched."""
    seen = (run.loop or {}).get("first_affected", {}).get(rule)
    return [Evidence(seen["name"], f"the first layer affected, at optimizer step {seen['step']}")] if seen else []
