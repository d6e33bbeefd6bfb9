"""Small language models, and rows of tokens for them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

from tests.observers.loops import Loop

PAD, END, WORDS, LENGTH = 0, 2, 100, 24
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def words(count):
    return torch.randint(5, WORDS - 5, (count,)).tolist()


def some(low, high):
    return int(torch.randint(low, high, ()))


def padded(ids, labels=None, pad=PAD, ignored=-100, left=False):
    ids, labels = ids[:LENGTH], (labels or ids)[:LENGTH]
    fields = {"input_ids": (ids, pad), "attention_mask": ([1] * len(ids), 0), "labels": (labels, ignored)}
    fill = LENGTH - len(ids)
    return {
        name: torch.tensor([rest] * fill + own if left else own + [rest] * fill) for name, (own, rest) in fields.items()
    }


class Llama(Loop):
    """Twelve steps of a Hugging Face causal model on padded rows. Subclass it and change one thing."""

    epochs, batch_size = 1, 8

    def row(self):
        return padded([*words(some(5, 14)), END])

    def make_data(self):
        return [self.row() for _ in range(96)], None

    def make_model(self):
        return LlamaForCausalLM(LlamaConfig(**SIZES, pad_token_id=PAD, eos_token_id=END))

    def batches(self):
        return ((batch, None) for batch in DataLoader(self.x, self.batch_size))

    def loss(self, batch, _):
        return self.model(**batch).loss

    def end_epoch(self):
        pass


class Bert(Llama):
    def make_model(self):
        return BertForMaskedLM(BertConfig(**SIZES, max_position_embeddings=128))

    def masked(self, batch):
        chosen = (torch.rand(batch["labels"].shape) < 0.15) & (batch["labels"] != -100)
        return batch["input_ids"].masked_fill(chosen, 4), batch["labels"].masked_fill(~chosen, -100)

    def loss(self, batch, _):
        ids, labels = self.masked(batch)
        return self.model(input_ids=ids, attention_mask=batch["attention_mask"], labels=labels).loss


class Decoder(nn.Module):
    def __init__(self, causal=True, dropout=0.0):
        super().__init__()
        self.tokens, self.positions, self.causal = nn.Embedding(WORDS, 16), nn.Embedding(128, 16), causal
        self.block, self.out = nn.TransformerEncoderLayer(16, 2, 16, dropout, batch_first=True), nn.Linear(16, WORDS)

    def embed(self, ids):
        return self.tokens(ids)

    def forward(self, ids, padding=None):
        mask = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool() if self.causal else None
        return self.out(self.block(self.embed(ids) + self.positions(torch.arange(ids.shape[1])), mask, padding))


class Plain(Llama):
    """A model of the user's own, on chunks of text."""

    def row(self):
        return torch.tensor(words(LENGTH + 1))

    def make_model(self):
        return Decoder()

    def split(self, chunk):
        return chunk[:, :-1], chunk[:, 1:]

    def loss(self, chunk, _):
        ids, targets = self.split(chunk)
        return F.cross_entropy(self.model(ids).flatten(0, 1), targets.flatten())
