"""Reads training logs as their tools save them. docs/logs.md lists the formats, and `limits.py` their sizes."""

from mlflow_doctor.collect.logs.folders import find_logs
from mlflow_doctor.collect.logs.reader import read_log

__all__ = ["find_logs", "read_log"]
