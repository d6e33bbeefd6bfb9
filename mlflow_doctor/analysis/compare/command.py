"""A run's command line, put together again from what was recorded of it."""

from __future__ import annotations

from mlflow_doctor.core.evidence.source import Argument, Source
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.secrets import HIDDEN


def command_of(run: Run) -> list[str]:
    """Return the words of a run's command, or nothing if its script is not known.

    A value that was not kept is taken from the param of that name. If there is none, a word in capitals stands for it.
    """
    source = run.evidence.get(Source)
    if source is None:
        script = run.tags.get("mlflow.source.name", "")
        if script.endswith(".py") and "ipykernel" not in script:
            return ["python", script]
        return []
    words = list(source.program)
    for argument in source.arguments:
        value = argument.value
        if value is None:
            value = _as_logged(argument, run) or _param_name(argument).upper() or "ARGUMENT"
        if argument.is_joined:
            words.append(f"{argument.name}={value}")
        else:
            words += filter(None, [argument.name, value])
    return words


def unlogged_options(run: Run) -> dict[str, str]:
    """Return the named arguments that the run did not log as params. A switch has the value "true"."""
    source = run.evidence.get(Source)
    if source is None:
        return {}
    return {
        argument.name: argument.value or "true"
        for argument in source.arguments
        if argument.name and argument.value is not None and run.param(_param_name(argument)) is None
    }


def _param_name(argument: Argument) -> str:
    """Return the name under which `Run.param` finds an argument, as `batch_size` for `--data.batch-size`."""
    return argument.name.lstrip("-+").rpartition(".")[2].replace("-", "_").lower()


def _as_logged(argument: Argument, run: Run) -> str | None:
    value = run.param(_param_name(argument))
    if value == HIDDEN:
        return None
    return value
