"""`compare`, on logs and on a real store."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor import Report, Series
from mlflow_doctor.analysis.compare.answer import compare
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.testing import make_run
from tests.collect.machine.machines import machine
from tests.curves import changed, every, falling
from tests.support import cli, cli_json, stored_json
from tests.tracking.helpers import BROKEN, log_curve, stored_run

GOOD, POOR = falling(300), falling(300, floor=1.2, seed=1)


def compared(ours, theirs, **options):
    runs = (each if not isinstance(each, dict) else make_run(**each) for each in (ours, theirs))
    return compare(*(profile_of(run, name, []) for run, name in zip(runs, "ab", strict=True)), **options)


def timed(seconds, count=300):
    return Series("loss", np.arange(count), falling(count), np.arange(count) * seconds)


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"good": GOOD, "again": falling(300, seed=2), "poor": POOR}.items():
        (tmp_path / f"{name}.csv").write_text("step,loss\n" + "".join(f"{i},{v}\n" for i, v in enumerate(values)))


@given(seed=st.integers(1, 10_000), count=st.integers(20, 2000), noise=st.floats(0.01, 0.3))
def test_noise_alone_is_no_difference_and_a_real_gap_reads_the_same_both_ways(seed, count, noise):
    first, second = ({"loss": falling(count, noise=noise / 3, seed=each)} for each in (seed, seed + 1))
    assert compared(first, second).verdict == "same"
    poor = {"loss": falling(count, floor=2, noise=noise / 3, seed=seed)}
    assert (compared(poor, first).verdict, compared(first, poor).verdict) == ("worse", "better")


@given(*[st.lists(st.floats(width=32), min_size=1, max_size=60)] * 2, st.sampled_from(["loss", "val_acc", "reward"]))
def test_any_values_get_an_answer_that_can_be_stored(ours, theirs, name):
    report = Report(comparison=compared({name: ours}, {name: theirs}))
    assert Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))).to_dict() == report.to_dict()


def test_the_step_at_which_the_curves_part():
    late = changed(GOOD, slice(137, None), GOOD[137:] * 2)
    assert compared({"loss": late}, {"loss": GOOD}).parts_at_step == 137
    assert 131 <= compared({"loss": late}, {"loss": falling(300, seed=5)}).parts_at_step <= 143
    lost = compared({"loss": changed(GOOD, slice(200, None), np.nan)}, {"loss": GOOD})
    assert (lost.verdict, lost.parts_at_step) == ("worse", 200)
    short = compared({"loss": GOOD[:60]}, {"loss": GOOD})
    assert (short.verdict, short.parts_at_step) == ("worse", None)
    assert compared({"loss": GOOD[:60], "finished": False}, {"loss": GOOD}).verdict == "same"


def test_held_out_results_outweigh_the_training_loss():
    def run(loss, accuracy, val_loss=0.6):
        return {"loss": loss, "val_loss": every(60, [val_loss] * 5), "val_acc": every(60, [accuracy] * 5)}

    assert compared(run(POOR, 0.9), run(GOOD, 0.9)).verdict == "same"
    assert compared(run(POOR, 0.9, 0.9), run(GOOD, 0.6)).verdict == "better"
    assert compared(run(GOOD, 0.6), run(GOOD, 0.9)).summary == "a is worse than b: val_acc is 0.6 against 0.9"
    assert compared({"val_wer": [0.5, 0.4]}, {"val_wer": [0.5, 0.2]}).verdict == "worse"


def test_a_tolerance_catches_a_small_regression():
    ours, theirs = ({"loss": falling(3000, 10, floor, noise=0.01)} for floor in (3.1, 3.0))
    assert (compared(ours, theirs).verdict, compared(ours, theirs, tolerance=0.01).verdict) == ("same", "worse")


@pytest.mark.parametrize(("floor", "points", "verdict"), [(3.0, 3000, "worse"), (0.3, 3000, "same"), (3.0, 50, "same")])
def test_a_tenth_more_loss_counts_where_most_of_the_loss_cannot_be_learned(floor, points, verdict):
    ours, theirs = ({"loss": falling(points, 10, each, noise=0.01)} for each in (1.1 * floor, floor))
    assert compared(ours, theirs).verdict == verdict


def test_runs_that_overfit_may_differ_more():
    def run(end):
        return {"loss": falling(300, 2, 0.5), "val_loss": every(10, np.interp(range(30), (0, 10, 29), (2, 1, end)))}

    assert compared(run(1.65), run(1.5)).verdict == "same"


def test_speed_has_its_own_causes_and_a_larger_batch_is_not_slower():
    slow = {"loss": timed(0.3), "params": {"num_workers": 0, "dropout": 0.1}}
    found = compared(slow, {"loss": timed(0.1), "params": {"num_workers": 8, "dropout": 0.2}})
    assert found.summary == "a is slower than b: time per step is typically 300 ms against 100 ms"
    assert [each.name for each in found.differences] == ["num_workers", "dropout"]
    unexplained = [compared({"loss": timed(3 * each)}, {"loss": timed(each)}).verdict for each in (0.1, 1)]
    assert unexplained == ["same", "worse"]
    assert compared({"loss": timed(0.4, 300)}, {"loss": timed(0.1, 1200)}).verdict == "same"


def test_the_likeliest_cause_comes_first_and_what_always_differs_is_left_out():
    def run(loss, n, lr, data, torch):
        params = {"lr": lr, "seed": n, "train_file": f"/job{n}/{data}", "val_file": f"/job{n}/val.csv"}
        params["wd"] = "0" + ".0" * n
        params |= {"output_dir": f"out{n}", "run_id": n, "stamp": f"2025-01-0{n + 1} 10:00"}
        evidence = [machine(packages={"torch": torch, "tqdm": f"4.{n}"})]
        return {"loss": loss, "params": params, "tags": {"mlflow.source.git.commit": f"c{n}"}, "evidence": evidence}

    ours, theirs = run(POOR, 0, 0.1, "v2.csv", "2.5"), run(GOOD, 1, 0.01, "v1.csv", "2.4")
    names = [each.name for each in compared(ours, theirs).differences]
    assert names == ["lr", "train_file", "commit", "torch", "tqdm", "seed"]


@pytest.mark.parametrize(
    ("run", "baseline", "verdict", "code"),
    [("poor", "good", "worse", 1), ("good", "poor", "better", 0), ("again", "good", "same", 0)],
)
def test_worse_counts_as_a_warning(logs, run, baseline, verdict, code):
    done = cli("compare", f"{run}.csv", f"{baseline}.csv", "--fail-on", "warning", "--format", "json")
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["comparison"]["verdict"], len(printed["runs"])) == (code, verdict, 2)
    assert cli("compare", f"{run}.csv", "--reference", f"{baseline}.csv").exit_code == 0


def test_what_cannot_be_compared_is_an_error(logs, tmp_path):
    (tmp_path / "other.csv").write_text("step,val_loss\n1,2\n2,1\n")
    for arguments, said in [
        (["good.csv", "other.csv"], "no loss, score or speed in common"),
        (["good.csv", "nope.csv"], "nope.csv"),
        (["good.csv"], "Name a second run"),
    ]:
        done = cli("compare", *arguments, "--html", "out.html")
        assert (done.exit_code, said in done.stderr, said in (tmp_path / "out.html").read_text()) == (2, True, True)


def test_runs_by_name_and_the_choice_of_a_baseline(client, switched_off):
    def run(name, values, start, script="/ci/1/train.py", **options):
        tags = {"mlflow.source.name": script}
        return stored_run(client, list(values), run_name=name, start_time=start, tags=tags, **options)

    first, good = run("first", GOOD, 1), run("it's good", GOOD, 2, "/ci/2/train.py", params={"lr": "0.01"})
    run("broken", BROKEN, 3), run("other", GOOD, 4, "other.py"), run("later", GOOD, 6)
    poor = run("poor", POOR, 5, params={"lr": "0.1", "api_key": "SEKRET"})
    done = cli("compare", "poor")
    assert done.stdout.startswith("WORSE  poor is worse than it's good") and "SEKRET" not in done.stdout
    assert cli_json("compare", poor, "it's good", "-e", "Default")["runs"][1]["source"] == good
    client.set_tag(first, "doctor.reference", "true")
    assert cli_json("compare", poor)["comparison"]["baseline"] == "first"
    assert "doctor.status" not in client.get_run(poor).data.tags
    run("poor", POOR, 7)
    assert "2 runs are named poor" in cli("compare", "poor", good).stderr
    assert "no earlier healthy run" in cli("compare", first).stderr


def test_a_runs_own_report_has_the_comparison_only_when_it_is_worse(client):
    def train(values, lr, **tags):
        with mlflow.start_run(tags=tags) as run:
            mlflow.log_param("lr", lr)
            log_curve(client, run.info.run_id, values.tolist())
        return stored_json(client, run.info.run_id)["comparison"], run.info.run_id

    _, good = train(GOOD, 0.01, **{"doctor.reference": "true"})
    assert train(falling(300, seed=3), 0.01)[0] is None
    found, poor = train(POOR, 0.1)
    asked = cli_json("compare", poor, good)["comparison"]
    assert found["differences"][0] == {"kind": "param", "name": "lr", "value": "0.1", "baseline": "0.01"}
    assert (found["measures"], found["parts_at_step"]) == (asked["measures"], asked["parts_at_step"])


def test_compare_scan_and_a_live_run_agree_on_closing_scores_and_datasets(client):
    def train(auc, scale, **tags):
        table = pd.DataFrame({"spend": scale * np.arange(50.0)})
        with mlflow.start_run(tags=tags) as run:
            mlflow.log_input(mlflow.data.from_pandas(table, name="train"), "training")
            mlflow.log_metrics({"accuracy_score": 0.89, "roc_auc": auc})
        return run.info.run_id

    good, poor = train(0.82, 1, **{"doctor.reference": "true"}), train(0.54, 100)
    asked = cli_json("compare", poor, good)["comparison"]
    assert (asked["verdict"], asked["differences"][0]["name"]) == ("worse", "training dataset")
    (scanned,) = cli_json("scan", "--run", poor, "--reference", good, "--force", "--dry-run")["runs"]
    for report in (scanned, stored_json(client, poor)):
        assert all(report["comparison"][key] == asked[key] for key in ("verdict", "measures", "differences"))
        assert report["summary"].startswith("roc_auc is 0.54, where") and report["status"] == "warning"
