"""The probe under Lightning, the Trainer, Accelerate, PEFT and torch.compile."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from mlflow_doctor.core.evidence.updates import OptimizerSteps, ParameterGroup
from tests.observers.loops import Loop, Net, Sliced, data, watch
from tests.observers.verdicts import source_at

pytestmark = pytest.mark.filterwarnings("ignore")

CORE = {"missing-zero-grad", "missing-optimizer-step", "parameters-not-updated", "training-in-eval-mode"}


def assert_checked_and_quiet(watched):
    assert not watched.flagged and not watched.live, watched.report.diagnoses
    assert set(watched.report.passed) >= CORE, watched.report.skipped


class Module(lightning.LightningModule):
    def __init__(self, log, bug=None):
        super().__init__()
        self.net, self.tell, self.bug = Net(), log, bug
        if bug == "training-in-eval-mode":  # as a pretrained model arrives; Lightning leaves it so
            self.net.eval()

    def loss(self, batch):
        output = self.net(batch[0])
        return F.cross_entropy(output.softmax(1) if self.bug == "double-softmax" else output, batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.tell(self.global_step, loss=loss.item())
        return loss

    def validation_step(self, batch):
        self.tell(self.global_step, val_loss=self.loss(batch).item())

    def configure_optimizers(self):
        trained = self.net.body if self.bug == "parameters-not-in-optimizer" else self
        optimizer = torch.optim.AdamW(trained.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(bug=None, epochs=3, **options):
    def train(log):
        trainer = lightning.Trainer(
            max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False,
            enable_model_summary=False, accelerator="cpu", **options,
        )  # fmt: skip
        trainer.fit(Module(log, bug), *(DataLoader(TensorDataset(*data(rows)), 32) for rows in (384, 64)))

    return watch(train)


def test_lightning():
    watched = fit(gradient_clip_val=0.1, accumulate_grad_batches=2, precision="bf16-mixed")
    assert_checked_and_quiet(watched)
    assert (watched.loop.steps, watched.loop.epochs) == (18, 3)
    assert watched.values("clip") == {"before"} and watched.values("backwards") == {"several"}
    assert watched.values("eval_random") == {"none"}
    assert {"scheduler-not-stepped", "evaluating-in-train-mode"} <= set(watched.report.passed)


@pytest.mark.parametrize(
    ("bug", "line"),
    [
        ("training-in-eval-mode", ".eval()"),
        ("double-softmax", "F.cross_entropy("),
        ("parameters-not-in-optimizer", "torch.optim.AdamW("),
    ],
)
def test_a_bug_under_lightning(bug, line):
    watched = fit(bug)
    assert watched.flagged == {bug}
    assert line in source_at(watched.diagnosis(bug))


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_lightning_that_is_told_to_overfit_one_batch_is_info():
    watched = fit(epochs=20, overfit_batches=1, limit_val_batches=0)
    assert not watched.flagged and not watched.live
    assert watched.diagnosis("repeated-batch").severity == "info"


def run_trainer(folder, adapt=lambda model: model, label=lambda ids: ids, **options):
    def train(log):
        model = adapt(GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)))
        rows = [{"input_ids": ids, "labels": label(ids)} for ids in torch.randint(50, (48, 8))]
        arguments = TrainingArguments(
            folder, max_steps=14, per_device_train_batch_size=4, report_to="none", save_strategy="no", warmup_steps=3,
            use_cpu=True, disable_tqdm=True, eval_strategy="steps", eval_steps=6, **options,
        )  # fmt: skip
        Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]).train()

    return watch(train)


def test_the_trainer(tmp_path):
    watched = run_trainer(tmp_path, gradient_accumulation_steps=2, gradient_checkpointing=True)
    assert_checked_and_quiet(watched)
    assert watched.loop.steps == 14
    assert watched.values("tied", "transformer.wte.weight") == {"tied"}
    assert (watched.values("clip"), watched.values("scheduler")) == ({"before"}, {"once"})
    assert watched.values("eval_random") == {"none"}


def test_lora_under_the_trainer(tmp_path):
    lora = LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    watched = run_trainer(tmp_path, lambda model: get_peft_model(model, lora), bf16=True)
    assert_checked_and_quiet(watched)
    updated = [name for each in watched.evidence.all(ParameterGroup) if each.state == "updated" for name in each.names]
    assert len(updated) == 4 and all("lora_" in name for name in updated)


def test_masked_labels_under_the_trainer(tmp_path):
    assert run_trainer(tmp_path, label=lambda ids: torch.full_like(ids, -100)).flagged == {"labels-all-ignored"}


def test_berts_pooler_is_an_unused_head_and_only_info():
    class Bert(Loop):
        epochs = 1

        def make_data(self):
            return torch.randint(50, (400, 6)), torch.randint(3, (400,))

        def make_model(self):
            config = BertConfig(
                vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
            )
            return torch.nn.ModuleDict({"bert": BertModel(config), "head": torch.nn.Linear(8, 3)})

        def loss(self, x, y):
            return F.cross_entropy(self.model.head(self.model.bert(x).last_hidden_state[:, 0]), y)

    watched = watch(Bert)
    assert not watched.flagged and not watched.live
    assert "bert.pooler.dense.weight" in watched.diagnosis("parameters-not-updated").problem


class Accelerated(Loop):
    def prepare(self):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 30)
        prepared = self.accelerator.prepare(self.model, self.optimizer, self.loader(), scheduler)
        self.model, self.optimizer, self.training, self.scheduler = prepared

    def batches(self):
        return self.training

    def train_step(self, x, y):
        with self.accelerator.accumulate(self.model):
            loss = self.loss(x, y)
            self.accelerator.backward(loss)
            self.update()
            self.zero()
        return loss

    def update(self):
        self.optimizer.step()
        self.scheduler.step()


@pytest.fixture
def fresh_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)


def test_accelerate(fresh_accelerate):
    watched = watch(Accelerated)
    assert_checked_and_quiet(watched)
    assert (watched.loop.steps, watched.loop.epochs, len(watched.evidence.all(OptimizerSteps))) == (30, 3, 1)


@pytest.mark.parametrize(("method", "rule"), [("zero", "missing-zero-grad"), ("update", "missing-optimizer-step")])
def test_a_bug_under_accelerate(fresh_accelerate, method, rule):
    assert watch(type("Broken", (Accelerated,), {method: lambda self: None})).flagged == {rule}


class Compiled(Sliced):
    def prepare(self):
        torch.compiler.reset()
        self.model = torch.compile(self.model, backend="aot_eager", fullgraph=True)

    def end_epoch(self):
        pass


class CompiledWithSoftmax(Compiled):
    def make_model(self):
        return torch.nn.Sequential(Net(), torch.nn.Softmax(1))


class CompiledOnOneBatch(Compiled):
    end_epoch = Loop.end_epoch

    def make_data(self):
        return torch.randn(640, 8), torch.randint(3, (640,))

    def batches(self):
        return ((self.x[:32], self.y[:32]) for _ in range(20))


class CompiledInEvalMode(Compiled):
    def begin_epoch(self):
        self.model.eval()


class CompiledAndDetached(Compiled):
    def make_model(self):
        model = Net()
        model.body.register_forward_hook(lambda module, inputs, output: output.detach())
        return model


@pytest.mark.parametrize(
    ("loop", "rules"),
    [
        (Compiled, set()),
        (CompiledWithSoftmax, {"double-softmax"}),
        (CompiledOnOneBatch, {"repeated-batch"}),
        (CompiledInEvalMode, {"training-in-eval-mode"}),
        (CompiledAndDetached, {"parameters-not-updated"}),
    ],
)
def test_a_compiled_model(loop, rules):
    assert watch(loop).flagged == rules
