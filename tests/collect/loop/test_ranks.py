"""Four processes under torchrun, over gloo on loopback; and what is made of the statuses of ranks."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist

from mlflow_doctor.collect.loop.statuses import RankStatuses, Status
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.process_group import ProcessGroup
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.time import (
    PHASES,
    Frame,
    Position,
    RankPace,
    RankPaces,
    Stall,
    StoppedRanks,
    Stretch,
    TimeBudget,
)
from mlflow_doctor.rules import Hung, RanksOutOfStep, Straggler
from mlflow_doctor.testing import assert_fires, assert_quiet, make_run
from tests.collect.loop.test_hangs import until
from tests.support import free_port


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", str(Path(__file__).with_name("ranks.py")), "results.json"],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


@pytest.mark.trial
def test_a_straggler_is_found_among_four(results):
    (found,) = results["straggler"]["after"]
    assert (
        found["problem"] == f"The other ranks wait for rank 2 on {socket.gethostname()}, which is slow at loading data"
    )


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ("stuck", "Rank 2 is waiting for its 13th batch; ranks 0, 1 and 3 are in backward of their 13th batch"),
        ("uneven", "Rank 1 left the loop after 12 batches; ranks 0, 2 and 3 are in backward of their 13th batch"),
    ],
)
@pytest.mark.trial
def test_a_stuck_rank_is_found_among_four_until_it_goes_on(results, case, problem):
    found = {each["rule"]: each for each in results[case]["during"]}
    assert found["ranks-out-of-step"]["problem"] == problem
    assert found["hung"]["explained_by"] == "ranks-out-of-step"
    assert all("ranks.py:" in each["observation"] for each in found["hung"]["evidence"])
    assert not {"hung", "ranks-out-of-step"} & {each["rule"] for each in results[case]["after"]}


def run_of(*measurements, device="cpu", ending=None):
    budget = TimeBudget([Stretch(64, 64, {"forward": 1.0})], device)
    loop = LoopCounts(steps=64, backwards=65, sampled_steps=10, epochs=0, batch_size=32, world_size=2, devices=[device])
    by_kind = {each.kind: each for each in (loop, budget, *measurements, ending) if each}
    return make_run(evidence=by_kind.values(), finished=bool(ending))


def paces(*ranks, silent=()):
    """Each rank's seconds in one step go through a real store, as they stand at steps 0 and 1,000."""
    store = dist.HashStore()
    statuses = [RankStatuses(rank, len(ranks), lambda: store) for rank in range(len(ranks))]
    for steps in (0, 1000):
        for rank in set(range(len(ranks))).difference(silent, [0]):
            seconds = {phase: steps * each for phase, each in ranks[rank].items()}
            statuses[rank].share(Status(f"node{rank // 8}", steps, Position("", 0, 0, ""), steps, seconds), 0, False)
        seconds = {phase: steps * each for phase, each in ranks[0].items()}
        statuses[0].share(Status("node0", steps, Position("", 0, 0, ""), steps, seconds), 0, True)
    return run_of(statuses[0].paces())


WAITS = {"forward": 0.1, "backward": 0.5}


def test_a_straggler_is_found_among_hundreds_though_some_are_silent():
    ranks = [{"forward": 0.4, "backward": 0.2} if rank == 277 else WAITS for rank in range(300)]
    found = assert_fires(Straggler, paces(*ranks, silent=(5, 299)))
    assert "rank 277 on node34" in found.problem and found.lost_seconds == 300
    assert "the median of 298 ranks" in found.evidence[0].observation


def test_a_straggler_costs_every_step_and_not_only_those_that_the_ranks_have_shared():
    slow = RankPace(1, "node", Stretch(54, 54, {"data": 1.0 * 54, "forward": 0.3 * 54, "backward": 0.2 * 54}))
    shared = RankPaces(3, dict.fromkeys(PHASES, 0.0) | {"forward": 0.3, "backward": 1.2}, [slow])
    budget = TimeBudget([Stretch(90, 90, {"forward": 27.0, "backward": 108.0})], "cpu")
    assert assert_fires(Straggler, run_of(shared, budget)).lost_seconds == 90


