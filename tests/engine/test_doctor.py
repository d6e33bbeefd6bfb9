import io
import math
import pickle
import sys
import threading
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import mlflow_doctor
from mlflow_doctor import ConsoleReporter, Detector, Doctor, DoctorError, Severity, TrainingStopped
from tests.curves import changed, falling, follow
from tests.support import run_script


def finding(name, severity, step=None, explains=()):
    @dataclass
    class Fixed(Detector):
        rule = name

        def detect(self, run):
            yield self.diagnose(severity, "a problem", step=step)

    Fixed.explains = explains
    return Fixed()


class Counting(Detector):
    rule = "counting"
    points_read = 0

    def detect(self, run):
        self.points_read += len(run.series("loss"))
        return ()


def test_a_warning_is_printed_once_and_a_healthy_run_prints_nothing(capsys):
    doctor, heard = Doctor(), []
    for step, loss in enumerate(falling()):
        heard += doctor.log(step, loss=loss)
    assert (heard, capsys.readouterr().err) == ([], "")
    for step in range(600, 900):
        heard += doctor.log(step, {"loss": math.nan})
    printed = capsys.readouterr()
    assert [found.rule for found in heard] == ["non-finite"]
    assert printed.out == ""
    assert printed.err.count("CRITICAL non-finite at step 600 (confidence 90%)") == 1
    assert "evidence loss: nan" in printed.err
    assert "try      Resume from a checkpoint at or before step 599." in printed.err


def test_a_finding_is_repeated_when_it_gets_worse():
    warnings, _ = follow({"loss": changed(falling(), slice(300, None), np.linspace(1.7, 30, 300))})
    assert [found.severity for _, found in warnings if found.rule == "divergence"] == ["warning", "critical"]


def test_a_suspicion_that_cleared_up_is_gone_from_the_closing_report():
    warnings, report = follow({"loss": np.r_[np.full(60, 2.5), falling()]})
    assert {found.rule for _, found in warnings} == {"not-learning"}
    assert report.is_healthy


@pytest.mark.parametrize(
    "value", [2, 2.0, np.float32(2), np.int64(2), np.array([2.0]), torch.tensor(2.0, requires_grad=True) * 1]
)
@pytest.mark.filterwarnings("error")
def test_numbers_of_every_kind_are_accepted(value):
    doctor = Doctor()
    doctor.log(step=np.int32(1), loss=value, lr=None)
    assert {name: summary.last for name, summary in doctor.report().metrics.items()} == {"loss": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, {"lr": 0.1, "loss": "2.0"}), "loss must be a number.*not str"),
        ((1, {"loss": [1.0]}), "not list"),
        ((1, {"loss": 1j}), "not complex"),
        ((1, {"loss": torch.ones(3)}), r"shape \(3,\)"),
        ((1.5, {"loss": 1.0}), "step must be a whole number"),
        ((1, 2.0), "given by name"),
    ],
)
def test_anything_else_is_a_clear_error_and_records_nothing(arguments, message):
    doctor = Doctor()
    with pytest.raises(TypeError, match=message):
        doctor.log(*arguments)
    assert doctor.report().metrics == {}


def test_the_rest_of_the_api(capsys):
    heard, stream = [], io.StringIO()
    doctor = Doctor(on_diagnosis=[heard.append, ConsoleReporter(color=True, stream=stream)], detectors=[])
    doctor.add_detector(mlflow_doctor.NonFinite)
    with doctor.step(0):
        doctor.log(0, loss=math.nan)
    assert doctor.check() == []
    assert [found.rule for found in heard] == [found.rule for found in doctor.analyze()] == ["non-finite"]
    assert "\x1b[1;31m" in stream.getvalue()
    assert capsys.readouterr().err == ""
    assert doctor.report().metrics["step_time"].role == "step_time"
    assert doctor.summary().startswith("CRITICAL (score 0.50)")
    with pytest.raises(DoctorError, match="Two rules are named 'non-finite'"):
        doctor.add_detector(mlflow_doctor.NonFinite())
    doctor.clear()
    assert (doctor.diagnoses, doctor.report().status, doctor.report().is_healthy) == ([], "unknown", False)


def test_load(tmp_path):
    (tmp_path / "log.csv").write_text("step,objective\n1,2\n2,1\n3,nan\n")
    with pytest.raises(DoctorError, match=r"No loss found.*Columns seen: objective.*--role loss=COLUMN"):
        Doctor().load(tmp_path / "log.csv")
    with pytest.raises(DoctorError, match="Did you mean 'objective'"):
        Doctor({"roles": "loss=objectve"}).load(tmp_path / "log.csv")
    report = Doctor({"roles": {"loss": "objective"}}).load(tmp_path / "log.csv").report()
    assert (report.source, report.flagged_rules) == (str(tmp_path / "log.csv"), ["non-finite"])


@pytest.mark.parametrize(
    ("severities", "score", "status"),
    [(["info"] * 2, None, "unknown"), (["warning"], 0.8, "warning"), (["warning"] * 5, 0.75, "warning"),
     (["critical"], 0.5, "critical"), (["critical"] * 4, 0.4, "critical"), (["critical"] * 9, 0, "critical")],
)  # fmt: skip
def test_the_score(severities, score, status):
    report = Doctor(detectors=[finding(f"rule-{n}", severity) for n, severity in enumerate(severities)]).report()
    assert (report.health_score, report.status) == (score, status)


