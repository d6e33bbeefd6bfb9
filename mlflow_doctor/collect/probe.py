"""Leads the optimizers that were pickled under the first release to `released_pickles`. Only they import it."""

from types import SimpleNamespace

from torch import optim

from mlflow_doctor.collect.torch import released_pickles

__path__: list[str] = []

released_pickles.stand_in_for(__name__, "attach", "attach.audience", "attach.step_hooks", "attach.wrapping")
vars(optim)["_mlflow_doctor"] = SimpleNamespace(
    audience=released_pickles.AUDIENCE, tell=released_pickles.tell, no_shortcut=released_pickles.no_shortcut
)
