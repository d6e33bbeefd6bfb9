"""Observes whether the models are in training mode when they are trained."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import BATCH_NORMS
from mlflow_doctor.collect.torch.loop import SAMPLED_A_STEP, WALKED_A_STEP, TorchObserver
from mlflow_doctor.collect.torch.models import Layer, Model, Parameter
from mlflow_doctor.collect.torch.tensors import random_state
from mlflow_doctor.core.evidence.questions import EVAL_DROPOUT, LAYER_MODE, MODE, TRAIN_RANDOM, Mode, Randomness


@dataclass
class _Modes:
    """Over the backward passes of one step. Training mode in any of them counts, as in adversarial training."""

    flags: list[bool | None]
    """One for each of the model's layers."""
    training: set[str] | None
    """The paths of the modules that were in training mode, if any layer was not."""


class TrainMode(TorchObserver):
    measures = (MODE, LAYER_MODE, TRAIN_RANDOM, EVAL_DROPOUT)

    def __init__(self) -> None:
        super().__init__()
        self._modes: dict[Model, _Modes] = {}
        self._random_state: bytes | None = None

    @listen(events.DropoutCalled)
    def note_dropout(self, event: events.DropoutCalled) -> None:
        for model in self.loop.registry.living():
            model.note_functional_dropout(event.module, follows_mode=event.module.training == event.is_active)
            path = model.path_of(event.module)
            if path is not None and event.is_active and not event.module.training and not model.is_training():
                name = f"{path}.dropout()".lstrip(".")
                self.count(EVAL_DROPOUT, "on", model.label, names=[name], location=self.loop.user_line())

    @listen(events.StepFinished)
    @listen(events.BatchFetched)
    def note_random_state(self, event: events.Event) -> None:
        if self._random_state is not None or isinstance(event, events.StepFinished):
            self._random_state = random_state()

    @listen(events.BackwardStarted)
    def read_modes(self, event: events.BackwardStarted) -> None:
        models = self.loop.registry.living()
        norms = (
            event.graph().of(*BATCH_NORMS)[:4]
            if len(models) == 1 and self.loop.backwards_in_step <= WALKED_A_STEP
            else []
        )
        for model in models:
            self._read(model, graph_says_training=any(node.setting("training") for node in norms))
        state, self._random_state = self._random_state, None
        if state is not None and any(model.is_trained and model.active_layers("dropout") for model in models):
            self.count(TRAIN_RANDOM, Randomness.NONE if random_state() == state else Randomness.DRAWS)

    def _read(self, model: Model, graph_says_training: bool) -> None:
        """The graph knows better if the mode was changed between the forward pass and this backward."""
        flags, training = [layer.is_training() for layer in model.layers], None
        if False in flags:
            if graph_says_training and True not in flags:
                flags = [flag is not None or None for flag in flags]
            else:
                training = {path for path, module in model.modules.items() if getattr(module(), "training", False)}
        if (earlier := self._modes.get(model)) is not None and len(earlier.flags) == len(flags):
            flags = [before or now for before, now in zip(earlier.flags, flags, strict=True)]
            training = None if training is None or earlier.training is None else training | earlier.training
        self._modes[model] = _Modes(flags, training)

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        known = self.loop.known(event.optimizer)
        trained: dict[Model, list[Parameter]] = {}
        for record in known.records():
            if record.model is not None and record.gradient() is not None:
                trained.setdefault(record.model, []).append(record)
        for model, records in trained.items():
            if self.loop.backwards_in_step > SAMPLED_A_STEP:  # After a long attack in eval mode, the last pass trains.
                self._read(model, graph_says_training=False)
            if (modes := self._modes.pop(model, None)) is not None and len(modes.flags) == len(model.layers):
                self._count(model, modes, records, known.location)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._modes, self._random_state = {}, None

    def _count(self, model: Model, modes: _Modes, trained: list[Parameter], location: str) -> None:
        for kind in ("dropout", "BatchNorm"):
            flags = {flag for layer, flag in zip(model.layers, modes.flags, strict=True) if layer.kind == kind} - {None}
            if flags:
                mode = Mode.MIXED if len(flags) > 1 else Mode.TRAIN if True in flags else Mode.EVAL
                self.count(LAYER_MODE, mode, f"{model.prefix}{kind}", location=location)
        label = model.prefix.removesuffix(":")
        if parts := {} if modes.training is None else _parts_in_eval_mode(model, modes, trained):
            names, kinds = [path or model.label for path in parts], " and ".join(sorted(set().union(*parts.values())))
            self.count(MODE, Mode.EVAL, label, names=names, location=location, layers=kinds)
        else:
            self.count(MODE, Mode.TRAIN, label)


def _parts_in_eval_mode(model: Model, modes: _Modes, trained: list[Parameter]) -> dict[str, set[str]]:
    """The parts that are being trained wholly in eval mode, each with the kinds of layer that this switches off."""
    in_training = {ancestor for path in modes.training or () for ancestor in _ancestors(path)}

    def part_of(path: str) -> str | None:
        return next((ancestor for ancestor in _ancestors(path) if ancestor not in in_training), None)

    learners = [part_of(_module_path(model, record)) for record in trained]
    trained_names = {record.name for record in trained}
    with_weights, with_learners = _containers(model, model.parameters), _containers(model, trained)

    def is_among_learners(layer: Layer) -> bool:
        """A linear probe puts the whole model in eval mode, for the sake of the frozen part's layers."""
        home = next((path for path in reversed(_ancestors(layer.path)) if path in with_weights), "")
        return home in with_learners if home else (layer.follows or trained[0].name) in trained_names

    parts: dict[str, set[str]] = {}
    for layer, flag in zip(model.layers, modes.flags, strict=True):
        part = part_of(layer.path)
        if flag is False and part is not None and part != layer.path and part in learners and is_among_learners(layer):
            parts.setdefault(part, set()).add(layer.kind)
    # Calling eval() on a backbone is a usual way to freeze its BatchNorm, but not to switch its dropout off.
    return {part: kinds for part, kinds in parts.items() if "dropout" in kinds or set(learners) == {part}}


def _module_path(model: Model, record: Parameter) -> str:
    return record.name.removeprefix(model.prefix).rpartition(".")[0]


def _containers(model: Model, records: list[Parameter]) -> set[str]:
    return {path for record in records for path in _ancestors(_module_path(model, record))}


def _ancestors(path: str) -> list[str]:
    """The root's path, and so on down to this one."""
    words = path.split(".") if path else []
    return [".".join(words[:count]) for count in range(len(words) + 1)]
