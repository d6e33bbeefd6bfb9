"""The callback for the Hugging Face Trainer, and for TRL's trainers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from mlflow_doctor.integrations.callback import DoctorCallback
from mlflow_doctor.integrations.weights import NOT_SAVED, weights_are_finite

if TYPE_CHECKING:
    from torch import nn
    from transformers import TrainerControl, TrainerState, TrainingArguments

_PARAMS = (
    "learning_rate",
    "warmup_steps",
    "warmup_ratio",
    "max_grad_norm",
    "fp16",
    "bf16",
    "load_best_model_at_end",
    "per_device_train_batch_size",
    "group_by_length",
    "num_generations",
)
_AGREE_EVERY = 10
"""Steps. Agreeing on a stop is a collective, which waits for the device."""


class HuggingFaceCallback(DoctorCallback, TrainerCallback):
    """Diagnoses a Trainer's run, with or without MLflow: `Trainer(..., callbacks=[HuggingFaceCallback()])`.

    It adds the step time, and with `stop_on` ends training cleanly on all ranks.
    """

    _save_on_stop: bool | None = None
    """Whether the weights are worth a checkpoint, once we have stopped training."""

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        config = getattr(model, "config", None)
        params = {name: getattr(args, name, None) for name in _PARAMS}
        params["max_steps"] = state.max_steps
        params |= {name: getattr(config, name, None) for name in ("vocab_size", "_name_or_path")}
        if "Classification" in type(model).__name__:
            params["num_labels"] = getattr(config, "num_labels", None)
        self._save_on_stop = None
        self.begin_run(params, is_main=state.is_world_process_zero)

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        self.record_step_end()
        if args.world_size == 1 or state.global_step % _AGREE_EVERY == 0:
            self._stop_if_due(args, control, model)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        model: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        # Only the closing summary has `total_flos`. Its `train_loss` is an average, and no point of a curve.
        if logs and "total_flos" not in logs:
            self.record_metrics(state.global_step, logs)
            self._stop_if_due(args, control, model)

    def on_evaluate(self, *args: object, **kwargs: object) -> None:
        self.pause_step_timer()

    on_save = on_evaluate

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._save_on_stop is False:  # The epoch's own checkpoint could rotate the last good one away.
            control.should_save = False

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self.end_run()

    def _stop_if_due(self, args: TrainingArguments, control: TrainerControl, model: nn.Module) -> None:
        """Stop every rank if the main one wants to, with a checkpoint if the weights of all are finite."""
        if not self.may_stop or not _on_any_rank(self.wants_to_stop(), args):
            return
        has_broken_weights = _on_any_rank(not weights_are_finite(model), args)
        self._save_on_stop = not has_broken_weights
        control.should_training_stop = True
        control.should_save = self._save_on_stop
        if self._save_on_stop:
            self.record_stop(f"A checkpoint is saved in {args.output_dir}.")
        else:
            self.record_stop(NOT_SAVED)


def _on_any_rank(holds: bool, args: TrainingArguments) -> bool:
    """Return whether something holds on any rank. It is a collective, so every rank must call it."""
    if args.world_size == 1 or not torch.distributed.is_initialized():
        return holds
    votes = torch.tensor(int(holds), device=args.device)
    torch.distributed.all_reduce(votes)
    return bool(votes.item())
