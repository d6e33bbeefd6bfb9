import os

import mlflow
import pytest


@pytest.fixture(scope="module", autouse=True)
def plain_mlflow():
    """The doctor's watching is off in a dry run, and no earlier test's store or experiment is in force."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith(("MLFLOW_EXPERIMENT", "MLFLOW_TRACKING"))]:
            patch.delenv(variable)
        patch.setenv("MLFLOW_DOCTOR", "off")
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", None)
        patch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
        yield
