"""Observes whether the models are in training mode when they are trained."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import EVAL_DROPOUT, LAYER_MODE, MODE, TRAIN_RANDOM, Mode, Randomness
from mlflow_doctor.observing import (
    Layer,
    LoopObserver,
    ModelRecord,
    ParameterRecord,
    is_in_training,
    listen,
    operations,
    random_state,
)

_NORMS_ASKED = 4


@dataclass
class _Modes:
    """A model's modes over the backward passes of a step. Training mode in any counts, as in adversarial training."""

    flags: list[bool | None]
    """One for each of the model's layers."""
    training: set[str] | None
    """The paths of the modules that were in training mode, or None if every layer was."""

    def add(self, later: _Modes) -> None:
        self.flags = [before or now for before, now in zip(self.flags, later.flags, strict=True)]
        if self.training is None or later.training is None:
            self.training = None
        else:
            self.training |= later.training


class TrainMode(LoopObserver):
    """Counts the modes of the layers that are being trained, and whether dropout draws and stops as it should."""

    measures = (MODE, LAYER_MODE, TRAIN_RANDOM, EVAL_DROPOUT)

    def __init__(self) -> None:
        self._modes: dict[ModelRecord, _Modes] = {}
        self._random_state: bytes | None = None
        """As it was before the forward pass."""
        self._latest_in_eval_mode: dict[str, tuple[ModelRecord, int]] = {}
        """For each subject, the model that was last counted in eval mode, and the step."""

    @listen(events.DropoutCalled)
    def note_dropout(self, event: events.DropoutCalled) -> None:
        if not event.is_active or is_in_training(event.module):
            return
        for model in self.loop.models():
            place = model.places.get(id(event.module))
            if place is not None and not model.is_training():
                name = f"{place.path}.dropout()".lstrip(".")
                self.count(EVAL_DROPOUT, "on", model.label, names=[name], location=self.loop.user_line())

    @listen(events.StepFinished)
    def note_random_state(self, event: events.StepFinished) -> None:
        self._random_state = random_state()

    @listen(events.BatchFetched)
    def pass_over_the_loaders_draws(self, event: events.BatchFetched) -> None:
        if self._random_state is not None:
            self._random_state = random_state()

    @listen(events.BackwardStarted)
    def read_modes(self, event: events.BackwardStarted) -> None:
        models = self.loop.models()
        graph_says_training = False
        if len(models) == 1 and self.loop.backwards_in_step <= events.WALKED_A_STEP:
            batch_norms = event.graph().of(*operations.BATCH_NORMS)[:_NORMS_ASKED]
            graph_says_training = any(node.setting("training") for node in batch_norms)
        for model in models:
            self._add(model, _modes_of(model, graph_says_training))

        before = self._random_state
        self._random_state = None
        if before is None or not any(model.is_trained and model.active_layers("dropout") for model in models):
            return
        if random_state() == before:
            self.count(TRAIN_RANDOM, Randomness.NONE)
        else:
            self.count(TRAIN_RANDOM, Randomness.DRAWS)

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        by_model: dict[ModelRecord, list[ParameterRecord]] = {}
        for parameter in optimizer.parameters:
            if parameter.model is not None and parameter.gradient() is not None:
                by_model.setdefault(parameter.model, []).append(parameter)
        for model, trained in by_model.items():
            # After a long attack in eval mode, the last pass trains.
            if self.loop.backwards_in_step > events.SAMPLED_A_STEP:
                self._add(model, _modes_of(model, graph_says_training=False))
            modes = self._modes.pop(model, None)
            if modes is not None and len(modes.flags) == len(model.layers):
                self._count_layers(model, modes, optimizer.location)
                self._count_parts(model, modes, trained, optimizer.location)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._modes = {}
        self._random_state = None

    def _add(self, model: ModelRecord, modes: _Modes) -> None:
        earlier = self._modes.get(model)
        if earlier is not None and len(earlier.flags) == len(modes.flags):
            earlier.add(modes)
        else:
            self._modes[model] = modes

    def _count_layers(self, model: ModelRecord, modes: _Modes, location: str) -> None:
        for kind in ("dropout", "BatchNorm"):
            flags = {flag for layer, flag in zip(model.layers, modes.flags, strict=True) if layer.kind == kind}
            subject = f"{model.prefix}{kind}"
            if True in flags and False in flags:
                self.count(LAYER_MODE, Mode.MIXED, subject, location=location)
            elif True in flags:
                self.count(LAYER_MODE, Mode.TRAIN, subject, location=location)
            elif False in flags:
                self.count(LAYER_MODE, Mode.EVAL, subject, location=location)

    def _count_parts(self, model: ModelRecord, modes: _Modes, trained: list[ParameterRecord], location: str) -> None:
        subject = model.prefix.removesuffix(":")
        parts = _parts_in_eval_mode(model, modes, trained)
        if not parts:
            # Models of one class share a subject, and those in training mode must not outvote one that is not.
            other, step = self._latest_in_eval_mode.get(subject, (model, 0))
            if other is model or self.loop.step - step > 1:
                self.count(MODE, Mode.TRAIN, subject)
            return
        self._latest_in_eval_mode[subject] = (model, self.loop.step)
        names = [path or model.label for path in parts]
        kinds = {kind for kinds in parts.values() for kind in kinds}
        self.count(MODE, Mode.EVAL, subject, names=names, location=location, layers=" and ".join(sorted(kinds)))


