import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.machine.base import MachineRule

_NOT_PACKAGES = ("NVIDIA driver", "Python")
_FIRST_SUSPECTS = (
    *_NOT_PACKAGES,
    "torch",
    "tensorflow",
    "jax",
    "keras",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "deepspeed",
    "bitsandbytes",
    "flash-attn",
    "lightning",
    "pytorch-lightning",
    "tokenizers",
    "datasets",
    "xgboost",
    "lightgbm",
    "scikit-learn",
    "numpy",
    "pandas",
)
_MOST_SHOWN = 10
"""This many changes are listed as evidence."""


@dataclass
class EnvironmentChanged(MachineRule):
    """Packages, Python or the driver have changed since the experiment's last healthy run.

    If this run behaves differently with the same code, these are the first suspects. It is always info.
    A package that was only added does not count.

    To rule the change out, install the earlier versions with the command given.

    Bad:

        $ pip install --upgrade transformers

    Mended:

        $ pip install -r requirements.lock
    """

    rule = "environment-changed"

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        baseline = machine.baseline
        if baseline is None:
            raise NotChecked("there is no earlier healthy run to compare with")
        changes = {name: (old, new) for name, (old, new) in baseline.changes.items() if old}
        if not changes:
            return
        names = [name for name in _FIRST_SUSPECTS if name in changes]
        names += sorted(name for name in changes if name not in _FIRST_SUSPECTS)
        shown = {name: changes[name] for name in names[:_MOST_SHOWN]}
        pins = [f"{name}=={changes[name][0]}" for name in names if name not in _NOT_PACKAGES]
        if pins:
            advice = f"To go back: pip install {shlex.join(pins)}"
        else:
            advice = "To rule it out, use the earlier image."
        yield self.diagnose(
            Severity.INFO,
            f"{listed(names)} changed since the last healthy run",
            explanation=f"If this run behaves differently from run {baseline.run_id}, suspect these first.",
            confidence=0.99,
            evidence=[Evidence(name, f"was {old}, is {new or 'absent'}") for name, (old, new) in shown.items()],
            suggestions=[advice],
        )
