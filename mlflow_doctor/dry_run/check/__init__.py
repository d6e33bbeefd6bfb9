"""`mlflow-doctor check`. `verdict.py` runs in our own process, and the rest in the script's."""
