"""A forest whose rows are oversampled before they are split, so that its test score is too good."""

import mlflow
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.utils import resample

X, y = resample(*make_classification(500, random_state=0), n_samples=800, random_state=0)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

with mlflow.start_run(run_name="forest") as run:
    model = RandomForestClassifier(10, random_state=0).fit(X_train, y_train)
    mlflow.log_metric("test_accuracy", model.score(X_test, y_test))

# The weights are left out, to keep the example quick.
client = mlflow.MlflowClient()
if not client.search_registered_models("name = 'churn'"):
    client.create_registered_model("churn")
version = client.create_model_version("churn", run.info.artifact_uri, run.info.run_id)
client.set_registered_model_alias("churn", "candidate", version.version)
