"""Healthy training with other people's libraries, on which no rule about the loop may warn.

    python -m benchmarks.healthy_loops [PATTERN...] [--record]

`--record` keeps what the probe measured, which the tests judge again without these libraries.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.verdicts.language import TEXT
from mlflow_doctor import Doctor
from mlflow_doctor.core.evidence.file import to_text
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.rules import FAMILIES

RECORDED = Path(__file__).resolve().parents[1] / "tests" / "rules" / "loop" / "recorded"
RULES = [rule for family in ("loop", "batches", "updates") for rule in FAMILIES[family]]
SENTENCES = [each for each in TEXT.split(". ") if 6 < len(each.split()) < 30][:400]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS = {
    "output_dir": "out", "max_steps": 45, "per_device_train_batch_size": 8, "learning_rate": 3e-3, "use_cpu": True,
    "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "eval_strategy": "steps",
    "eval_steps": 20,
}  # fmt: skip
CHAT = "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} <end> {% endfor %}"


def tokenizer(**special: str) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = ["<pad>", "<s>", "<end>", "<unk>", "<mask>", "<user>", "<assistant>"]
    words.train_from_iterator(SENTENCES, trainers.WordLevelTrainer(vocab_size=600, special_tokens=tokens))
    named = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>", **special}
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT, **named)


def llama() -> str:
    from transformers import LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(vocab_size=600, pad_token_id=0, eos_token_id=2, **SIZES)).save_pretrained("llama")
    return "llama"


def splits(rows: list[dict[str, Any]]) -> dict[str, Any]:
    from datasets import Dataset

    return {"train_dataset": Dataset.from_list(rows[32:]), "eval_dataset": Dataset.from_list(rows[:32])}


def halves(text: str) -> tuple[str, str]:
    words = text.split()
    return " ".join(words[:-3]), " " + " ".join(words[-3:])


def sft(form: str, pad: str = "<pad>", lora: bool = False, **settings: Any) -> None:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    def row(prompt: str, answer: str) -> dict[str, Any]:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return {"text": {"text": prompt + answer}, "answers": {"prompt": prompt, "completion": answer}}.get(
            form, {"messages": turns}
        )

    data, adapter = (
        splits([row(*halves(each)) for each in SENTENCES]),
        LoraConfig(task_type="CAUSAL_LM") if lora else None,
    )
    config = SFTConfig(**SETTINGS, **settings)
    SFTTrainer(llama(), config, processing_class=tokenizer(pad_token=pad), peft_config=adapter, **data).train()


def dpo() -> None:
    from trl import DPOConfig, DPOTrainer

    rows = [{"prompt": prompt, "chosen": answer, "rejected": " the the"} for prompt, answer in map(halves, SENTENCES)]
    DPOTrainer(llama(), args=DPOConfig(**SETTINGS), processing_class=tokenizer(), **splits(rows)).train()


def bert(task: str) -> None:
    import transformers as hf

    words = tokenizer()
    config = hf.BertConfig(vocab_size=600, num_labels=3, **SIZES)
    rows = [{"input_ids": words(each)["input_ids"]} for each in SENTENCES]
    if task == "masked":
        model, collator = hf.BertForMaskedLM(config), hf.DataCollatorForLanguageModeling(words)
    elif task == "tagging":
        rows = [row | {"labels": [int(each % 9 == 0) for each in row["input_ids"]]} for row in rows]
        model, collator = hf.BertForTokenClassification(config), hf.DataCollatorForTokenClassification(words)
    else:
        rows = [row | {"label": len(row["input_ids"]) % 3} for row in rows]
        model, collator = hf.BertForSequenceClassification(config), hf.DataCollatorWithPadding(words)
    model.accepts_loss_kwargs = False  # These models return a mean, which the Trainer would otherwise add up.
    hf.Trainer(model, hf.TrainingArguments(**SETTINGS, gradient_accumulation_steps=2), collator, **splits(rows)).train()


def sequence_to_sequence(family: str) -> None:
    import transformers as hf

    words, tokens = tokenizer(), {"vocab_size": 600, "pad_token_id": 0, "eos_token_id": 2, "d_model": 32}
    if family == "t5":
        config = hf.T5Config(d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **tokens)
    else:
        sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
        config = hf.BartConfig(encoder_ffn_dim=32, decoder_ffn_dim=32, **sizes, **tokens)
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    ids = [[*words(each)["input_ids"], 2] for each in SENTENCES]
    rows = [{"input_ids": each, "labels": each if family == "bart" else each[::-2]} for each in ids]
    collator, arguments = hf.DataCollatorForSeq2Seq(words, model), hf.Seq2SeqTrainingArguments(**SETTINGS)
    hf.Seq2SeqTrainer(model, arguments, collator, **splits(rows)).train()


def sentence_embeddings() -> None:
    import sentence_transformers as st
    from sentence_transformers import losses
    from transformers import BertConfig, BertModel

    BertModel(BertConfig(vocab_size=600, **SIZES)).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    model = st.SentenceTransformer("bert", device="cpu")
    rows = [{"anchor": prompt, "positive": answer} for prompt, answer in map(halves, SENTENCES)]
    loss, arguments = losses.MultipleNegativesRankingLoss(model), st.SentenceTransformerTrainingArguments(**SETTINGS)
    st.SentenceTransformerTrainer(model, arguments, loss=loss, **splits(rows)).train()


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    found = load_digits()
    return torch.tensor(found.images[:, None] / 16).float(), torch.tensor(found.target)


def augmented(images: torch.Tensor) -> torch.Tensor:
    """A crop, much brightness and contrast, solarising, noise and erasing."""
    top, left = torch.randint(5, (2,)).tolist()
    images = F.interpolate(images, 20)[..., top : top + 16, left : left + 16]
    brightness, contrast, chance = torch.rand(3, len(images), 1, 1, 1)
    images = ((0.4 + 1.2 * brightness) * (0.3 + (0.4 + 1.2 * contrast) * (images - 0.3))).clamp(0, 1)
    images = torch.where((chance < 0.2) & (images > 0.5), 1 - images, images) + 0.05 * torch.randn_like(images)
    return images.index_fill(2, torch.arange(top, top + 5), 0)


def augmented_classifier() -> None:
    from transformers import ResNetConfig, ResNetForImageClassification

    (x, y), mixing = digits(), torch.distributions.Beta(1.0, 1.0)
    model = ResNetForImageClassification(
        ResNetConfig(num_channels=1, embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model.train()
        for images, labels in DataLoader(TensorDataset(x[:640], y[:640]), 16, shuffle=True):
            images, share = (augmented(images) - 0.3) / 0.38, mixing.sample()
            scores = model(share * images + (1 - share) * images.flip(0)).logits
            optimizer.zero_grad()
            (share * F.cross_entropy(scores, labels) + (1 - share) * F.cross_entropy(scores, labels.flip(0))).backward()
            optimizer.step()
        with torch.no_grad():
            for images, labels in DataLoader(TensorDataset(x[-96:], y[-96:]), 16):
                F.cross_entropy(model.eval()((F.interpolate(images, 24) - 0.3) / 0.38).logits, labels)


def gan() -> None:
    generator = nn.Sequential(
        nn.ConvTranspose2d(8, 16, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.ConvTranspose2d(16, 1, 5), nn.Tanh()
    )
    critic = nn.Sequential(nn.Conv2d(1, 16, 5), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4), nn.Sigmoid(), nn.Flatten(0))
    generating, judging = (torch.optim.Adam(each.parameters(), 2e-4) for each in (generator, critic))
    loader, fixed = DataLoader(TensorDataset(2 * digits()[0] - 1), 32, shuffle=True), torch.randn(64, 8, 1, 1)
    for _ in range(2):
        for (real,) in loader:
            fake, ones = generator(torch.randn(len(real), 8, 1, 1)), torch.ones(len(real))
            critic.zero_grad()
            F.binary_cross_entropy(critic(real), ones).backward()
            F.binary_cross_entropy(critic(fake.detach()), 0 * ones).backward()
            judging.step()
            generator.zero_grad()
            F.binary_cross_entropy(critic(fake), ones).backward()
            generating.step()
        with torch.no_grad():
            generator(fixed)


def agent(name: str, environment: str, steps: int, **settings: Any) -> None:
    import stable_baselines3

    getattr(stable_baselines3, name)("MlpPolicy", environment, seed=0, **settings).learn(steps)


def keras_classifier() -> None:
    import keras

    x, y = (each.numpy() for each in digits())
    layers = [
        keras.layers.Flatten(),
        keras.layers.Dense(32, "relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=2, validation_split=0.2, verbose=0)


CASES: dict[str, Callable[[], None]] = {
    "sft-text": partial(sft, "text", gradient_accumulation_steps=2),
    "sft-packing": partial(sft, "text", packing=True, max_length=64),
    "sft-wrapped": partial(sft, "text", packing=True, packing_strategy="wrapped", max_length=64),
    "sft-answers-only": partial(sft, "answers", pad="<end>", lora=True),
    "sft-chat": partial(sft, "chat", loss_type="nll", gradient_accumulation_steps=4),
    "dpo": dpo,
    "bert-masked": partial(bert, "masked"),
    "bert-tagging": partial(bert, "tagging"),
    "bert-classifier": partial(bert, "classes"),
    "t5": partial(sequence_to_sequence, "t5"),
    "bart-autoencoder": partial(sequence_to_sequence, "bart"),
    "sentence-transformers": sentence_embeddings,
    "augmented-classifier": augmented_classifier,
    "gan": gan,
    "ppo": partial(agent, "PPO", "CartPole-v1", 1024, n_steps=256),
    "dqn": partial(agent, "DQN", "CartPole-v1", 800),
    "sac": partial(agent, "SAC", "Pendulum-v1", 200),
    "keras": keras_classifier,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    names, quiet = [name for name in CASES if any(fnmatch(name, each) for each in options.patterns)], 0
    warnings.simplefilter("ignore")
    os.environ["KERAS_BACKEND"] = "torch"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names:
            torch.manual_seed(0)
            with contextlib.redirect_stdout(io.StringIO()), Doctor(probe=True, detectors=RULES) as doctor:
                CASES[name]()
            report = doctor.report()
            unobserved = [each.reason for each in report.run.evidence.all(Missing)]
            quiet += (is_quiet := not report.flagged_rules and not unobserved)
            found = [f"{each.rule} ({each.severity.value}): {each.problem}" for each in report.diagnoses]
            print(
                f"{'ok   ' if is_quiet else 'WRONG'} {name}: {len(report.passed)} passed",
                *found,
                *unobserved,
                sep="; ",
                flush=True,
            )
            if options.record:
                RECORDED.mkdir(exist_ok=True)
                text = to_text(report.run.evidence)
                (RECORDED / f"{name}.json").write_text(re.sub(r'"location":"[^"]*"', '"location":""', text) + "\n")
    print(f"{quiet} of {len(names)} healthy loops were quiet")
    return quiet < len(names)


if __name__ == "__main__":
    sys.exit(main())
