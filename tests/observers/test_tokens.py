"""Mistakes in the ids, masks and labels of language models, and what only looks like one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import (
    DebertaV2Config,
    DebertaV2ForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    SiglipTextConfig,
    SiglipTextModel,
    T5Config,
    T5ForConditionalGeneration,
)

from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.collect.torch import tokens
from mlflow_doctor.core.evidence.batches import TokenBatches
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.rules.batches import PaddingInLoss
from mlflow_doctor.testing import assert_fires, make_run
from tests.observers.language import END, LENGTH, PAD, SIZES, WORDS, Bert, Decoder, Llama, Plain, padded, some, words
from tests.observers.loops import watch
from tests.observers.verdicts import BACKWARD, Bugs, LookAlikes, assert_found, assert_only_info, assert_quiet

bug, healthy = Bugs(), LookAlikes()
for base in (Llama, Bert, Plain):
    healthy(base)


@bug("labels-misaligned", names="shifted twice")
class ShiftsForAModelThatShifts(Llama):
    def row(self):
        text = words(some(8, 14))
        return padded(text, [*text[1:], END])


@bug("labels-misaligned", names="shifted twice")
class ShiftsTwiceForACompiledModel(ShiftsForAModelThatShifts):
    line = BACKWARD

    def prepare(self):
        torch._dynamo.reset()
        self.model = torch.compile(self.model, backend="aot_eager")


@bug("labels-misaligned", names="shifted twice")
class ShiftsTwiceForAModelWithANameOfItsOwn(ShiftsForAModelThatShifts):
    line = BACKWARD

    def make_model(self):
        class Storyteller(GPT2LMHeadModel):
            pass

        sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2}
        return Storyteller(GPT2Config(**sizes, bos_token_id=END, eos_token_id=END))

    def prepare(self):
        self.model.loss_function = lambda logits, labels, **_: logits.square().mean()  # As a fused loss hides them.


@bug("labels-misaligned", names="not shifted")
class DoesNotShift(Plain):
    def split(self, chunk):
        return chunk, chunk


@bug("labels-misaligned", names="not shifted")
class DoesNotShiftUnderAttentionDropout(DoesNotShift):
    def make_model(self):
        return Decoder(dropout=0.1)


class Recurrent(nn.Module):
    def __init__(self, bidirectional=False):
        super().__init__()
        self.tokens, self.reader = nn.Embedding(WORDS, 16), nn.LSTM(16, 16, bidirectional=bidirectional)
        self.out = nn.Linear(32 if bidirectional else 16, WORDS)

    def forward(self, ids):
        return self.out(self.reader(self.tokens(ids))[0])


@healthy
class SequenceFirst(Plain):
    def make_model(self):
        return Recurrent()

    def split(self, chunk):
        return chunk.T[:-1], chunk.T[1:]


@bug("labels-misaligned", names="not shifted")
class DoesNotShiftSequenceFirst(SequenceFirst):
    def split(self, chunk):
        return chunk.T, chunk.T


@healthy
class BidirectionalAutoencoder(DoesNotShiftSequenceFirst):
    def make_model(self):
        return Recurrent(bidirectional=True)


@bug("labels-misaligned", names="not shifted")
class DoesNotShiftForAGru(DoesNotShiftSequenceFirst):
    def prepare(self):
        self.model.reader = nn.GRU(16, 16)
        self.optimizer = self.make_optimizer()


@healthy
class MendsAFewTokens(DoesNotShift):
    def split(self, chunk):
        return torch.where(torch.arange(chunk.numel()).view_as(chunk) % 64 == 5, 4, chunk), chunk


@healthy
class DecodesStepByStepFromTheLastState(DoesNotShiftSequenceFirst):
    def make_model(self):
        model = Recurrent()
        model.cell = nn.GRUCell(16, 16)
        return model

    def loss(self, chunk, _):
        ids, model = chunk.T[:6], self.model
        states = [model.reader(model.tokens(ids))[0][-1]]
        for previous in F.pad(ids[:-1], (0, 0, 1, 0)):
            states.append(model.cell(model.tokens(previous), states[-1]))
        return F.cross_entropy(model.out(torch.stack(states[1:])).flatten(0, 1), ids.flatten())


@healthy
class PutsAnImageBeforeTheText(DoesNotShift):
    make_model = Llama.make_model

    def loss(self, ids, _):
        inputs = torch.cat([torch.randn(len(ids), 4, 16), self.model.model.embed_tokens(ids)], 1)
        return F.cross_entropy(self.model(inputs_embeds=inputs).logits[:, 3:-1].flatten(0, 1), ids.flatten())


@bug("labels-misaligned", names="not shifted")
class WritesItsLossOut(DoesNotShift):
    line = BACKWARD

    def loss(self, ids, _):
        return -self.model(ids).log_softmax(-1).gather(-1, ids[..., None]).mean()


@healthy
class HasOnlyHeadsForLaterTokens(Plain):
    def loss(self, chunk, _):
        scores = self.model(chunk[:, :-3]).flatten(0, 1)
        second, third = chunk[:, 2:-1].flatten(), chunk[:, 3:].flatten()
        return F.cross_entropy(scores, second) + F.cross_entropy(scores.flip(1), third)


@healthy
class Autoencoder(DoesNotShift):
    def make_model(self):
        return Decoder(causal=False)


class StartsWithItsOwnToken(Decoder):
    def embed(self, ids):
        return F.pad(self.tokens(ids)[:, :-1], (0, 0, 1, 0))


@healthy
class ShiftsInside(DoesNotShift):
    def make_model(self):
        return StartsWithItsOwnToken()


@healthy
class HasASecondHeadForTheTokenAfterNext(Plain):
    def loss(self, chunk, _):
        scores = self.model(chunk[:, :-2]).flatten(0, 1)
        return F.cross_entropy(scores.flip(1), chunk[:, 2:].flatten()) + F.cross_entropy(
            scores, chunk[:, 1:-1].flatten()
        )


@bug("padding-in-loss", names="are padding, token 0")
class CopiesPaddedInputs(Llama):
    def row(self):
        return padded([*words(some(5, 14)), END], ignored=PAD)


class GeneratesItsPadding(Plain):
    def row(self):
        return padded([*words(some(5, 14)), END])["input_ids"]


@bug("padding-in-loss", names="token 0")
class HasNoIgnoreIndex(GeneratesItsPadding):
    def prepare(self):
        self.model.tokens.padding_idx = PAD


@healthy
class IgnoresThePad(HasNoIgnoreIndex):
    def loss(self, chunk, _):
        return F.cross_entropy(self.model(chunk)[:, :-1].transpose(1, 2), chunk[:, 1:], ignore_index=PAD)


@healthy
class MasksTheLossAfterwards(HasNoIgnoreIndex):
    def loss(self, chunk, _):
        losses = F.cross_entropy(self.model(chunk[:, :-1]).transpose(1, 2), chunk[:, 1:], reduction="none")
        return losses[chunk[:, 1:] != PAD].mean()


@healthy
class PixelsEndInBlack(Plain):
    def row(self):
        return padded([0, 0, 0, *words(some(4, 8)), 0, *words(4)])["input_ids"]


@healthy
class Translates(Llama):
    ignored = -100

    def make_model(self):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return T5ForConditionalGeneration(
            T5Config(vocab_size=WORDS, decoder_start_token_id=PAD, eos_token_id=END, **sizes)
        )

    def row(self):
        return super().row() | {"labels": padded([*words(some(5, 14)), END], ignored=self.ignored)["labels"]}


@bug("padding-in-loss")
class TranslatesIntoPadding(Translates):
    ignored = PAD


@bug("labels-misaligned", names="not shifted")
class GivesTheDecoderItsLabels(Translates):
    def loss(self, batch, _):
        labels = batch.pop("labels")[:, :16].contiguous()
        return self.model(**batch, labels=labels, decoder_input_ids=labels.clamp(min=PAD)).loss


@healthy
class PadsWithTheEndTokenAndLearnsOne(Llama):
    def row(self):
        return padded([*words(some(5, 14)), END], pad=END)


@bug("end-token-not-learned", names="end token, 2")
class MasksEveryEndToken(Llama):
    def row(self):
        text = words(some(5, 14))
        return padded([*text, 3, END], [*text, 3, -100], pad=END)


@bug("end-token-not-learned")
class OnlyPadsWithTheEndToken(Llama):
    def row(self):
        return padded(words(some(5, 14)), pad=END)


@bug("end-token-not-learned")
class MasksTheEndTokensOfPackedTexts(Llama):
    def row(self):
        ids = [*words(some(5, 14)), END, *words(LENGTH)]
        return padded(ids, [-100 if each == END else each for each in ids])


@healthy
class AnswersWithOneToken(Llama):
    def row(self):
        prompt, answer = words(some(5, 14)), words(1)
        return padded(prompt + answer, [-100] * len(prompt) + answer, pad=END)


@healthy
class EndsItsTurnWithItsOwnToken(Llama):
    def row(self):
        return padded([*words(some(5, 14)), WORDS - 1, 3], pad=END)


@healthy
class ChunksWithNoEndToken(Llama):
    def row(self):
        return padded(words(LENGTH))


@healthy
class LongPromptsAndShortAnswers(Llama):
    prompts, answers = (14, 20), (1, 3)

    def row(self):
        prompt, answer = words(some(*self.prompts)), [*words(some(*self.answers)), END]
        return padded(prompt + answer, [-100] * len(prompt) + answer)


@bug("labels-mostly-ignored", names="length of 24 tokens")
class PromptsFillTheLength(LongPromptsAndShortAnswers):
    prompts = 14, 44


@bug("labels-mostly-ignored")
class AnswersAreCutOff(LongPromptsAndShortAnswers):
    prompts, answers = (4, 10), (8, 50)


TEMPLATE = [5, 6, 7, 8, 9, END, 10]


@bug("labels-mostly-ignored", names="lost the end")
class CutsEachChatBeforeItsAnswer(Llama):
    def row(self):
        return padded([*TEMPLATE, *words(20), END, 11, *words(5), END])


@healthy
class KeepsEachChatWhole(Llama):
    def row(self):
        return padded([*TEMPLATE, *words(some(3, 9)), END, 11, *words(5), END])


@healthy
class PacksChatsAndCutsTheLast(Llama):
    def row(self):
        return padded([token for _ in range(3) for token in (*TEMPLATE, *words(some(2, 6)), END)][:LENGTH])


@healthy
class SingleRowsWithTwoKindsOfEnd(Llama):
    batch_size = 1

    def make_data(self):
        return [self.row(END if number % 4 == 0 else WORDS - 1, 20 - number) for number in range(12)], None

    def row(self, end, length):
        ids = torch.tensor([*words(length + 8), end])
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < 4, -100)}


@bug("missing-attention-mask", names="padded on the right")
class BertIsGivenNoMask(Bert):
    def loss(self, batch, _):
        ids, labels = self.masked(batch)
        return self.model(ids, labels=labels).loss


@healthy
class CausalModelPaddedOnTheRightIsGivenNoMask(Llama):
    def loss(self, batch, _):
        return self.model(input_ids=batch["input_ids"], labels=batch["labels"]).loss


@bug("missing-attention-mask", names="padded on the left")
class CausalModelPaddedOnTheLeftIsGivenNoMask(CausalModelPaddedOnTheRightIsGivenNoMask):
    def row(self):
        return padded([*words(some(5, 14)), END], left=True)


@healthy
class PaddedOnTheLeftWithAMask(CausalModelPaddedOnTheLeftIsGivenNoMask):
    loss = Llama.loss


@bug("missing-attention-mask")
class EncoderIsGivenNoMask(GeneratesItsPadding):
    def train_step(self, ids, _):
        return super().train_step(ids[:, : LENGTH - self.step % 3], _)  # Each batch has a length of its own.

    def make_model(self):
        return Decoder(causal=False)

    def loss(self, ids, _):
        return F.cross_entropy(self.model(ids, self.padding(ids))[:, 0], ids[:, 1] % 3)

    def padding(self, ids):
        return None


@healthy
class EncoderBuildsItsMask(EncoderIsGivenNoMask):
    def padding(self, ids):
        return ids == PAD


@bug("missing-attention-mask")
class EncoderWithAClassTokenIsGivenNoMask(EncoderIsGivenNoMask):
    def loss(self, ids, _):
        hidden = self.model.block(
            F.pad(self.model.tokens(ids) + self.model.positions.weight[: ids.shape[1]], (0, 0, 1, 0))
        )
        return F.cross_entropy(self.model.out(hidden[:, 0]), ids[:, 1] % 3)


@bug("missing-attention-mask")
class SequenceFirstEncoderIsGivenNoMask(EncoderIsGivenNoMask):
    def loss(self, ids, _):
        hidden = self.model.tokens(ids.T).transpose(0, 1) + self.model.positions.weight[: ids.shape[1]]
        return F.cross_entropy(self.model.out(self.model.block(hidden)[:, 0]), ids[:, 1] % 3)


@healthy
class MasksAfterTheSoftmax(EncoderIsGivenNoMask):
    def make_model(self):
        return nn.Sequential(nn.Embedding(WORDS, 16), nn.Linear(16, 3))

    def loss(self, ids, _):
        hidden = self.model[0](ids)
        weights = (hidden @ hidden.mT / 16).softmax(-1) * (ids != PAD)[:, None]
        return F.cross_entropy(self.model[1]((weights / weights.sum(-1, keepdim=True) @ hidden)[:, 0]), ids[:, 1] % 3)


@healthy
class AttendsToOnePooledRow(EncoderIsGivenNoMask):
    batch_size = 1

    def loss(self, ids, _):
        return F.cross_entropy(self.model.out(self.model.block(self.model.embed(ids).mean(1, True))[:, 0]), ids[:, 1])

    def make_data(self):
        return [self.row() for _ in range(12)], None

    def make_optimizer(self):
        del self.model.positions
        return super().make_optimizer()


@healthy
class PaddedPositionsAttendEvenly(Bert):
    def make_model(self):
        return DebertaV2ForMaskedLM(DebertaV2Config(**SIZES))


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


def test_a_model_that_may_be_meant_to_generate_its_padding_is_info():
    assert_only_info(GeneratesItsPadding, "padding-in-loss")


def test_a_declared_pad_that_is_the_only_way_to_stop_is_info():
    class StopsByPadding(HasNoIgnoreIndex):
        def row(self):
            return padded(words(some(5, 14)))["input_ids"]

    assert_only_info(StopsByPadding, "padding-in-loss")


class EncoderAlwaysSeesTheSamePadding(EncoderIsGivenNoMask):
    train_step = Plain.train_step


class Siglip(EncoderAlwaysSeesTheSamePadding):
    def make_model(self):
        return SiglipTextModel(SiglipTextConfig(**SIZES, pad_token_id=PAD, bos_token_id=END, eos_token_id=END))

    def loss(self, ids, _):
        return F.cross_entropy(self.model(ids).pooler_output, ids[:, 1] % 3)


@pytest.mark.parametrize("loop", [EncoderAlwaysSeesTheSamePadding, Siglip])
def test_an_encoder_that_may_be_meant_to_see_its_padding_is_info(loop):
    assert_only_info(loop, "missing-attention-mask")


def test_a_model_that_sees_the_next_token_may_leak_and_a_toy_task_may_not():
    class Unmasked(Plain):
        def make_model(self):
            return Decoder(causal=False)

    assert [task(watch(loop).report.run).predicts_varied_text for loop in (Unmasked, Plain)] == [True, False]


@given(st.integers(0, 2), st.booleans(), st.booleans(), st.integers(0, 99))
def test_the_offset_is_found_in_any_layout(offset, is_sequence_first, drops_the_last, seed):
    text = np.random.default_rng(seed).integers(1000, size=(5, 14))
    ids, targets = text[:, :12], text[:, offset : offset + 12 - drops_the_last]
    ids, targets = (ids.T, targets.T) if is_sequence_first else (ids, targets)
    assert tokens.align(ids, targets.ravel()).offset == offset


@pytest.mark.parametrize("bug_comes", [0, 2], ids=["first", "last"])
def test_each_training_of_a_run_is_judged_by_itself(bug_comes):
    class LearnsItsPadding(Llama):
        def row(self):
            return padded([*words(some(5, 14)), END], ignored=PAD)

    def train(log):
        for position in range(3):
            (LearnsItsPadding if position == bug_comes else Llama)(lambda step, **metrics: None)

    watched = watch(train)
    assert watched.flagged == {"padding-in-loss"}
    assert watched.diagnosis("padding-in-loss").step == 12 * bug_comes + bool(bug_comes)


@pytest.mark.parametrize(("ignored", "flagged"), [(PAD, {"padding-in-loss"}), (-100, set())])
def test_a_second_dataset_of_one_model_is_judged_by_itself(ignored, flagged):
    class GoesOnToOtherData(Llama):
        epochs, batch_size = 2, 2

        def end_epoch(self):
            self.earlier = self.x  # A list is known by its id, which a freed one might pass on.
            self.x = [padded([*words(some(5, 14)), END], ignored=ignored) for _ in range(96)]

    assert watch(GoesOnToOtherData).flagged == flagged


def test_a_note_on_one_stage_does_not_hide_a_fault_of_the_next():
    first = TokenBatches(0, "", batches=8, labels=100, padding_labels=60, may_generate_padding=True)
    second = replace(first, step=50, may_generate_padding=False)
    assert_fires(PaddingInLoss, make_run(evidence=[LoopCounts(steps=99), second, first]), severity="warning", step=50)
