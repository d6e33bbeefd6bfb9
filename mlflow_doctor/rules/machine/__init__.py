"""Rules of the machine family."""

from mlflow_doctor.core.detector import Detector

RULES: list[type[Detector]] = []
