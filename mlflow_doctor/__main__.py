from mlflow_doctor.cli.main import main

main(prog_name="mlflow-doctor")
