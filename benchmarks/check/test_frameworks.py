"""`check` through each framework and launcher. Each script starts a Python or several, which is too slow for CI."""

import json
import socket
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from mlflow_doctor.rules import FAMILIES
from tests.support import flagged

RULES = {rule.rule for rule in FAMILIES["experiments"]}
LLAMA = """
    import torch, transformers
    torch.manual_seed(0)
    rows = [{"input_ids": torch.randint(3, 64, (8 + row % 7,)).tolist() + [2]} for row in range(256)]
    config = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
                                      num_attention_heads=2, pad_token_id=0, eos_token_id=2)
    transformers.LlamaForCausalLM(config).save_pretrained("untrained")
    model = transformers.LlamaForCausalLM.from_pretrained("untrained")
    import tokenizers
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    settings = dict(output_dir="out", max_steps=500, learning_rate=3e-3, warmup_steps=100, use_cpu=True, save_steps=1,
                    save_total_limit=1, report_to=["mlflow", "wandb"], gradient_accumulation_steps=2)
"""
TRAINER = f"""{LLAMA}
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, transformers.TrainingArguments(**settings), collate, rows).train()
"""
TRL = f"""{LLAMA}
    import datasets, peft, trl
    trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=datasets.Dataset.from_list(rows),
                   processing_class=tokenizer, peft_config=peft.LoraConfig(task_type="CAUSAL_LM")).train()
"""
POINTS = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    x = torch.randn(512, 8)
    y = (x[:, 0] > 0).long()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 16, shuffle=True)
    net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
"""
LIGHTNING = f"""{POINTS}
    import sys, lightning
    class Model(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.net = net
        def forward(self, x):
            return self.net(x)
        def training_step(self, batch):
            self.log("loss", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return loss
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)
    saver = lightning.pytorch.callbacks.ModelCheckpoint("out/checkpoint-1", "model", every_n_train_steps=1,
                                                        enable_version_counter=False)
    lightning.Trainer(max_steps=500, accelerator="cpu", devices=int(sys.argv[1]), callbacks=[saver],
                      precision="bf16-mixed").fit(Model(1e-2), loader)
"""
ACCELERATE = f"""{POINTS}
    import accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    net, optimizer, loader = accelerator.prepare(torch.compile(net, fullgraph=True), optimizer, loader)
    for epoch in range(100):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(net(x), y))
            optimizer.step()
            schedule.step()
            accelerator.save_model(net, "out/checkpoint-1")
"""
KERAS = f"""{POINTS}
    import os
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32), keras.layers.BatchNormalization(),
                              keras.layers.ReLU(), keras.layers.Dropout(0.1), keras.layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
    savers = [keras.callbacks.ModelCheckpoint(f"out/checkpoint-1/{{name}}", save_freq=1, save_weights_only="h5" in name)
              for name in ("model.keras", "model.weights.h5")]
    model.fit(x[:400].numpy(), y[:400].numpy(), 16, epochs=20, callbacks=savers)
"""
SHORT = f"""{POINTS}
    import mlflow, wandb
    mlflow.set_tracking_uri("sqlite:///own.db")
    mlflow.log_param("max_steps", 500)
    wandb.init(mode="offline")
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _, (x, y) in zip(range(8), loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
        wandb.log({{"loss": 1.0}})
    torch.save(net.eval().state_dict(), "out/checkpoint-1/model.ckpt")
"""
OLD = ["model.safetensors", "optimizer.pt", "config.json", "model.ckpt", "model.keras", "model.weights.h5"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def check(folder: Path, source: str, arguments: list[str], *options: str) -> tuple[int, dict[str, Any]]:
    (folder / "train.py").write_text(textwrap.dedent(source))
    (folder / "out/checkpoint-1").mkdir(parents=True)
    for name in OLD:
        (folder / "out/checkpoint-1" / name).write_text("old")
    line = [sys.executable, "-m", "mlflow_doctor", "check", "--format=json", "--steps=12", *options, "--"]
    done = subprocess.run([*line, sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE)
    assert {(folder / "out/checkpoint-1" / name).read_bytes() for name in OLD} == {b"old"}
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("source", "arguments", "fewest_passed"),
    [
        pytest.param(TRAINER, ["train.py"], 8, id="trainer"),
        pytest.param(TRL, ["train.py"], 6, id="trl"),
        pytest.param(LIGHTNING, ["-m", "train", "1"], 6, id="lightning"),
        pytest.param(LIGHTNING, ["train.py", "2"], 6, id="lightning-ddp"),
        pytest.param(ACCELERATE, ["-m", "accelerate.commands.launch", "--cpu", "train.py"], 6, id="accelerate"),
        pytest.param(ACCELERATE, [*TORCHRUN, "train.py"], 6, id="torchrun"),
        pytest.param(KERAS, ["train.py"], 6, id="keras"),
        pytest.param(SHORT, ["train.py"], 6, id="ends-early"),
    ],
)
def test_a_healthy_script_passes(
    source: str, arguments: list[str], fewest_passed: int, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    if source is KERAS and not find_spec("keras"):
        pytest.skip("Keras is not installed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("WANDB_MODE", "offline")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    status, output = check(tmp_path, source, arguments)
    assert (status, output["errors"]) == (0, [])
    (report,) = output["runs"]
    checklist, cost = report["sections"][:2]
    print(*checklist["table"], cost, report["diagnoses"], sep="\n")
    assert not flagged(report) and len(RULES.intersection(report["passed"])) >= fewest_passed
    assert "for 500 steps" in cost["facts"]["Whole run"]
    assert not {"wandb", "mlruns", "mlflow.db", "own.db"} & {each.name for each in tmp_path.iterdir()}


def test_with_log_the_scripts_own_stores_are_used_and_a_crash_is_an_error(tmp_path: Path) -> None:
    status, output = check(tmp_path, SHORT + "    raise KeyError('late')\n", ["train.py"], "--log")
    assert status == 2 and "KeyError: 'late'" in output["errors"][0]["error"]
    assert output["runs"][0]["status"] == "unknown"
    assert (tmp_path / "own.db").exists() and not (tmp_path / "wandb").exists()
