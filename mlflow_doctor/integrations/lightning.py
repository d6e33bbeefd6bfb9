"""The callback for Lightning, under either of its two package names.

Where they are not logged, it adds the loss, the rate and the gradient norm: at each of the first 100 steps, and then at
every tenth, or every `log_every_n_steps` if that is less.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from mlflow_doctor.integrations.callback import DoctorCallback
from mlflow_doctor.integrations.weights import NOT_SAVED, weights_are_finite

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from torch.optim import Optimizer

_EVERY_STEP_UNTIL = 100
"""Reading a value waits for the device, so after this many steps only some are read."""
_LONGEST_INTERVAL = 10
_CALLBACK_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_SHARDING_STRATEGIES = ("FSDP", "DeepSpeed", "ModelParallel")


def _callback_classes() -> tuple[type, ...]:
    """Return the Callback class of each of the two packages that is installed.

    They are copies that do not accept each other's callbacks, so ours is one of each.
    """
    packages = [package for package in _CALLBACK_MODULES if find_spec(package)] or ["lightning"]
    return tuple(import_module(_CALLBACK_MODULES[package]).Callback for package in packages)


class LightningCallback(DoctorCallback, *_callback_classes()):  # type: ignore[misc]
    """Diagnoses a Lightning run, with or without MLflow: `Trainer(callbacks=[LightningCallback()])`.

    It adds the loss, learning rate, gradient norm and step time where these are not logged, and with `stop_on`
    ends training cleanly on all ranks.
    """

    _step = 0
    _norm: torch.Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._seen: dict[str, weakref.ref[torch.Tensor]] = {}
        params = {name: value for name, value in pl_module.hparams.items() if isinstance(value, int | float | str)}
        params |= {
            "gradient_clip_val": trainer.gradient_clip_val,
            "precision": trainer.precision,
            "max_steps": trainer.max_steps,
            "ckpt_path": trainer.ckpt_path,
        }
        logger = next((each for each in trainer.loggers if type(each).__name__ == "MLFlowLogger"), None)
        run = None
        if logger is not None and trainer.is_global_zero:
            with self.catching_errors("finding the logger's run"):
                run = (logger.experiment.tracking_uri, logger.run_id)
        self.begin_run(params, is_main=trainer.is_global_zero, mlflow_run=run)

    def _is_read(self, trainer: Trainer, step: int) -> bool:
        """Return whether the values of this step are read."""
        if step <= _EVERY_STEP_UNTIL:
            return True
        interval = min(_LONGEST_INTERVAL, trainer.log_every_n_steps or _LONGEST_INTERVAL)
        return step % interval == 0

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.is_main and self._is_read(trainer, trainer.global_step + 1) and len(trainer.optimizers) == 1:
            with self.catching_errors("measuring the gradient norm"):
                self._norm = _gradient_norm(trainer, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:  # Gradients are being accumulated.
            return
        self._step = trainer.global_step
        self.record_step_end()
        if not self._is_read(trainer, self._step):
            return
        with self.catching_errors("reading a step's values"):
            extras = {"loss": _loss(trainer, outputs), "grad_norm": self._norm, "lr": _highest_rate(trainer)}
            self._norm = None
            logged_step = self._step - 1  # Lightning's loggers count from 0.
            self.record_metrics(logged_step, self._fresh_metrics(trainer), extras)
        self._stop_if_due(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.pause_step_timer()
        if self.is_training and not trainer.sanity_checking:
            self.record_metrics(trainer.global_step - 1, self._fresh_metrics(trainer))
            self._stop_if_due(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.end_run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.is_training:
            self.end_run()

    def _fresh_metrics(self, trainer: Trainer) -> dict[str, torch.Tensor]:
        """Return the metrics that were logged since the last call.

        Lightning keeps each metric's last value for ever. A new value is a new tensor.
        """
        current = {name: value for name, value in trainer.callback_metrics.items() if isinstance(value, torch.Tensor)}
        fresh: dict[str, torch.Tensor] = {}
        for name, value in current.items():
            was_seen = name in self._seen and self._seen[name]() is value
            has_step_twin = f"{name}_step" in current
            if not was_seen and not has_step_twin:
                fresh[name] = value
        self._seen = {name: weakref.ref(value) for name, value in current.items()}
        return fresh

    def _stop_if_due(self, trainer: Trainer, model: LightningModule) -> None:
        """Stop every rank if the main one wants to, with a checkpoint if the weights of all are finite."""
        agree = trainer.strategy.reduce_boolean_decision
        if not self.may_stop or not agree(self.wants_to_stop(), all=False):
            return
        trainer.should_stop = True
        # These would overrule the stop.
        trainer.fit_loop.min_epochs = None
        trainer.fit_loop.epoch_loop.min_steps = None
        if agree(weights_are_finite(model), all=True):
            path = os.path.join(trainer.default_root_dir, f"doctor-stop-step={trainer.global_step}.ckpt")
            trainer.save_checkpoint(path)
            self.record_stop(f"A checkpoint is saved as {path}.")
        else:
            for checkpointer in trainer.checkpoint_callbacks:  # They would replace the last good checkpoint.
                checkpointer.save_top_k = 0
                checkpointer.save_last = False
            self.record_stop(NOT_SAVED)


def _loss(trainer: Trainer, outputs: Any) -> torch.Tensor | None:
    """Return the loss of a training step, as it was before Lightning divided it for accumulation."""
    loss = outputs
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
    if not isinstance(loss, torch.Tensor):
        return None
    return loss.detach() * trainer.accumulate_grad_batches


def _highest_rate(trainer: Trainer) -> float | None:
    rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups if "lr" in group]
    return max(rates, default=None)


def _gradient_norm(trainer: Trainer, optimizer: Optimizer) -> torch.Tensor | None:
    """Return the norm of all gradients, or None where this rank holds only a shard, or they are still scaled."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    unscales_in_step = getattr(optimizer, "_step_supports_amp_scaling", False)
    is_sharded = any(word in type(trainer.strategy).__name__ for word in _SHARDING_STRATEGIES)
    if (scaler and unscales_in_step) or is_sharded:
        return None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norms = [_norm_of(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if not norms:
        return None
    return torch.stack([norm.float().to(norms[0].device) for norm in norms]).norm()


def _norm_of(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    return torch.linalg.vector_norm(gradient)
