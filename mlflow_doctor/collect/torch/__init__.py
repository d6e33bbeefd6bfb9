"""The probe, which turns torch's calls into the events of a training loop.

`probe`, `waking`, `collector`, `function_trace`, `events` and `observer` can be imported without importing torch.
"""

from mlflow_doctor.collect.torch import released_pickles

released_pickles.stand_in_for(__name__, "hooks", "router", "step_hooks", "wrappers")
