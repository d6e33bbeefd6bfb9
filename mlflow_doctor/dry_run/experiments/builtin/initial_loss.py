"""Reads the script's first loss, which was noted as it was recorded."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InitialLoss
from mlflow_doctor.dry_run.experiments import origins
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.replay import Replay


class ReadInitialLoss(Experiment):
    measures = (InitialLoss,)

    def run(self, replay: Replay) -> Iterator[InitialLoss]:
        layer = None
        for call in replay.recording.calls:
            layer = call.last_layer if call.is_model else layer
            if call.against_chance and layer is not None:
                # A pretrained body may end in a norm, with the new head applied as a function.
                is_output = any(
                    call.against_chance[2] in (len(each), 2 * len(each)) for each in layer.parameters() if each.dim()
                )
                yield InitialLoss(*call.against_chance, replay.name_of(layer), is_output and layer in origins.LOADED)
                return
        raise NotChecked("the loss is not a cross-entropy of torch's over hard labels, so chance is not known")
