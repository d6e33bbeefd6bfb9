"""`diff`, `check --resume` and `review` through real launchers. Each starts many Pythons, which is too slow for CI."""

import json
import shlex
import socket
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

import pytest

from tests.support import cli

RANKS = """\
import os, torch
from torch import distributed, nn

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
batches = torch.randn(14, 32, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
if world > 1:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for batch in batches:
    x = batch.chunk(world)[rank]
    loss = (model(x) - x[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
RESUMING = """\
import sys, torch

torch.manual_seed(0)
batches = torch.randn(40, 16, 8)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
first = 0
if sys.argv[1:]:
    saved = torch.load(sys.argv[1])
    first = saved["step"]
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
for step in range(first, 40):
    optimizer.zero_grad()
    (model(batches[step]) - batches[step][:, :1]).square().mean().backward()
    optimizer.step()
    if step % 5 == 4:
        torch.save({"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
"""
ALONE = [sys.executable, "train.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "train.py"]


@pytest.fixture(autouse=True)
def on_loopback(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))


def run(source: str, name: str, *arguments: str) -> tuple[int, dict[str, Any]]:
    Path("train.py").write_text(source)
    done = cli(name, "--format=json", *arguments)
    return done.exit_code, json.loads(done.stdout)


def test_two_ranks_that_share_a_batch_equal_one() -> None:
    status, output = run(RANKS, "diff", "--baseline", shlex.join(ALONE), "--", *TORCHRUN)
    assert status == 0 and output["runs"][0]["summary"].startswith("Equal for 14 steps")


def test_a_sum_that_ranks_average_differs_from_one_rank() -> None:
    summed = RANKS.replace(".mean()", ".sum()")
    status, output = run(summed, "diff", "--baseline", shlex.join(ALONE), "--", *TORCHRUN)
    (found,) = output["runs"][0]["diagnoses"]
    assert (status, found["rule"], found["step"]) == (1, "runs-differ", 0)


def test_a_baseline_in_another_environment_is_traced() -> None:
    venv.create("old-env")
    site = next(Path("old-env").glob("lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    status, output = run(RANKS, "diff", "--baseline", "old-env/bin/python train.py", "--", *ALONE)
    assert status == 0 and output["runs"][0]["summary"].startswith("Equal for 14 steps")


def test_a_listing_says_where_ranks_differ() -> None:
    source = RANKS.replace("    optimizer.step()\n", "    optimizer.step()\n    if rank:\n        late = x.sum(0)\n")
    _, output = run(source, "review", "--", *TORCHRUN)
    (line,) = [each for each in output["listing"].splitlines() if "late = " in each]
    assert "rank 1" in line


def test_a_whole_resume_passes() -> None:
    status, output = run(RESUMING, "check", "--resume-with={checkpoint}", "--", *ALONE)
    assert status == 0 and "resume-differs" in output["runs"][0]["passed"]


def test_a_resume_without_the_optimizer_is_named() -> None:
    source = RESUMING.replace('    optimizer.load_state_dict(saved["optimizer"])\n', "")
    _, output = run(source, "check", "--resume-with={checkpoint}", "--", *ALONE)
    (found,) = [each for each in output["runs"][0]["diagnoses"] if each["rule"] == "resume-differs"]
    assert "optimizer" in found["problem"]


@pytest.mark.parametrize(
    ("source", "words"),
    [(RESUMING, "Give the arguments that resume"), (RESUMING.replace("== 4", "== 5"), "the script wrote none")],
)
def test_a_script_that_cannot_be_resumed_is_an_error(source: str, words: str) -> None:
    status, output = run(source, "check", "--resume", "--", *ALONE)
    assert status == 2 and words in output["errors"][0]["error"]
