"""Small language models, on the text of Python's own help: a character GPT, TRL and sentence-transformers."""

from pydoc_data.topics import topics
from typing import Any

import mlflow
import numpy as np

from benchmarks.verdicts.cases import case

TEXT = " ".join(" ".join(topics.values()).lower().encode("ascii", "ignore").decode().split())
LETTERS = sorted(set(TEXT))
TOKENS = np.array([LETTERS.index(letter) for letter in TEXT])
WORDS = 50


@case("gpt-healthy")
@case("gpt-no-causal-mask", "target-leak", is_causal=False)
@case("gpt-100-times-its-rate", "not-learning", "lr-too-high", rate=0.5)
@case("gpt-too-fast-beside-reference", "not-learning", "lr-too-high", "worse-than-reference", rate=0.09, reference={})
def gpt(seed: int, rate: float = 5e-3, is_causal: bool = True) -> None:
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.places = nn.Embedding(len(LETTERS), 48), nn.Embedding(32, 48)
            self.block = nn.TransformerEncoderLayer(48, 2, 96, 0, "gelu", batch_first=True)
            self.head = nn.Linear(48, len(LETTERS))

        def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            mask = nn.Transformer.generate_square_subsequent_mask(32) if is_causal else None
            logits = self.head(self.block(self.tokens(inputs) + self.places.weight, mask))
            return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def batch(text: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.randint(len(text) - 33, (rows, 1)) + torch.arange(32)
        return text[places], text[places + 1]

    torch.manual_seed(seed)
    model, (train, held_out) = Model(), torch.tensor(TOKENS).tensor_split([len(TOKENS) * 9 // 10])
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    mlflow.log_params({"learning_rate": rate, "vocab_size": len(LETTERS), "block_size": 32, "batch_size": 24})
    for step in range(501):
        loss = model(*batch(train, 24))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            mlflow.log_metric("train/loss", loss.item(), step)
        if step % 50 == 0:
            with torch.no_grad():
                mlflow.log_metric("val/loss", model.eval()(*batch(held_out, 256)).item(), step)
            model.train()


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def llama(seed: int, spread: float = 0.02) -> Any:
    """Saved and loaded again, so that it passes for a pretrained model."""
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, pad_token_id=0, eos_token_id=1, initializer_range=spread, **sizes)
    LlamaForCausalLM(config).save_pretrained("base")
    return LlamaForCausalLM.from_pretrained("base")


def arguments(seed: int, **more: Any) -> dict[str, Any]:
    logging = {"logging_steps": 5, "eval_strategy": "steps", "eval_steps": 20, "report_to": "mlflow"}
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    return {"output_dir": "out", "max_steps": 100, "learning_rate": 3e-3, "seed": seed} | logging | quiet | more


def words(numbers: Any) -> str:
    return " ".join(f"w{number}" for number in numbers)


@case("sft-healthy")
@case("sft-lora-on-wrong-modules", "not-learning", modules=["q_proj"])
@case("sft-emptied-by-a-length-limit", "crashed", says="empty", max_length=4)
def sft(seed: int, modules: list[str] | None = None, max_length: int = 32) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    random = np.random.default_rng(seed)
    rows = 3 + (random.integers(WORDS, size=(900, 1)) + random.integers(1, 3, (900, 20)).cumsum(1)) % (WORDS - 3)
    data = Dataset.from_list([{"prompt": words(row[:6]) + " ", "completion": words(row[6:])} for row in rows])
    SFTTrainer(
        llama(seed, spread=0.15),
        SFTConfig(**arguments(seed), max_length=max_length, gradient_checkpointing=False),
        train_dataset=data.select(range(840)),
        eval_dataset=data.select(range(840, 900)),
        processing_class=tokenizer(),
        peft_config=modules and LoraConfig(r=1, lora_alpha=1, target_modules=modules),
    ).train()


@case("dpo-healthy")
@case("dpo-swapped-in-training", "split-mismatch", says="chosen", swapped=True)
def dpo(seed: int, swapped: bool = False) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    random = np.random.default_rng(seed)

    def pairs(count: int, swap: bool) -> Dataset:
        spans = {"prompt": (3, WORDS), "chosen": (3, 30), "rejected": (20, WORDS)}
        rows = {name: [words(random.integers(*span, 6)) + " " for _ in range(count)] for name, span in spans.items()}
        return Dataset.from_dict(rows | ({"chosen": rows["rejected"], "rejected": rows["chosen"]} if swap else {}))

    DPOTrainer(
        llama(seed),
        llama(seed),
        DPOConfig(**arguments(seed), gradient_checkpointing=False),
        train_dataset=pairs(800, swapped),
        eval_dataset=pairs(48, False),
        processing_class=tokenizer(),
    ).train()


@case("contrastive-healthy")
@case("contrastive-pairs-shifted", "not-learning", shift=1)
def contrastive(seed: int, shift: int = 0) -> None:
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, losses
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from transformers import BertConfig, BertModel, set_seed

    set_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=WORDS, **sizes)).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = SentenceTransformer("encoder", device="cpu")
    rows = np.random.default_rng(seed).integers(3, WORDS, (2400, 10))
    data = {"anchor": [*map(words, rows[:, :7])], "positive": [*map(words, np.roll(rows, shift, 0)[:, 3:])]}
    options = Arguments(**arguments(seed, eval_strategy="no", per_device_train_batch_size=16, max_steps=150))
    loss = losses.MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, options, Dataset.from_dict(data), loss=loss).train()
