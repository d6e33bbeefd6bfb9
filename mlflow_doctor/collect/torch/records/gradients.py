"""What has happened to the gradients in a sampled step. Observers share one measurement of their norms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlflow_doctor.collect.torch.compat import stored_values
from mlflow_doctor.collect.torch.records.training import ParameterRecord
from mlflow_doctor.collect.torch.tensors import GradientMark, norms, readable


class Gradients:
    """The gradients of the current step, if it is sampled."""

    def __init__(self) -> None:
        self.saw_backward = False
        """Whether a backward has been followed since sampling began."""
        self.received: dict[ParameterRecord, GradientMark] = {}
        """Each gradient that backward has written since its parameter's last step, as backward left it."""
        self.before_clipping: dict[ParameterRecord, float] = {}
        """Their unscaled norms, if they were clipped."""
        self.is_rescaled = False
        """Whether they have been clipped or unscaled since the latest backward."""
        self.measured: dict[ParameterRecord, float | None] = {}

    def norms(self, parameters: Sequence[ParameterRecord]) -> dict[ParameterRecord, float | None]:
        """Return what `gradient_norms` would at `GradientsReady`, measuring each only once in a step."""
        self.measured |= gradient_norms([parameter for parameter in parameters if parameter not in self.measured])
        return {parameter: self.measured[parameter] for parameter in parameters}

    def forget(self, parameters: Iterable[ParameterRecord]) -> None:
        for parameter in parameters:
            self.received.pop(parameter, None)
            self.before_clipping.pop(parameter, None)


def gradient_norms(parameters: Sequence[ParameterRecord]) -> dict[ParameterRecord, float | None]:
    """Return each gradient's norm: None where there is none, and 0 where nothing can be read, as in an empty shard."""
    found: dict[ParameterRecord, float | None] = dict.fromkeys(parameters)
    dense = {}
    for parameter in parameters:
        gradient = parameter.gradient()
        if gradient is None:
            continue
        found[parameter] = 0.0
        values = readable(stored_values(gradient))
        if values is not None:
            dense[parameter] = values
    found.update(zip(dense, norms(list(dense.values())), strict=True))
    return found
