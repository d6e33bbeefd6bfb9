"""Only the first rank judges, and all ranks must stop at the same step."""

import os
import subprocess
import sys

import pytest

from tests.support import free_port, python_path

SOURCE = """
import os, time
import lightning.pytorch as pl
from mlflow_doctor.integrations import HuggingFaceCallback, LightningCallback
from tests.integrations.test_huggingface import trainer
from tests.integrations.test_lightning import fit

stopping = {"stop_on": "lr-anomaly,loss-collapse"}
first = trainer("trainer", HuggingFaceCallback(config=stopping), fault="rate", ddp_backend="gloo")
first.train()
second, *_ = fit(pl, "lightning", "zero", callbacks=[LightningCallback(config=stopping)], strategy="ddp", devices=2)
with open(f"steps-{os.environ['RANK']}", "w") as file:
    print(first.state.global_step, second.global_step, file=file)
time.sleep(1)  # torch aborts if Python exits while a thread of gloo's is still freeing the last collective
"""


@pytest.mark.trial
def test_all_ranks_agree_on_a_stop(tmp_path):
    (tmp_path / "train.py").write_text(SOURCE)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launch, f"--master-port={free_port()}", "train.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": python_path(), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    steps = [[int(step) for step in (tmp_path / f"steps-{rank}").read_text().split()] for rank in range(2)]
    assert steps[0] == steps[1]
    assert (20 < steps[0][0] < 40, 30 < steps[0][1] < 40) == (True, True)
    assert (tmp_path / "trainer" / f"checkpoint-{steps[0][0]}").is_dir()
    assert (tmp_path / "lightning" / f"doctor-stop-step={steps[0][1]}.ckpt").is_file()
    assert done.stderr.count("stopping training because of") == 2
