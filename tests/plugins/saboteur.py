"""A plugin that fails in every way it can during a run."""

import sys

from mlflow_doctor import Collector, Detector, hookimpl


class Broken(Detector):
    """Always raises."""

    rule = "broken"

    def detect(self, run):
        raise ZeroDivisionError("in the rule")


class Unstorable(Collector):
    def collect(self, wait):
        return [object()]

    def stop(self):
        raise OSError("in stop")


@hookimpl
def doctor_detectors():
    return [Broken]


@hookimpl
def doctor_collectors():
    yield Unstorable()
    raise KeyError("in doctor_collectors")


@hookimpl(tryfirst=True)
def doctor_run_start():
    sys.exit(7)


@hookimpl(tryfirst=True)
def doctor_diagnosis():
    raise ValueError("in doctor_diagnosis")


@hookimpl(tryfirst=True)
def doctor_run_end():
    raise RuntimeError("in doctor_run_end")


@hookimpl(wrapper=True)
def doctor_report_sections():
    yield
    raise RuntimeError("in doctor_report_sections")
