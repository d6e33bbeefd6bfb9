"""The callback for Lightning, under either of its two package names."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from mlflow_doctor.integrations.callback import DoctorCallback
from mlflow_doctor.integrations.weights import NOT_SAVED, weights_are_finite

_EVERY_STEP_UNTIL, _LONGEST_INTERVAL = 100, 10
"""Reading a value waits for the device, so after the first steps only some are read."""


def _callback_classes() -> tuple[type, ...]:
    """The two packages are copies that do not accept each other's callbacks, so ours is one of each."""
    used = [name for name in ("lightning", "pytorch_lightning") if find_spec(name)] or ["lightning"]
    return tuple(import_module(f"{name}.pytorch" if name == "lightning" else name).Callback for name in used)


class LightningCallback(DoctorCallback, *_callback_classes()):  # type: ignore[misc]
    """`Trainer(callbacks=[LightningCallback()])`, with or without MLflow.

    It adds the loss, learning rate, gradient norm and step time where these are not logged, and with `stop_on`
    ends training cleanly on all ranks.
    """

    _step = 0
    _norm: torch.Tensor | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step, self._seen = trainer.global_step, dict[str, Any]()
        params = {name: value for name, value in pl_module.hparams.items() if isinstance(value, int | float | str)}
        params |= {"gradient_clip_val": trainer.gradient_clip_val, "precision": trainer.precision}
        params |= {"max_steps": trainer.max_steps, "ckpt_path": trainer.ckpt_path}
        logger = next((each for each in trainer.loggers if type(each).__name__ == "MLFlowLogger"), None)
        run = None
        if logger is not None and trainer.is_global_zero:
            with self.catching_errors("finding the logger's run"):
                run = logger.experiment.tracking_uri, logger.run_id
        self.begin_run(params, is_main=trainer.is_global_zero, mlflow_run=run)

    def _is_read(self, trainer: Any, step: int) -> bool:
        return step <= _EVERY_STEP_UNTIL or step % min(_LONGEST_INTERVAL, trainer.log_every_n_steps or 50) == 0

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self.is_main and self._is_read(trainer, trainer.global_step + 1) and len(trainer.optimizers) == 1:
            with self.catching_errors("measuring the gradient norm"):
                self._norm = _gradient_norm(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._step:  # Gradients are being accumulated.
            return
        self._step = trainer.global_step
        self.record_step_end()
        if not self._is_read(trainer, self._step):
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        loss = loss.detach() * trainer.accumulate_grad_batches if isinstance(loss, torch.Tensor) else None
        rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups if "lr" in group]
        norm, self._norm = self._norm, None
        extras = {"loss": loss, "grad_norm": norm, "lr": max(rates, default=None)}
        self.record_metrics(self._step - 1, self._fresh_metrics(trainer), extras)  # Lightning's loggers count from 0
        self._stop_if_due(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.pause_step_timer()
        if self.is_training and not trainer.sanity_checking:
            self.record_metrics(trainer.global_step - 1, self._fresh_metrics(trainer))
            self._stop_if_due(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_run()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.is_training:
            self.end_run()

    def _fresh_metrics(self, trainer: Any) -> dict[str, Any]:
        """Lightning keeps each metric's last value for ever. A new value is a new tensor."""
        current = {name: value for name, value in trainer.callback_metrics.items() if isinstance(value, torch.Tensor)}
        fresh = {name: value for name, value in current.items() if self._seen.get(name, lambda: None)() is not value}
        self._seen = {name: weakref.ref(value) for name, value in current.items()}
        return {name: value for name, value in fresh.items() if f"{name}_step" not in current}

    def _stop_if_due(self, trainer: Any, model: Any) -> None:
        agree = trainer.strategy.reduce_boolean_decision
        if not self.may_stop or not agree(self.wants_to_stop(), all=False):
            return
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None  # These would overrule the stop.
        if agree(weights_are_finite(model), all=True):
            path = os.path.join(trainer.default_root_dir, f"doctor-stop-step={trainer.global_step}.ckpt")
            trainer.save_checkpoint(path)
            self.record_stop(f"A checkpoint is saved as {path}.")
        else:
            for checkpointer in trainer.checkpoint_callbacks:  # They would replace the last good checkpoint.
                checkpointer.save_top_k, checkpointer.save_last = 0, False
            self.record_stop(NOT_SAVED)


def _gradient_norm(trainer: Any, optimizer: Any) -> torch.Tensor | None:
    """None where this rank holds only a shard, or the gradients are still scaled."""
    is_scaled = getattr(trainer.precision_plugin, "scaler", None) and getattr(
        optimizer, "_step_supports_amp_scaling", 0
    )
    if is_scaled or any(word in type(trainer.strategy).__name__ for word in ("FSDP", "DeepSpeed", "ModelParallel")):
        return None
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norms = [torch.linalg.vector_norm(each.coalesce().values() if each.is_sparse else each) for each in gradients]
    return torch.stack([norm.float().to(norms[0].device) for norm in norms]).norm() if norms else None
