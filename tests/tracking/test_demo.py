import mlflow

from mlflow_doctor.tracking import demo


def test_an_experiment_that_was_deleted_comes_back_empty(client, switched_off, tmp_path):
    demo.prepare_experiment(client, tmp_path)
    experiment_id = client.get_experiment_by_name(demo.EXPERIMENT).experiment_id
    client.create_run(experiment_id)
    demo.prepare_experiment(client, tmp_path)
    assert len(client.search_runs([experiment_id])) == 1

    client.delete_experiment(experiment_id)
    demo.check_store(tmp_path / "mlflow.db")
    demo.prepare_experiment(client, tmp_path)
    assert mlflow.set_experiment(demo.EXPERIMENT).experiment_id == experiment_id
    assert client.search_runs([experiment_id]) == []
