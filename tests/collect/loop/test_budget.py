"""The time budget, and the rules that judge it."""

import json

import mlflow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from mlflow_doctor import Doctor, Report
from mlflow_doctor.analysis.compare.answer import compare
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.collect.loop.timer import PhaseTimer, Totals, between
from mlflow_doctor.core.evidence.machine import Usage
from mlflow_doctor.core.evidence.measurement import encode
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.evidence.time import PHASES, Recompilations, TimeBudget, TrainingLoader
from mlflow_doctor.engine.probe import PROBE
from mlflow_doctor.rules import FAMILIES, GpuIdle, InputBound, Recompiling, SlowSteps
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, make_run
from tests.collect.loop import jobs
from tests.observers.loops import watch
from tests.support import cli, cli_json, stored_json

pytestmark = pytest.mark.filterwarnings("ignore")

DELAYS = {"data": 3, "forward": 2, "backward": 4, "optimizer": 1.5, "evaluation": 5, "checkpoint": 12, "other": 1}


def timed(train):
    return watch(lambda log: train(), detectors=FAMILIES["time"])


def plain(clock, **delays):
    clock.delays = delays
    return timed(lambda: jobs.plain(clock.spend, lambda: None, None))


def shares(run):
    whole = run.measurements(TimeBudget)[0].whole
    return {phase: seconds / whole.total for phase, seconds in whole.seconds.items()}


def changed(run, *measurements, **metrics):
    """The run with these measurements in place of its own."""
    stored = run.evidence.to_dict()
    stored["loop"] |= {each.kind: [encode(each)] for each in measurements}
    return make_run(evidence=EvidenceStore.from_dict(stored), **metrics)


@pytest.mark.parametrize("job", [jobs.plain, jobs.trainer, jobs.lightning])
def test_each_phase_gets_the_delay_that_was_planted_in_it(job, clock, tmp_path):
    clock.delays = DELAYS
    watched = timed(lambda: job(clock.spend, lambda: None, tmp_path))
    truth = {phase: clock.spent[phase] / clock.spent.total() for phase in PHASES}
    assert shares(watched.report.run) == pytest.approx(truth, abs=0.01)
    assert not watched.flagged


def test_without_a_loader_data_is_part_of_forward_and_so_is_a_teacher(clock):
    clock.delays = {"data": 1, "teacher": 2, "forward": 3, "backward": 4}

    def train():
        model = jobs.Model(clock.spend)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            for _ in range(3):
                clock.spend("data")
                with torch.no_grad():
                    clock.spend("teacher")
                model(torch.randn(4, 8), torch.arange(4) % 3)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    run = timed(train).report.run
    assert {phase: share for phase, share in shares(run).items() if share} == {"forward": 0.6, "backward": 0.4}
    assert "no DataLoader" in assert_skipped(InputBound, run)


def test_a_slow_loader_is_named_with_what_it_costs(clock):
    found = plain(clock, data=63, forward=29).diagnosis("input-bound")
    assert found.problem == "The loop waits for its DataLoader 68% of the time"
    assert "about 41 of these 60 minutes" in found.explanation
    assert "Samples.__getitem__ (" in found.evidence[1].metric and "jobs.py:" in found.evidence[1].metric
    assert "num_workers=0" in found.evidence[2].observation


@pytest.mark.parametrize("delays", [{"data": 1.4, "forward": 0.01}, {"data": 10, "forward": 40}], ids=["toy", "minor"])
def test_a_small_loss_or_a_small_share_is_quiet(clock, delays):
    assert "input-bound" in plain(clock, **delays).report.passed


def test_one_long_wait_is_quiet(clock):
    def spend(phase):
        clock.delays = {"forward": 1, "data": 3600 if clock.spent["forward"] == 15 else 0}
        clock.spend(phase)

    watched = timed(lambda: jobs.plain(spend, lambda: None, None))
    assert shares(watched.report.run)["data"] > 0.9 and not watched.flagged


@pytest.mark.parametrize(
    ("workers", "cores", "starting", "device", "advice"),
    [
        (0, 16, 0, "cpu", ["num_workers=3"]),
        (2, 16, 0, "cuda", ["num_workers=8", "pin_memory=True"]),
        (4, 4, 0, "cpu", ["Make Images.__getitem__ cheaper"]),
        (32, 4, 0, "cpu", ["use fewer: DataLoader(num_workers=4)", "cheaper"]),
        (4, 4, 1000, "cpu", ["persistent_workers=True", "cheaper"]),
    ],
)
def test_advice_follows_the_loader_and_the_cores(clock, workers, cores, starting, device, advice):
    run = plain(clock, data=30, forward=10).report.run
    loader = TrainingLoader(workers, False, False, cores, "Images.__getitem__", 4, starting)
    found = assert_fires(
        InputBound, changed(run, loader, TimeBudget(run.measurements(TimeBudget)[0].stretches, device))
    )
    assert len(found.suggestions) == len(advice)
    assert all(part in text for part, text in zip(advice, found.suggestions, strict=True))


def test_a_device_that_was_not_timed_is_not_judged(clock):
    run = plain(clock, data=30, forward=10).report.run
    stretches = run.measurements(TimeBudget)[0].stretches
    assert "not measured" in assert_skipped(InputBound, changed(run, TimeBudget(stretches, "host")))


