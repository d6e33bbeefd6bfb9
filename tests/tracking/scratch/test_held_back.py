"""A script reads a real store, reads back what it writes, and leaves the store as it was."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient, MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.abstract_store import AbstractStore
from mlflow.utils.autologging_utils import client as autologging_client

from mlflow_doctor.tracking.scratch import end_runs, hold_back_writes
from tests.tracking.scratch.processes import contents, factor_of, in_process, log_multiplier, started

IS_MLFLOW_2 = mlflow.__version__.startswith("2.")
needs_mlflow_3 = pytest.mark.skipif(
    IS_MLFLOW_2, reason="MLflow 2 lacks this, or cannot trace with a current OpenTelemetry"
)
on_the_server = pytest.mark.parametrize("real", ["server"], indirect=True)


def fill(uri, folder):
    """Do a team's earlier work."""
    os.chdir(folder)
    mlflow.set_tracking_uri(uri)
    client = MlflowClient()
    name = f"team-{uuid.uuid4().hex}"
    experiment_id = mlflow.set_experiment(name).experiment_id
    client.set_experiment_tag(experiment_id, "owner", "team")
    for score in (1, 3, 5):
        with mlflow.start_run(run_name=f"old-{score}") as run:
            mlflow.log_metric("score", score)
    with mlflow.start_run(run_id=run.info.run_id):
        mlflow.log_param("lr", 0.1)
        mlflow.set_tag("stage", "old")
        mlflow.log_input(mlflow.data.from_numpy(np.zeros(2), name="zeros"))
        for step in range(3):
            mlflow.log_metric("train/loss", 3 - step, step)
        mlflow.log_text("old", "notes/old.txt")
        mlflow.log_text("old", "notes/replaced.txt")
        model = log_multiplier(2, registered_model_name=name)
    client.set_registered_model_alias(name, "champion", "1")
    client.set_model_version_tag(name, "1", "approved", "yes")
    if not IS_MLFLOW_2:
        mlflow.genai.register_prompt(f"{name}-prompt", "old")
    return SimpleNamespace(
        uri=uri,
        name=name,
        experiment_id=experiment_id,
        run_id=run.info.run_id,
        model_uri=model.model_uri,
        histories={key: history_of(run.info.run_id, key) for key in ("score", "train/loss")},
        trace_id=traced("old"),
    )


def history_of(run_id, key):
    return [(point.key, point.value) for point in MlflowClient().get_metric_history(run_id, key)]


def traced(text):
    with mlflow.start_span("span") as span:
        span.set_inputs(text)
    if not IS_MLFLOW_2:
        mlflow.flush_trace_async_logging()
    return span.request_id


