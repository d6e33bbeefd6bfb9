from mlflow_doctor.core.report import Report


def page(report: Report) -> str:
    return "<!doctype html>"
