"""Healthy trainings of small, untrained models from transformers and peft."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
import transformers

ROWS, LENGTH, TOKENS = 8, 12, 64
SMALL = {"vocab_size": TOKENS, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 2}
ATTENTION = {**SMALL, "intermediate_size": 64, "num_attention_heads": 4}
GROUPED = {**ATTENTION, "num_key_value_heads": 2, "head_dim": 8}
IMAGES = {**ATTENTION, "image_size": 16, "patch_size": 4, "num_labels": 4}
T5 = {**SMALL, "num_attention_heads": 4, "d_kv": 8, "d_ff": 64, "decoder_start_token_id": 0}
BART = {**SMALL, "encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
Batch = dict[str, Any]


def text(side: str = "right") -> Batch:
    mask = torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (ROWS, 1))
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, TOKENS, (ROWS, LENGTH)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def masked() -> Batch:
    batch, is_hidden = text(), torch.rand(ROWS, LENGTH) < 0.3
    ids = batch["input_ids"].masked_fill(is_hidden & (batch["labels"] > 0), 1)
    return {**batch, "input_ids": ids, "labels": batch["labels"].masked_fill(~is_hidden, -100)}


def packed() -> Batch:
    ids, positions = torch.randint(3, TOKENS, (1, 4 * LENGTH)), torch.arange(4 * LENGTH)[None] % LENGTH
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def classes() -> Batch:
    return {**text(), "labels": torch.randint(2, (ROWS,))}


def pairs() -> Batch:
    return {**text(), "labels": text()["labels"]}


def images() -> Batch:
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(4, (ROWS,))}


def captions() -> Batch:
    batch = {**text(), **images(), "return_loss": True}
    return {name: value for name, value in batch.items() if name != "labels"}


def speech() -> Batch:
    return {"input_features": torch.randn(ROWS, 8, 20), "labels": text()["labels"]}


def train(kind: str, name: str, make_batch: Callable[[], Batch], settings: Batch, change: Any = None) -> None:
    model = getattr(transformers, f"AutoModel{kind}").from_config(transformers.AutoConfig.for_model(name, **settings))
    model = change(model) if change else model
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-3)
    while True:
        model(**make_batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def with_lora(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4))


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WHISPER = {**BART, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
TRAININGS = {
    "GPT-2": ("ForCausalLM", "gpt2", text, ATTENTION),
    "Llama": ("ForCausalLM", "llama", text, GROUPED),
    "Llama, padded on the left": ("ForCausalLM", "llama", partial(text, "left"), GROUPED),
    "Llama, packed": ("ForCausalLM", "llama", packed, GROUPED),
    "Llama with LoRA": ("ForCausalLM", "llama", text, GROUPED, with_lora),
    "Mixtral in bfloat16": ("ForCausalLM", "mixtral", text, GROUPED | EXPERTS, lambda model: model.bfloat16()),
    "Gemma 2": ("ForCausalLM", "gemma2", text, GROUPED),
    "BLOOM": ("ForCausalLM", "bloom", text, ATTENTION),
    "Mamba": ("ForCausalLM", "mamba", text, SMALL),
    "RWKV": ("ForCausalLM", "rwkv", text, SMALL),
    "BERT": ("ForMaskedLM", "bert", masked, ATTENTION),
    "RoBERTa": ("ForSequenceClassification", "roberta", classes, ATTENTION),
    "DeBERTa": ("ForSequenceClassification", "deberta-v2", classes, ATTENTION),
    "T5": ("ForSeq2SeqLM", "t5", pairs, T5),
    "Switch": ("ForSeq2SeqLM", "switch_transformers", pairs, {**T5, "expert_capacity": 3, "num_decoder_layers": 2}),
    "BART": ("ForSeq2SeqLM", "bart", pairs, BART),
    "Whisper": ("ForSpeechSeq2Seq", "whisper", speech, WHISPER),
    "ViT": ("ForImageClassification", "vit", images, IMAGES),
    "ResNet": (
        "ForImageClassification",
        "resnet",
        images,
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 4},
    ),
    "MobileNet": ("ForImageClassification", "mobilenet_v2", images, {"depth_multiplier": 0.1, "num_labels": 4}),
    "CLIP": ("", "clip", captions, {"text_config": ATTENTION, "vision_config": IMAGES}),
}
MISTAKES: dict[str, Any] = {}
LOOK_ALIKES = {name: (partial(train, *arguments), None, "") for name, arguments in TRAININGS.items()}
