"""Compares two traces: for `mlflow-doctor diff`, and for `check --resume`. All of it runs in our own process."""
