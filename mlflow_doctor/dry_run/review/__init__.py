"""`mlflow-doctor review`: lists the code that ran, asks a reviewer about it, and tries what that proposes."""