def test_symptoms_are_linked_by_declaration_and_step_and_cost_nothing():
    rules = [finding("cause", "warning", 10, ("after", "before", "loop")), finding("before", "warning", 5)]
    rules += [finding("after", "critical", 20, ("far",)), finding("far", "warning", 30, ("cause",))]
    report = Doctor(detectors=rules).report()
    links = [(found.rule, found.explained_by) for found in report.diagnoses]
    assert links == [("cause", None), ("before", None), ("after", "cause"), ("far", "after")]
    assert (report.n_warnings, report.n_critical, report.health_score) == (3, 1, 0.5)


def test_rules_that_explain_each_other_still_leave_a_cause():
    report = Doctor(detectors=[finding("a", "warning", 1, ("b",)), finding("b", "warning", 1, ("a",))]).report()
    assert len(report.causes) == len(report.symptoms_of(report.causes[0])) == 1


def test_severities_are_strings_in_order():
    assert sorted(Severity, reverse=True) == ["critical", "warning", "info"]


@pytest.mark.parametrize("misdeed", ["raise", "exit", "yield", "write"])
def test_a_broken_rule_is_reported_once_and_listed(capsys, misdeed):
    class Broken(Detector):
        rule = f"broken-{misdeed}"

        def detect(self, run):
            if misdeed == "write":
                run.series("loss").values[:] = 0
            if misdeed == "exit":
                sys.exit(3)
            yield "no diagnosis" if misdeed == "yield" else 1 / 0

    doctor = Doctor(detectors=[Broken])
    for step in range(30):
        doctor.log(step, loss=1.0)
    assert capsys.readouterr().err.count(f"the rule broken-{misdeed} failed") == 1
    assert doctor.report().skipped[0].reason.startswith("the rule failed")


@pytest.mark.parametrize("values", [falling(60_000), np.full(60_000, np.nan), np.tile([1, 1, 1, 0, 1, np.nan], 10_000)])
def test_all_looks_together_read_the_history_a_bounded_number_of_times(values):
    counter = Counting()
    doctor = Doctor(detectors=[counter])
    for step, value in enumerate(values.tolist()):
        doctor.log(step, loss=value)
    assert 0 < counter.points_read < 40 * len(values)


def test_a_look_comes_once_a_minute_however_long_the_history(monkeypatch):
    counter = Counting()
    doctor = Doctor(detectors=[counter])
    for step in range(5000):
        doctor.log(step, loss=1.0)
    doctor.check()
    before, later = counter.points_read, doctor._live._check_by + 1
    doctor.log(5000, loss=1.0)
    assert counter.points_read == before
    monkeypatch.setattr("time.time", lambda: later)
    doctor.log(5001, loss=1.0)
    assert counter.points_read > before


def test_a_kept_point_takes_under_32_bytes_and_any_other_none():
    doctor, values = Doctor(), falling(40_000).tolist()
    doctor.log(0, loss=2.5)
    tracemalloc.start()
    for step, value in enumerate(values, 1):
        doctor.log(step, loss=value, tokens=value)
    doctor.check()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used / len(values) < 32
    assert doctor.report().metrics["tokens"].count == len(values)


def test_ctrl_c_in_the_middle_of_a_point_shifts_no_later_one():
    class Interrupting:
        def __float__(self):
            raise KeyboardInterrupt

    doctor = Doctor()
    with pytest.raises(KeyboardInterrupt):
        doctor._live._history.append("loss", 1, 9.0, Interrupting())
    doctor.log(2, loss=2.0)
    loss = doctor.report().run.series("loss")
    assert (loss.steps.tolist(), loss.values.tolist(), len(loss.times)) == ([2], [2.0], 1)


def test_threads_lose_no_point():
    doctor = Doctor()
    threads = [
        threading.Thread(target=lambda first=first: [doctor.log(step, loss=1.0) for step in range(first, 8000, 8)])
        for first in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert doctor.report().run.series("loss").steps.tolist() == list(range(8000))


@pytest.mark.parametrize("stop_on", ["critical", "non-finite"])
def test_stop_on_raises_once_and_is_in_the_report(stop_on):
    doctor = Doctor({"stop_on": stop_on})
    with pytest.raises(TrainingStopped, match=r"non-finite.*last good step was 299") as raised:
        for step, loss in enumerate(changed(falling(), slice(300, None), np.nan)):
            doctor.log(step, loss=loss)
    assert pickle.loads(pickle.dumps(raised.value)).diagnosis.rule == "non-finite"
    doctor.log(step + 1, loss=np.nan)
    stopped = doctor.report().stopped
    assert (stopped["rule"], stopped["last_good_step"]) == ("non-finite", 299)


def test_the_api_and_analyze_import_neither_mlflow_nor_torch_and_draw_no_random_number(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n1,2\n2,1\n")
    source = """
        import random, sys
        import mlflow_doctor
        assert "numpy" not in sys.modules
        import numpy
        states = random.getstate(), numpy.random.get_state()[1].tolist()
        from mlflow_doctor.cli.main import main
        with mlflow_doctor.Doctor(probe=True) as doctor:
            doctor.log(1, loss=float("nan"))
        assert doctor.summary() and doctor.report()._repr_html_()
        assert states == (random.getstate(), numpy.random.get_state()[1].tolist())
        try:
            main(["analyze", "log.csv", "--html", "page.html"])
        except SystemExit as exit:
            assert exit.code == 0
        assert not {"mlflow", "torch", "pandas"} & sys.modules.keys()
    """
    assert "HEALTHY" in run_script(source, tmp_path).stdout


def test_every_public_name_exists():
    assert all(getattr(mlflow_doctor, name) for name in mlflow_doctor.__all__)
    assert sorted(mlflow_doctor._HOMES) == sorted(mlflow_doctor.__all__)
