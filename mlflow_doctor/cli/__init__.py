"""The `mlflow-doctor` command."""
