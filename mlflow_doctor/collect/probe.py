"""The adapter for optimizers that dill pickled under the first release.

dill copies an optimizer's class, with our wrapper around its `step`, and refers to that wrapper's globals by the names
below. Only unpickling imports this module.
"""

import sys
from types import SimpleNamespace
from typing import Any

from torch import optim

from mlflow_doctor.collect.torch import wrappers
from mlflow_doctor.collect.torch.step_hooks import _watched as _watched

__path__: list[str] = []


def __getattr__(name: str) -> Any:
    return optim if name == "optim" else getattr(wrappers, name)


def no_shortcut(details: object) -> bool:
    return False


AUDIENCE = SimpleNamespace(muted=(), shortcuts={})
vars(optim)["_mlflow_doctor"] = SimpleNamespace(audience=AUDIENCE, tell=wrappers.tell, no_shortcut=no_shortcut)
attach = audience = step_hooks = wrapping = sys.modules[__name__]
for _name in ("attach", "attach.audience", "attach.step_hooks", "attach.wrapping"):
    sys.modules[f"{__name__}.{_name}"] = attach