def test_slow_logging_is_found_drawn_and_added_up(clock, client, monkeypatch):
    write, steps = SqlAlchemyStore.log_metric, iter(range(100))
    monkeypatch.setattr(SqlAlchemyStore, "log_metric", lambda *given: (clock.spend("logging"), write(*given))[1])
    clock.delays = {"forward": 10, "logging": 90}
    with mlflow.start_run() as run:
        jobs.plain(clock.spend, lambda: mlflow.log_metric("count", 1, step=next(steps)), None, epochs=2)
    report = Report.from_dict(stored_json(client, run.info.run_id))
    found = report.diagnoses[0]
    assert report.flagged_rules == ["logging-bound"] and found.lost_seconds == 20 * 90
    assert "enable_async_logging" in found.suggestions[0]
    section = next(each for each in report.sections if each.title == "Where the time goes")
    assert section.shares == pytest.approx({"forward": 0.095, "MLflow's logging": 0.905}, abs=0.001)
    assert {"Timed", "Peak memory"} <= section.facts.keys()
    page = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/doctor/report.html")
    assert 'class="shares"' in page and "logging, ms a step" in page
    assert '"lost_hours": {"logging-bound": 0.5}' in json.dumps(cli_json("scan", "--experiment", "Default"))
    assert "Time lost: logging-bound 30 min" in cli("scan", "--experiment", "Default").stdout


def test_recompilations_are_counted_with_torchs_reason(clock):
    clock.delays = {"forward": 1}
    torch.compiler.reset()

    def train(lengths):
        layer = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        predict = torch.compile(lambda x: layer(x).mean(), backend="eager", dynamic=False)
        for length in lengths:
            clock.spend("forward")
            predict(torch.randn(length, 8)).backward()
            optimizer.step()

    run = timed(lambda: train([2, 3, 4, 5, 6, 7, 7, 7])).report.run
    torch.compiler.reset()
    (seen,) = run.measurements(Recompilations)
    assert seen.count == 5 and seen.seconds > 0 and "test_budget.py:" in seen.location
    assert_quiet(Recompiling, run)
    found = assert_fires(Recompiling(share=0, min_seconds=0), run)
    assert "size mismatch at index 0. expected 6, actual 7" in found.evidence[0].observation
    assert "dynamic=True" in found.suggestions[0]
    assert_quiet(Recompiling, changed(run, Recompilations("forward", "model.py:1", 3, 900.0, "grad mode")))


def test_a_text_in_torchs_reason_is_left_out():
    from mlflow_doctor.collect.torch.recording.compilations import _shown

    assert _shown("0/1: batch['text'] == 'Dear Ann'  # model.py:3") == "batch['text'] == (a text)"


def test_slow_steps_and_gpu_idle_name_the_phase_that_grew(clock):
    def spend(phase):
        clock.delays = {"forward": 1, "optimizer": 9 * (clock.spent["forward"] > 25)}
        clock.spend(phase)

    run = timed(lambda: jobs.plain(spend, lambda: None, None)).report.run
    found = assert_fires(SlowSteps, changed(run, step_time=[1] * 25 + [10] * 15))
    assert found.evidence[1].metric == "the optimizer" and "to 9 s a step" in found.evidence[1].observation
    times = [30.0 * each for each in range(60)]
    idle = changed(run, Usage(times, {"gpu_percent:0": [3.0] * 60}))
    assert assert_fires(GpuIdle, idle, severity="info").evidence[1] == found.evidence[1]


def test_a_run_that_is_slower_than_another_says_in_which_phase(clock):
    def profile(name, data):
        run = changed(plain(clock, data=data, forward=1).report.run, loss=[1.0] * 40, step_time=[1.0 + data] * 40)
        return profile_of(run, name, [])

    summary = compare(profile("new", 17), profile("old", 0)).summary
    assert "slower" in summary and summary.endswith("most of the difference is in waiting for data")


def test_the_timer_outlives_neither_its_run_nor_an_error_in_logging(client):
    with Doctor(probe=True, detectors=[]):
        jobs.plain(lambda _: None, lambda: None, None, epochs=1)
        with pytest.raises(mlflow.MlflowException):
            client.log_metric("no-such-run", "count", 1)
        assert PROBE.timer.phase != "logging" and PROBE.timer.logging_calls == 1
    assert PROBE.timer is None


@given(st.lists(st.lists(st.tuples(st.sampled_from(PHASES), st.integers(0, 9)), max_size=3), min_size=2, max_size=300))
def test_stretches_are_few_and_add_up(steps):
    timer = PhaseTimer()
    for step in steps:
        for phase, seconds in step:
            timer.seconds[phase] += seconds
        timer.end_step()
    whole = TimeBudget(timer.stretches(), "cpu").whole
    assert len(timer.stretches()) <= 48 and whole.steps == len(steps) - 1
    assert whole.total == sum(seconds for step in steps[1:] for _, seconds in step)


def test_a_phase_is_never_negative():
    assert between(Totals(0, {}), Totals(1, {"data": -1.0, "forward": 5.0})).seconds == {"forward": 4.0}
