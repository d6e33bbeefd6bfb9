"""Fine-tune distilgpt2 with the Hugging Face Trainer. Nothing here mentions mlflow-doctor.

    python examples/trainer_finetune.py              # healthy: the doctor prints nothing
    python examples/trainer_finetune.py --lr 0.05    # ruinous: it is diagnosed while it runs

The text is Python's own language reference, which ships with the interpreter.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import mlflow
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--tokens", type=int, default=64, help="the length of each example")
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
chunks = [tokens[start : start + options.tokens] for start in range(0, len(tokens) - options.tokens, options.tokens)]
examples = [{"input_ids": chunk, "labels": chunk} for chunk in chunks]

mlflow.set_experiment("distilgpt2")
with tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        scratch,
        run_name=f"lr-{options.lr:g}",
        report_to="mlflow",
        learning_rate=options.lr,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=max(1, options.steps // 4),
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    Trainer(model, arguments, train_dataset=examples[8:], eval_dataset=examples[:8]).train()