def test_of_two_ranks_the_one_that_waits_in_forward_is_not_blamed():
    waits = {"forward": 0.4, "backward": 0.2}
    assert "rank 1" in assert_fires(Straggler, paces(waits, {"data": 0.3, "forward": 0.1, "backward": 0.2})).problem
    assert_quiet(Straggler, paces(waits, {"other": 0.3, "forward": 0.1, "backward": 0.2}))


@pytest.mark.parametrize(
    "other",
    [WAITS, {**WAITS, "data": 0.5}, {"evaluation": 0.3, "forward": 0.1, "backward": 0.2}],
    ids=["equal", "independent", "evaluates for all"],
)
def test_ranks_that_do_not_straggle_are_quiet(other):
    assert_quiet(Straggler, paces(other, WAITS, WAITS, WAITS))


OWN = Frame("__main__", "main", 9, "train.py")
IN_BACKWARD = Position("a", 64, 1, "backward", 65, stack=[OWN, Frame("torch.autograd", "backward", 1)])
IN_BARRIER = Position("a", 64, 0, "other", 64, True, [OWN, Frame("torch.distributed.distributed_c10d", "barrier", 1)])
AT_WORK = Position("a", 64, 0, "other", 64, True, [OWN])
TIMED_OUT = Ending("crash", exception="RuntimeError", message="[gloo/transport/tcp] Timed out waiting 20000ms")


def stall(first, second, seconds, idle=(1, 1), **more):
    groups = [
        StoppedRanks([rank], ["node"], at, seconds, seconds * idle[rank]) for rank, at in enumerate((first, second))
    ]
    return Stall(64, 1.0, groups, **more)


def test_a_time_out_gets_its_cause_and_another_crash_does_not():
    short = stall(IN_BACKWARD, IN_BARRIER, 12, timeout=20, is_over=True)
    found = assert_fires(RanksOutOfStep, run_of(short, ending=TIMED_OUT))
    assert found.problem == (
        "Rank 1 left the loop after 64 batches and is in dist.barrier; rank 0 is in backward of its 65th batch"
    )
    assert_quiet(RanksOutOfStep, run_of(short, ending=replace(TIMED_OUT, message="No space left on device")))
    assert_quiet(RanksOutOfStep, run_of(stall(IN_BACKWARD, IN_BARRIER, 4, timeout=600, is_over=True), ending=TIMED_OUT))


@pytest.mark.parametrize("rule", [Hung, RanksOutOfStep])
def test_ranks_that_spin_in_nccl_are_reported_before_it_ends_the_job(rule):
    assert_quiet(rule, run_of(stall(IN_BACKWARD, IN_BARRIER, 440, (0, 0), timeout=600), device="cuda"))
    assert_fires(rule, run_of(stall(IN_BACKWARD, IN_BARRIER, 460, (0, 0), timeout=600), device="cuda"))


@pytest.mark.parametrize("rule", [Hung, RanksOutOfStep])
def test_waiting_for_a_rank_that_is_at_work_or_may_be_is_quiet(rule):
    assert_quiet(rule, run_of(stall(AT_WORK, IN_BARRIER, 3000, (0, 0)), device="cuda"))
    assert_quiet(rule, run_of(stall(IN_BARRIER, IN_BARRIER, 3000, unknown_ranks=1)))
    assert_fires(rule, run_of(stall(AT_WORK, IN_BARRIER, 3000)))


def test_a_rank_that_stops_answering_counts_as_stuck():
    store = dist.HashStore()
    reader, frozen = (RankStatuses(rank, 2, lambda: store) for rank in range(2))
    frozen.share(Status("node", 1, Position("a", 60, 0, "other"), 60, {}), 0, False)
    for now in (0, 700):
        reader.share(Status("node", now, IN_BACKWARD, 64, {}, now, now), now, True)
    found = assert_fires(RanksOutOfStep, run_of(Stall(64, 1.0, reader.groups(700))))
    assert found.problem.startswith("Rank 1 stopped answering after 60 steps")


def test_a_store_whose_host_has_ended_is_noticed_without_using_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", server.port), rank=0, world_size=1)
    try:
        group = ProcessGroup(generation=0, is_seen_from_start=True)
        assert group.is_reachable() and compat.collective_timeout() == 1800
        del server
        until(lambda: not group.is_reachable())
    finally:
        dist.destroy_process_group()