def _modes_of(model: ModelRecord, graph_says_training: bool) -> _Modes:
    flags = [layer.is_training() for layer in model.layers]
    if False not in flags:
        return _Modes(flags, training=None)
    if graph_says_training and True not in flags:  # The mode was changed between the forward pass and this backward.
        return _Modes([flag is False or None for flag in flags], training=None)
    return _Modes(flags, {path for path, module in model.modules.items() if getattr(module(), "training", False)})


def _parts_in_eval_mode(model: ModelRecord, modes: _Modes, trained: list[ParameterRecord]) -> dict[str, set[str]]:
    """Return the parts that are being trained wholly in eval mode, each with the kinds of layer that are off."""
    if modes.training is None:
        return {}
    in_training = {ancestor for path in modes.training for ancestor in _ancestors(path)}

    def part_of(path: str) -> str | None:
        """Return the outermost module around the path that is wholly in eval mode."""
        return next((ancestor for ancestor in _ancestors(path) if ancestor not in in_training), None)

    learning_parts = {part_of(_module_path(model, parameter)) for parameter in trained}
    trained_names = {parameter.name for parameter in trained}
    with_weights = _containers(model, model.parameters)
    with_learners = _containers(model, trained)

    def is_among_learners(layer: Layer) -> bool:
        """Tell it from a linear probe's, which puts the whole model in eval mode for the sake of its frozen part."""
        home = next((path for path in reversed(_ancestors(layer.path)) if path in with_weights), "")
        if home:
            return home in with_learners
        return not layer.follows or layer.follows in trained_names

    parts: dict[str, set[str]] = {}
    for layer, flag in zip(model.layers, modes.flags, strict=True):
        part = part_of(layer.path)
        if flag is not False or part is None or part == layer.path:
            continue
        if part in learning_parts and is_among_learners(layer):
            parts.setdefault(part, set()).add(layer.kind)
    # Calling eval() on a backbone is a usual way to freeze its BatchNorm, but not to switch its dropout off.
    return {part: kinds for part, kinds in parts.items() if "dropout" in kinds or learning_parts == {part}}


def _module_path(model: ModelRecord, parameter: ParameterRecord) -> str:
    return parameter.name.removeprefix(model.prefix).rpartition(".")[0]


def _containers(model: ModelRecord, parameters: list[ParameterRecord]) -> set[str]:
    return {path for parameter in parameters for path in _ancestors(_module_path(model, parameter))}


def _ancestors(path: str) -> list[str]:
    """Return the root's path, and so on down to this one."""
    if not path:
        return [""]
    words = path.split(".")
    return [".".join(words[:count]) for count in range(len(words) + 1)]
