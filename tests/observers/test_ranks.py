"""Two processes under torchrun, over gloo on loopback. Only rank 0 has a run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from tests.support import flagged, free_port, stored_json
from tests.versions import needs_torch

FSDP2 = needs_torch("2.6", "an older one has no fully_shard")


@pytest.fixture(scope="module")
def results(empty_database, tmp_path_factory):
    import mlflow

    folder = tmp_path_factory.mktemp("ranks")
    shutil.copy(empty_database, folder / "mlflow.db")
    uri = f"sqlite:///{folder / 'mlflow.db'}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", str(Path(__file__).with_name("ranks.py")), "results.json"],
        cwd=folder,
        env={**os.environ, "MLFLOW_TRACKING_URI": uri, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found, client = json.loads((folder / "results.json").read_text()), mlflow.MlflowClient(uri)
    for case in found.values():
        case["report"] = stored_json(client, case["run"])
        case["evidence"] = EvidenceStore.from_dict(
            (stored_json(client, case["run"], "evidence.json") or {}).get("evidence", {})
        )
    return found


def skip_reason(result, rule):
    return next(skip["reason"] for skip in result["report"]["skipped"] if skip["rule"] == rule)


@pytest.mark.parametrize(
    ("case", "passed"),
    [
        ("ddp", {"replicas-diverged", "ranks-share-data"}),
        ("long", {"replicas-diverged", "ranks-share-data"}),
        ("zero", {"replicas-diverged", "ranks-share-data"}),
        ("accumulation", {"replicas-diverged", "ranks-share-data", "missing-zero-grad"}),
        ("fsdp", {"ranks-share-data", "parameters-not-updated"}),
        ("fsdp_original", {"ranks-share-data", "parameters-not-updated"}),
        pytest.param("fsdp2", {"ranks-share-data", "parameters-not-updated", "missing-zero-grad"}, marks=FSDP2),
        ("tensor_parallel", {"parameters-not-updated"}),
        ("independent", {"parameters-not-updated"}),
    ],
)
def test_healthy_ranks_are_checked_and_quiet(results, case, passed):
    report = results[case]["report"]
    assert not flagged(report), report["diagnoses"]
    assert passed <= set(report["passed"]), report["skipped"]
    missing = {each.what for each in results[case]["evidence"].all(Missing)}
    if case == "tensor_parallel" and torch.__version__ < "2.5":  # It does not say what dtype a DTensor's product has.
        missing -= {"compute_dtype", "output_dtype"}
    assert missing <= {"sharding", "usage"}


@pytest.mark.parametrize(
    ("case", "rule", "by"),
    [
        ("bypass", "replicas-diverged", 1),
        ("never_syncs", "replicas-diverged", 1),
        ("rank_0_clips", "replicas-diverged", 1),
        ("drifts_late", "replicas-diverged", 14),
        ("long_and_drifts", "replicas-diverged", 224),
        ("no_sampler", "ranks-share-data", 1),
        pytest.param("fsdp2_no_sampler", "ranks-share-data", 1, marks=FSDP2),
        pytest.param("fsdp2_no_zero_grad", "missing-zero-grad", 1, marks=FSDP2),
    ],
)
def test_a_bug_between_ranks_is_found(results, case, rule, by):
    report = results[case]["report"]
    assert flagged(report) == {rule}
    assert next(found["step"] for found in report["diagnoses"] if found["rule"] == rule) <= by


@FSDP2
def test_shards_are_neither_compared_nor_taken_for_the_whole_gradient(results):
    assert "sharded" in skip_reason(results["fsdp2"], "replicas-diverged")
    assert "measured/grad_norm" not in [each.name for each in results["fsdp2"]["evidence"].series()]


def test_a_silent_rank_is_a_listed_skip_and_no_hang(results):
    assert "no other rank answered" in skip_reason(results["silent"], "replicas-diverged")
    assert not flagged(results["silent"]["report"])


def test_weights_and_collectives_are_the_same_with_and_without(results):
    on, off = results["ddp"], results["ddp_off"]
    assert off["report"] is None
    assert on["collectives"] == off["collectives"] >= 24
    assert on["state"] == off["state"]
