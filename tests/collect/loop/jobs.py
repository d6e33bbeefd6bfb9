"""One job with a delay planted in each phase, as a plain loop, under the Trainer and under Lightning."""

import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 4


class Samples(Dataset):
    def __init__(self, spend, phase, batches):
        self.spend, self.phase = spend, phase
        self.inputs = torch.randn(BATCH * batches, 8)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if not index % BATCH:
            self.spend(self.phase)
        return {"inputs": self.inputs[index], "labels": self.inputs[index, :3].argmax()}


class Model(nn.Module):
    def __init__(self, spend):
        super().__init__()
        self.spend, self.layer = spend, nn.Linear(8, 3)

    def forward(self, inputs, labels):
        self.spend("forward" if torch.is_grad_enabled() else "evaluation")
        scores = self.layer(inputs)
        if scores.requires_grad:
            scores.register_hook(lambda _: self.spend("backward"))
        return {"loss": F.cross_entropy(scores, labels)}


def optimizer_for(model, spend):
    class Slow(torch.optim.Optimizer):
        def step(self, closure=None):
            loss = closure and closure()
            spend("optimizer")
            self.param_groups[0]["has_stepped"] = True
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad
            return loss

        def state_dict(self):
            if self.param_groups[0].get("has_stepped"):  # Accelerate also asks for the state before training.
                spend("checkpoint")
            return super().state_dict()

    return Slow(model.parameters(), {"lr": 0.1})


def loaders(spend, batches):
    return DataLoader(Samples(spend, "data", batches), BATCH, True), DataLoader(Samples(spend, "evaluation", 2), BATCH)


def plain(spend, log, folder, epochs=4, batches=10):
    model, (training, held_out) = Model(spend), loaders(spend, batches)
    optimizer = optimizer_for(model, spend)
    for _ in range(epochs):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            spend("other")
            log()
        model.eval()
        with torch.no_grad():
            for batch in held_out:
                model(**batch)
        torch.save(optimizer.state_dict(), io.BytesIO())


def trainer(spend, log, folder, epochs=4, batches=10):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Between(TrainerCallback):
        def on_step_end(self, *_, **__):
            spend("other")
            log()

    model, (training, held_out) = Model(spend), loaders(spend, batches)
    arguments = TrainingArguments(
        str(folder), num_train_epochs=epochs, per_device_train_batch_size=BATCH, per_device_eval_batch_size=BATCH,
        eval_strategy="epoch", save_strategy="epoch", report_to="none", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    Trainer(
        model, arguments, train_dataset=training.dataset, eval_dataset=held_out.dataset, callbacks=[Between()],
        optimizers=(optimizer_for(model, spend), None),
    ).train()  # fmt: skip


def lightning(spend, log, folder, epochs=4, batches=10):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(spend)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            spend("other")
            log()

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return optimizer_for(self, spend)

    lightning.Trainer(
        max_epochs=epochs, logger=False, default_root_dir=folder, enable_progress_bar=False, enable_model_summary=False,
        accelerator="cpu", num_sanity_val_steps=0,
    ).fit(Module(), *loaders(spend, batches))  # fmt: skip
