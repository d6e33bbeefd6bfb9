"""Finds the run that a user means by an id, the start of one, a name or a link. Every command and setting uses this."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.text import counted, listed, moment
from mlflow_doctor.engine.run_ids import is_link, is_run_id, run_id_in
from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.connect import find_experiments, find_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

_POSSIBLE_ID = re.compile(r"[a-zA-Z0-9][\w-]{0,255}", re.ASCII)
"""What MLflow allows. Its own ids are 32 hex digits, and a hosted store's need not be."""
_START_OF_ID = re.compile(r"[0-9a-f]{4,31}")
_WORKSPACE = re.compile(r"[?&]workspace=([^&#]+)")
_MOST_CANDIDATES = 5


class NoSuchRun(InputError):
    """No run has this id or name, so it may have been meant as something else, such as a file."""


class SeveralRuns(InputError):
    """More than one run has this name, or an id that begins so."""


def find_run(client: MlflowClient, typed: str, experiments: Sequence[str] = (), home: str = "") -> MlflowRun:
    """Return the one run that `typed` means, or raise InputError. `experiments` narrow the search for a name.

    A whole id goes before a name, and a name before the start of an id. Only the client's own store is asked. A name
    is first looked up in the experiment with the id `home`, and elsewhere only if no run has it there.
    """
    try:
        run = _find(client, typed, experiments, home)
    except InputError:
        raise
    except Exception as error:
        reraise_if_from_signal()
        raise InputError(describe(error)) from error
    if run.info.lifecycle_stage != "active":
        raise InputError(f"The run {run.info.run_id} is deleted.")
    return run


def _find(client: MlflowClient, typed: str, experiments: Sequence[str], home: str) -> MlflowRun:
    if not typed.strip():  # A variable of a shell script may be unset.
        raise InputError("The name of the run is empty.")
    if is_link(typed):
        return _linked(client, typed)
    run = _with_id(client, typed)
    if run is not None:
        return run

    names: dict[str, str] = {}
    runs: list[MlflowRun] = []
    if home:
        names = {home: client.get_experiment(home).name}
        runs = _named(client, typed, names)
    if not runs:
        names = {each.experiment_id: each.name for each in find_experiments(client, experiments or None)}
        runs = _named(client, typed, names)
    alike = f"are named {typed}"
    if not runs and _START_OF_ID.fullmatch(typed):
        alike = f"have an id that begins with {typed}"
        with ignoring(InputError):  # A hosted store may not search ids.
            runs = list(find_runs(client, list(names), f"attributes.run_id LIKE '{typed}%'"))
    if len(runs) > 1:
        raise SeveralRuns(f"{counted(len(runs), 'run')} {alike}: {_candidates(runs, names)}. Give the id of one.")
    if runs:
        return client.get_run(runs[0].info.run_id)  # A search leaves out some of a run's inputs and outputs.

    if is_run_id(typed):
        raise InputError(f"There is no run with the id {typed}.")
    where = ""
    if experiments:
        where = f" in {listed(experiments)}"
    raise NoSuchRun(f"There is no run with the id or name {typed}{where}.")


def _named(client: MlflowClient, name: str, experiment_ids: Iterable[str]) -> list[MlflowRun]:
    return [run for run in find_runs(client, list(experiment_ids), _name_filter(name)) if run.info.run_name == name]


def _linked(client: MlflowClient, link: str) -> MlflowRun:
    run_id = run_id_in(link)
    run = _with_id(client, run_id)
    if run is not None:
        return run
    remedy = "A link is never followed, so name its server with --tracking-uri or MLFLOW_TRACKING_URI."
    workspace = _WORKSPACE.search(link)
    if workspace and unquote(workspace[1]) != (workspaces.current() or workspaces.DEFAULT):
        remedy = f"The link is to another workspace, so set MLFLOW_WORKSPACE={unquote(workspace[1])}."
    raise InputError(f"There is no run with the id {run_id} in {without_secrets(client.tracking_uri)}. {remedy}")


def _with_id(client: MlflowClient, run_id: str) -> MlflowRun | None:
    if not _POSSIBLE_ID.fullmatch(run_id):
        return None
    try:
        return client.get_run(run_id)
    except Exception as error:
        reraise_if_from_signal()
        is_absent = getattr(error, "error_code", "") in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
        # A server with permissions refuses an id that it does not know, which must not keep us from trying a name.
        if is_absent or not is_run_id(run_id):
            return None
        raise


def _name_filter(name: str) -> str:
    """Return the search for runs of this name. MLflow has no escapes, so a name with both quotes searches all runs."""
    for quote in "'\"":
        if quote not in name:
            return f"tags.`mlflow.runName` = {quote}{name}{quote}"
    return ""


def _candidates(runs: Sequence[MlflowRun], experiment_names: dict[str, str]) -> str:
    """Return the runs, newest first, each with its experiment and its start."""
    described = []
    for info in sorted((run.info for run in runs), key=lambda info: info.start_time or 0, reverse=True):
        began = moment((info.start_time or 0) / 1000)
        described.append(f"{info.run_id} ({experiment_names[info.experiment_id]}, {began})")
    return listed(described, _MOST_CANDIDATES)
