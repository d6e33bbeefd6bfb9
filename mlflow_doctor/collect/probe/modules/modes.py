"""Whether the models are in training mode when they are trained."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.modules.models import Layer, Model, Parameter

KINDS = ("dropout", "BatchNorm")


@dataclass
class _Seen:
    """Over the backward passes of one step. Training mode in any of them counts, as in adversarial training."""

    flags: list[bool | None]
    training: set[str] | None
    """The paths of the modules that were in training mode, if any layer was not."""


class ModeWatch:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._seen: dict[Model, _Seen] = {}

    def reset(self) -> None:
        self._seen = {}

    def at_backward(self, model: Model, graph_says_training: bool) -> None:
        """The graph knows better if the mode was changed between the forward pass and this backward."""
        flags = [layer.is_training() for layer in model.layers]
        training = None
        if False in flags:
            if graph_says_training and True not in flags:
                flags = [flag is not None or None for flag in flags]
            else:
                training = {path for path, module in model.modules.items() if getattr(module(), "training", False)}
        if (earlier := self._seen.get(model)) is not None and len(earlier.flags) == len(flags):
            flags = [before or now for before, now in zip(earlier.flags, flags, strict=True)]
            training = None if training is None or earlier.training is None else training | earlier.training
        self._seen[model] = _Seen(flags, training)

    def at_step(self, model: Model, trained: list[Parameter], location: str) -> None:
        seen = self._seen.pop(model, None)
        if seen is None or len(seen.flags) != len(model.layers):
            return
        label = model.prefix.removesuffix(":")
        for kind in KINDS:
            flags = {flag for layer, flag in zip(model.layers, seen.flags, strict=True) if layer.kind == kind} - {None}
            if flags:
                mode = "mixed" if len(flags) > 1 else "train" if True in flags else "eval"
                self._book.note("layer_mode", mode, f"{model.prefix}{kind}", location=location)
        paths, kinds = ([], set()) if seen.training is None else _asleep(model, seen, trained)
        if paths:
            names = [path or model.label for path in paths]
            self._book.note("mode", "eval", label, names=names, location=location, detail=" and ".join(sorted(kinds)))
        else:
            self._book.note("mode", "train", label)


def _asleep(model: Model, seen: _Seen, trained: list[Parameter]) -> tuple[list[str], set[str]]:
    """The parts that are being trained wholly in eval mode, and the kinds of layer that this switches off."""
    awake = {ancestor for path in seen.training or () for ancestor in _lineage(path)}

    def top(path: str) -> str | None:
        return next((ancestor for ancestor in _lineage(path) if ancestor not in awake), None)

    learners: dict[str | None, int] = {}
    for record in trained:
        part = top(_module_path(model, record))
        learners[part] = learners.get(part, 0) + 1
    trained_names = {record.name for record in trained}
    with_weights, with_learners = _containers(model, model.parameters), _containers(model, trained)

    def is_among_learners(layer: Layer) -> bool:
        """A linear probe puts the whole model in eval mode, for the sake of the frozen part's layers."""
        home = next((path for path in reversed(_lineage(layer.path)) if path in with_weights), "")
        return home in with_learners if home else (layer.follows or trained[0].name) in trained_names

    switched_off: dict[str, set[str]] = {}
    for layer, flag in zip(model.layers, seen.flags, strict=True):
        part = top(layer.path)
        if flag is False and part is not None and part != layer.path and part in learners and is_among_learners(layer):
            switched_off.setdefault(part, set()).add(layer.kind)
    # Calling eval() on a backbone is a usual way to freeze its BatchNorm. Dropout has no such excuse.
    paths = [part for part, kinds in switched_off.items() if "dropout" in kinds or learners[part] == len(trained)]
    return paths, {kind for part in paths for kind in switched_off[part]}


def _module_path(model: Model, record: Parameter) -> str:
    return record.name.removeprefix(model.prefix).rpartition(".")[0]


def _containers(model: Model, records: list[Parameter]) -> set[str]:
    return {path for record in records for path in _lineage(_module_path(model, record))}


def _lineage(path: str) -> list[str]:
    """The root's path, and so on down to this one."""
    words = path.split(".") if path else []
    return [".".join(words[:count]) for count in range(len(words) + 1)]
