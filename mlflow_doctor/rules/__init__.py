"""The built-in rules: one rule, one file, in a folder for each kind of evidence.

Each can be imported from here by its class name, as in `from mlflow_doctor.rules import LossSpike`.
"""

from collections.abc import Sequence

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules import (
    batches,
    curves,
    data,
    differences,
    experiments,
    loop,
    machine,
    reference,
    review,
    rows,
    run,
    time,
    updates,
    usage,
)

FAMILIES: dict[str, Sequence[type[Detector]]] = {
    "curves": curves.RULES,
    "run": run.RULES,
    "usage": usage.RULES,
    "machine": machine.RULES,
    "data": data.RULES,
    "rows": rows.RULES,
    "loop": loop.RULES,
    "batches": batches.RULES,
    "updates": updates.RULES,
    "time": time.RULES,
    "experiments": experiments.RULES,
    "differences": differences.RULES,
    "review": review.RULES,
    "reference": reference.RULES,
}


def __getattr__(name: str) -> type[Detector]:
    for family in FAMILIES.values():
        for rule in family:
            if rule.__name__ == name:
                return rule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
