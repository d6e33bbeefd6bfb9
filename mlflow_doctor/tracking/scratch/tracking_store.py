"""The scratch store for tracking. It is a file store, because a database would take seconds to create."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TypeVar

from mlflow.entities import Experiment, ExperimentTag, LifecycleStage, Metric, Param, Run, RunInfo, RunTag, ViewType
from mlflow.store.entities.paged_list import PagedList
from mlflow.store.tracking.file_store import FileStore

Entry = TypeVar("Entry", Metric, Param, RunTag)

_SLASH = "\N{CANADIAN SYLLABICS FINAL ACUTE}"
"""A file store makes `loss` a file and `loss/train` a folder, so it cannot hold both, as a database can. So keys are
stored with this letter, which MLflow allows and nobody uses, in place of each slash."""


def read_tracking_folder(folder: Path, scratch: Path) -> FileStore | None:
    """Open a real file store. It is first opened on `scratch`, since MLflow makes the folders that it misses."""
    if not folder.is_dir():
        return None
    store = FileStore(scratch.as_uri())
    store.root_directory = str(folder)
    if (folder / FileStore.TRASH_FOLDER_NAME).is_dir():
        store.trash_folder = str(folder / FileStore.TRASH_FOLDER_NAME)
    return store


class ScratchTrackingStore(FileStore):
    """A file store that takes copies of a real store's entities under their own ids, and all that a database takes."""

    def has_experiment(self, experiment_id: str) -> bool:
        folder = self._get_experiment_path(experiment_id)
        return folder is not None and Path(folder, self.META_DATA_FILE_NAME).exists()

    def copy_experiment(self, experiment: Experiment) -> None:
        experiment_id = experiment.experiment_id
        if not self.has_experiment(experiment_id):
            self._create_experiment_with_id(experiment.name, experiment_id, None, None)
        if self.get_experiment(experiment_id).lifecycle_stage == LifecycleStage.DELETED:
            return
        for key, value in experiment.tags.items():
            self.set_experiment_tag(experiment_id, ExperimentTag(key, value))
        if experiment.lifecycle_stage == LifecycleStage.DELETED:
            self.delete_experiment(experiment_id)

    def copy_run(self, run: Run) -> None:
        """Copy a run with only the latest point of each metric. Its artifacts stay where they are."""
        info = run.info
        for name in (self.METRICS_FOLDER_NAME, self.PARAMS_FOLDER_NAME, self.ARTIFACTS_FOLDER_NAME):
            Path(self._get_run_dir(info.experiment_id, info.run_id), name).mkdir(parents=True, exist_ok=True)
        self._overwrite_run_info(info)
        for metric in run.data._metric_objs:
            self._log_run_metric(info, metric)
        for key, value in run.data.params.items():
            self._log_run_param(info, Param(key, value))
        for key, value in run.data.tags.items():
            self._set_run_tag(info, RunTag(key, value))
        if info.lifecycle_stage == LifecycleStage.DELETED:
            return
        if run.inputs:
            self.log_inputs(info.run_id, run.inputs.dataset_inputs)
        if getattr(run.inputs, "model_inputs", None):  # MLflow 2 has no logged models.
            self.log_inputs(info.run_id, models=run.inputs.model_inputs)
        if getattr(run, "outputs", None):
            self.log_outputs(info.run_id, run.outputs.model_outputs)

    def copy_logged_model(self, model: Any) -> None:
        from mlflow.entities import LoggedModelParameter, LoggedModelTag
        from mlflow.utils.yaml_utils import write_yaml

        folder = Path(self._get_model_dir(model.experiment_id, model.model_id))
        folder.mkdir(parents=True, exist_ok=True)
        write_yaml(str(folder), self.META_DATA_FILE_NAME, self._make_persisted_model_dict(model), overwrite=True)
        self.log_logged_model_params(model.model_id, [LoggedModelParameter(*each) for each in model.params.items()])
        self.set_logged_model_tags(model.model_id, [LoggedModelTag(*each) for each in model.tags.items()])
        for metric in model.metrics or []:
            self._log_model_metric(model.experiment_id, model.model_id, metric.run_id, metric)

    def copy_trace_info(self, info: Any) -> None:
        folder = Path(self._get_experiment_path(info.experiment_id), self.TRACES_FOLDER_NAME, info.request_id)
        folder.mkdir(parents=True, exist_ok=True)
        self._save_trace_info(info, str(folder), overwrite=True)
        for assessment in getattr(info, "assessments", []):
            self._save_assessment(assessment)

    def create_experiment(
        self, name: str, artifact_location: str | None = None, tags: list[ExperimentTag] | None = None
    ) -> str:
        """Create an experiment whose artifacts go to this store, wherever the script wants them."""
        return super().create_experiment(name, None, tags)

    def get_experiment_by_name(self, experiment_name: str) -> Experiment | None:
        """Return the experiment. MLflow's method builds a filter, which a quote in the name breaks."""
        for experiment in self.search_experiments(ViewType.ALL):
            if experiment.name == experiment_name:
                return experiment
        return None

    def _log_model_metric(self, experiment_id: str, model_id: str, run_id: str, metric: Metric) -> None:
        """Log to the model's folder. MLflow's method looks for it in the experiment of the run."""
        models_experiment_id, folder = self._find_model_root(model_id)
        if folder is not None:
            super()._log_model_metric(models_experiment_id, model_id, run_id, metric)

    def _get_metric_path(self, experiment_id: str, run_uuid: str, metric_key: str) -> str:
        return _flat_path(super()._get_metric_path(experiment_id, run_uuid, metric_key), metric_key)

    def _get_param_path(self, experiment_id: str, run_uuid: str, param_name: str) -> str:
        return _flat_path(super()._get_param_path(experiment_id, run_uuid, param_name), param_name)

    def _get_tag_path(self, experiment_id: str, run_uuid: str, tag_name: str) -> str:
        return _flat_path(super()._get_tag_path(experiment_id, run_uuid, tag_name), tag_name)

    def _get_model_metric_path(self, experiment_id: str, model_id: str, metric_key: str) -> str:
        return _flat_path(super()._get_model_metric_path(experiment_id, model_id, metric_key), metric_key)

    def _get_all_metrics(self, run_info: RunInfo) -> list[Metric]:
        return _with_slashes(super()._get_all_metrics(run_info))

    def _get_all_params(self, run_info: RunInfo) -> list[Param]:
        return _with_slashes(super()._get_all_params(run_info))

    def _get_all_tags(self, run_info: RunInfo) -> list[RunTag]:
        return _with_slashes(super()._get_all_tags(run_info))

    def _get_all_model_metrics(self, model_id: str, model_dir: str) -> list[Metric]:
        return _with_slashes(super()._get_all_model_metrics(model_id, model_dir))

    def get_metric_history(self, run_id: str, metric_key: str) -> PagedList:
        return _with_slashes(super().get_metric_history(run_id, metric_key.replace("/", _SLASH)))


def _flat_path(path: str, key: str) -> str:
    return os.path.join(path.removesuffix(key), key.replace("/", _SLASH))


def _with_slashes(entries: list[Entry]) -> list[Entry]:
    for entry in entries:
        entry._key = entry.key.replace(_SLASH, "/")
    return entries
