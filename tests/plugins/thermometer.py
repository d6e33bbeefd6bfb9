"""A plugin that implements every hook. It notes its calls in hooks.txt, in the working directory."""

from dataclasses import dataclass

import click
import numpy as np

from mlflow_doctor import (
    Collector,
    Detector,
    DoctorError,
    Experiment,
    Log,
    Measurement,
    Section,
    Series,
    Severity,
    hookimpl,
)


@dataclass
class Room(Measurement):
    kind = "room"
    degrees: int


@dataclass
class TooHot(Detector):
    """The room is too hot."""

    rule = "too-hot"
    needs = (Room,)
    limit: float = 40.0

    def detect(self, run):
        if (degrees := run.evidence[Room].degrees) > self.limit:
            yield self.diagnose(Severity.WARNING, f"The room is at {degrees} degrees")


class Thermometer(Collector):
    def start(self):
        note("collector start")

    def collect(self, wait):
        return [Room(50), Series("heat", np.array([0, 1]), np.array([20, 50]), role="heat")]

    def stop(self):
        note("collector stop")


@dataclass
class Heat(Measurement):
    kind = "heat"
    highest: float


class TakeTemperature(Experiment):
    measures = (Heat,)

    def run(self, replay):
        yield Heat(float(replay.run({each: each.value * 1000 for each in replay.inputs}).output.abs().max()))


@dataclass
class HotOutput(Detector):
    """Large inputs give large outputs."""

    rule = "hot-output"
    needs = ("experiments",)

    def detect(self, run):
        if run.measurements(Heat)[0].highest > 100:
            yield self.diagnose(Severity.WARNING, "The output is hot")


def note(line):
    with open("hooks.txt", "a") as file:
        print(line, file=file)


@hookimpl
def doctor_detectors():
    return [TooHot, HotOutput]


@hookimpl
def doctor_loop_observers():
    return []


@hookimpl
def doctor_read_log(path):
    if path.suffix != ".losses":
        return None
    if not (words := path.read_text().split()):
        raise DoctorError(f"{path.name} holds no losses.")
    return Log([Series("loss", np.arange(len(words)), np.array(words, float))], notes=["Read by thermometer."])


@hookimpl
def doctor_collectors(context):
    return [Thermometer()]


@hookimpl
def doctor_experiments():
    return [TakeTemperature()]


@hookimpl
def doctor_run_start(context):
    note(f"start {context.name} {context.config.plugins['thermometer']['unit']}")


@hookimpl
def doctor_diagnosis(diagnosis):
    note(f"diagnosis {diagnosis.rule}")


@hookimpl
def doctor_run_end(report):
    note(f"end {report.status}")


@hookimpl
def doctor_report_sections(report):
    if room := report.run.evidence.get(Room):
        yield Section("The <room>", facts={"Degrees": room.degrees}, plots=[report.run.series("heat")])


@hookimpl
def doctor_commands():
    return [click.Command("degrees", callback=lambda: print("50 degrees")), click.Command("rules")]