@pytest.fixture(scope="module", params=["server", "sqlite", "file"])
def real(request, empty_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    if request.param == "server":
        server = request.getfixturevalue("server")
        folder = server.folder
        uri = server.url
    elif request.param == "sqlite":
        shutil.copy(empty_database, folder / "mlflow.db")
        uri = f"sqlite:///{folder}/mlflow.db"
    else:
        uri = (folder / "mlruns").as_uri()
    real = in_process(fill, uri, folder)
    real.folder = folder
    real.kind = request.param
    if request.param == "file":
        (folder / "mlruns" / ".trash").rmdir()  # Git does not keep an empty folder, and MLflow would make it again.
    return real


@pytest.fixture
def dry_run(real, tmp_path):
    """Starts a function as a process of a script in a dry run. Afterwards, nothing real may have changed."""
    work = tmp_path / "work"
    work.mkdir()

    def process(script):
        os.chdir(work)
        hold_back_writes(tmp_path / "scratch")
        mlflow.set_tracking_uri(real.uri)
        return script()

    def run(script):
        return in_process(process, script)

    run.start = lambda script: started(process, script)
    before = contents(real.folder)
    yield run
    assert contents(real.folder) == before
    assert contents(work) == {}


def names(runs):
    return [run.info.run_name for run in runs]


def test_a_real_run_is_resumed(real, dry_run):
    def script():
        os.environ["MLFLOW_RUN_ID"] = real.run_id
        mlflow.start_run()
        assert mlflow.get_tracking_uri() == real.uri
        mlflow.log_metric("train/loss", 0.5, 3)
        mlflow.log_params({"lr": 0.1, "epochs": 2}, synchronous=False)
        mlflow.set_tag("stage", "new")
        with pytest.raises(MlflowException, match="Changing param values"):
            mlflow.log_param("lr", 0.2)
        with mlflow.start_run(nested=True, experiment_id=real.experiment_id) as child:
            assert mlflow.get_parent_run(child.info.run_id).info.run_id == real.run_id
        return end_runs()

    def other_process():
        run = mlflow.get_run(real.run_id)
        assert (run.info.status, run.info.run_name, run.data.tags["stage"]) == ("KILLED", "old-5", "new")
        assert run.data.metrics == {"score": 5, "train/loss": 0.5}
        assert [each.dataset.name for each in run.inputs.dataset_inputs] == ["zeros"]
        assert history_of(real.run_id, "train/loss") == [*real.histories["train/loss"], ("train/loss", 0.5)]

    assert dry_run(script) == {"lr": "0.1", "epochs": "2"}
    dry_run(other_process)


def test_artifacts_of_a_real_run_lie_under_the_new_ones(real, dry_run):
    def script():
        client = MlflowClient()
        with mlflow.start_run(real.run_id):
            mlflow.log_text("new", "notes/new.txt")
            mlflow.log_text("new", "notes/replaced.txt")
            location = mlflow.get_artifact_uri()
        folder = Path(mlflow.artifacts.download_artifacts(run_id=real.run_id, artifact_path="notes"))
        texts = {path.name: path.read_text() for path in folder.iterdir()}
        assert texts == {"old.txt": "old", "new.txt": "new", "replaced.txt": "new"}
        assert mlflow.artifacts.load_text(f"{location}/notes/new.txt") == "new"
        assert mlflow.artifacts.load_text(f"runs:/{real.run_id}/notes/old.txt") == "old"

        get_artifact_repository(location).delete_artifacts("notes")
        with pytest.raises(MlflowException):
            mlflow.artifacts.load_text(f"{location}/notes/old.txt")
        client.log_text(real.run_id, "again", "notes/again.txt")
        assert [each.path for each in client.list_artifacts(real.run_id, "notes")] == ["notes/again.txt"]

    dry_run(script)


def test_a_search_shows_old_and_new_runs_in_order(real, dry_run):
    def script():
        client = MlflowClient()
        os.environ["MLFLOW_EXPERIMENT_ID"] = real.experiment_id
        for score in (2, 6):
            with mlflow.start_run(run_name=f"new-{score}"):
                mlflow.log_metric("score", score)
        assert list(mlflow.search_runs()["metrics.score"]) == [6, 2, 5, 3, 1]

        client.log_metric(real.run_id, "score", 0, step=1)
        pages = [client.search_runs(real.experiment_id, max_results=2, order_by=["metrics.score"])]
        while pages[-1].token:
            pages.append(
                client.search_runs(
                    real.experiment_id, max_results=2, order_by=["metrics.score"], page_token=pages[-1].token
                )
            )
        assert [names(page) for page in pages] == [["old-5", "old-1"], ["new-2", "old-3"], ["new-6"]]
        assert names(client.search_runs(real.experiment_id, "metrics.score > 2")) == ["new-6", "old-3"]

        client.delete_run(real.run_id)
        assert names(client.search_runs(real.experiment_id)) == ["new-6", "new-2", "old-3", "old-1"]

    dry_run(script)


def test_experiments_are_named_created_and_changed(real, dry_run):
    def script():
        client = MlflowClient()
        assert mlflow.set_experiment(experiment_id=real.experiment_id).name == real.name
        with pytest.raises(MlflowException, match="already exists"):
            mlflow.create_experiment(real.name)
        with pytest.raises(MlflowException):
            mlflow.set_experiment(experiment_id="404404")

        new = mlflow.create_experiment("mine", artifact_location=str(real.folder / "elsewhere"))
        with mlflow.start_run(experiment_id=new, run_name="new"):
            mlflow.log_text("new", "new.txt")
        assert names(client.search_runs([new])) == ["new"]
        assert names(client.search_runs([new, real.experiment_id], max_results=2)) == ["new", "old-5"]
        listed = [each.name for each in mlflow.search_experiments()]
        assert [listed.count(name) for name in ("mine", real.name, "Default")] == [1, 1, 1]

        client.rename_experiment(real.experiment_id, "renamed")
        assert mlflow.get_experiment_by_name(real.name) is None
        assert mlflow.get_experiment_by_name("renamed").tags["owner"] == "team"
        client.delete_experiment(real.experiment_id)
        assert "renamed" not in [each.name for each in mlflow.search_experiments()]

    dry_run(script)


def test_models_are_loaded_logged_and_registered(real, dry_run):
    def script():
        client = MlflowClient()
        champion = f"models:/{real.name}@champion"
        assert [factor_of(uri) for uri in (champion, real.model_uri, f"runs:/{real.run_id}/model")] == [2, 2, 2]
        mlflow.set_experiment(real.name)
        with mlflow.start_run() as run:
            model = log_multiplier(3, registered_model_name=real.name)
        new = (model.model_uri, f"runs:/{run.info.run_id}/model", f"models:/{real.name}/2")
        assert [factor_of(uri) for uri in (*new, champion)] == [3, 3, 3, 2]
        assert client.get_model_version(real.name, "1").tags == {"approved": "yes"}
        client.set_registered_model_alias(real.name, "champion", "2")
        assert factor_of(champion) == 3
        versions = client.search_model_versions(f"name = '{real.name}'")
        assert sorted(int(each.version) for each in versions) == [1, 2]

        client.copy_model_version(f"models:/{real.name}/1", "copy")
        client.delete_registered_model(real.name)
        assert factor_of("models:/copy/1") == 2
        assert {"copy", real.name} & {each.name for each in client.search_registered_models()} == {"copy"}
        with pytest.raises(MlflowException, match="not found"):
            client.get_registered_model(real.name)

    dry_run(script)


def test_old_and_new_versions_are_searched_together(real, dry_run):
    def script():
        mlflow.register_model(real.model_uri, "mine")
        found = MlflowClient().search_model_versions(order_by=["version_number DESC"])
        assert {"mine", real.name} <= {each.name for each in found}

    dry_run(script)


@needs_mlflow_3
def test_a_real_logged_model_takes_metrics_and_tags(real, dry_run):
    def script():
        model_id = real.model_uri.removeprefix("models:/")
        with mlflow.start_run():  # This is in another experiment than the model.
            mlflow.log_metric("test/error", 0.25, model_id=model_id)
        mlflow.set_logged_model_tags(model_id, {"seen": "yes"})
        [model] = mlflow.search_logged_models([real.experiment_id], output_format="list")
        assert model.tags["seen"] == "yes"
        assert {"test/error": 0.25, "score": 5}.items() <= {each.key: each.value for each in model.metrics}.items()
        assert factor_of(real.model_uri) == 2
        MlflowClient().delete_logged_model(model_id)
        assert mlflow.search_logged_models([real.experiment_id], output_format="list") == []

    dry_run(script)


@needs_mlflow_3
def test_traces_are_read_logged_and_tagged(real, dry_run):
    def script():
        client = MlflowClient()
        mlflow.set_experiment(real.name)
        new = traced("new")
        client.set_trace_tag(real.trace_id, "seen", "yes")
        assert client.get_trace(new).data.spans[0].inputs == "new"
        assert client.get_trace(real.trace_id).data.spans[0].inputs == "old"
        found = client.search_traces([real.experiment_id])
        assert [each.data.spans[0].inputs for each in found] == ["new", "old"]
        assert found[1].info.tags["seen"] == "yes"

    dry_run(script)


@needs_mlflow_3
def test_a_prompt_gets_a_new_version(real, dry_run):
    def script():
        name = f"{real.name}-prompt"
        assert mlflow.genai.register_prompt(name, "new").version == 2
        assert [mlflow.genai.load_prompt(name, version).template for version in (1, 2)] == ["old", "new"]

    dry_run(script)


@on_the_server
def test_autologging(real, dry_run):
    LinearRegression = pytest.importorskip("sklearn.linear_model").LinearRegression

    def script():
        mlflow.set_experiment(real.name)
        # An earlier test may have started the threads of MLflow's pool, and a fork would wait for them for ever.
        autologging_client._AUTOLOGGING_QUEUEING_CLIENT_THREAD_POOL = ThreadPoolExecutor()
        mlflow.sklearn.autolog(log_models=False)
        LinearRegression().fit(np.arange(4.0).reshape(4, 1), np.arange(4.0))
        run = mlflow.last_active_run()
        assert (run.info.experiment_id, run.data.metrics["training_r2_score"]) == (real.experiment_id, 1)

    dry_run(script)


@on_the_server
def test_processes_write_to_one_run_at_once(real, dry_run):
    def rank():
        for step in range(20):
            MlflowClient().log_param(real.run_id, f"same-{step}", step)
            MlflowClient().log_metric(real.run_id, "score", os.getpid(), step=step + 1)

    for result in [dry_run.start(rank) for _ in range(3)]:
        result()
    assert len(dry_run(lambda: history_of(real.run_id, "score"))) == len(real.histories["score"]) + 3 * 20


@on_the_server
def test_a_method_that_is_not_known_to_read_never_reaches_the_real_store(real, dry_run):
    def script():
        store = MlflowClient()._tracking_client.store
        AbstractStore.get_or_make_something = lambda self: self
        assert store.get_or_make_something() is store._scratch
        with pytest.raises(AttributeError):
            store.get_host_creds()

    dry_run(script)


@needs_mlflow_3
@on_the_server
def test_a_workspace_is_not_created(real, dry_run):
    def script():
        with pytest.raises(MlflowException, match="a dry run cannot create"):
            mlflow.create_workspace("mine")

    dry_run(script)


@on_the_server
@pytest.mark.parametrize("registry", ["databricks", "databricks-uc"])
def test_databricks_which_a_server_of_our_own_plays(real, dry_run, registry):
    def script():
        os.environ.update(DATABRICKS_HOST=real.uri, DATABRICKS_TOKEN="none", MLFLOW_ENABLE_DB_SDK="false")
        mlflow.set_tracking_uri("databricks")
        mlflow.set_registry_uri(registry)
        mlflow.set_experiment(real.name)
        assert mlflow.get_run(real.run_id).data.params == {"lr": "0.1"}
        with mlflow.start_run():
            log_multiplier(3, registered_model_name="main.team.model")
        MlflowClient().set_registered_model_alias("main.team.model", "champion", "1")
        assert factor_of("models:/main.team.model@champion") == 3

    dry_run(script)
