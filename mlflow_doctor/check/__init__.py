"""`mlflow-doctor check`. `launch` and `verdict` run in the command's process, and the rest in the script's."""
