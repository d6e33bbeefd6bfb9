"""The model that is tested after training must be the trained one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import BertConfig, BertForSequenceClassification, BertModel

from tests.observers.loops import Loop, Net, watch


def with_adapter(base):
    return get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=["stem", "head"], r=2))


def reloaded(base, trained):
    model = with_adapter(base)
    set_peft_model_state_dict(model, get_peft_model_state_dict(trained))
    return model


def trained_and_tested(wrap, tests):
    """`tests` gives the model of each closing metric, from the base model and the trained one."""

    class Tested(Loop):
        epochs = 1

        def make_model(self):
            self.base = Net()
            return wrap(self.base)

        def end_epoch(self):
            super().end_epoch()
            for name, model_of in tests.items():
                model = model_of(self.base, self.model).eval()
                with torch.no_grad():
                    self.log(self.step, **{name: F.cross_entropy(model(self.x), self.y).item()})

    return watch(Tested)


@pytest.mark.parametrize(
    ("wrap", "model_of"),
    [
        (with_adapter, lambda base, trained: base),
        (with_adapter, lambda base, trained: with_adapter(base)),
        (copy.deepcopy, lambda base, trained: base),
    ],
    ids=["no adapter", "a new adapter", "a full fine-tune"],
)
def test_a_closing_test_of_the_untrained_model_is_named(wrap, model_of):
    watched = trained_and_tested(wrap, {"test_loss": model_of})
    assert watched.flagged == {"weights-not-loaded"}
    assert "before training" in watched.diagnosis("weights-not-loaded").problem


@pytest.mark.parametrize(
    "tests",
    [
        {"test_loss": reloaded},
        {"test_loss": lambda base, trained: copy.deepcopy(trained).merge_and_unload()},
        {"test_loss": lambda base, trained: trained, "base_test_loss": lambda base, trained: base},
        {"base_test_loss": lambda base, trained: base, "test_loss": lambda base, trained: trained},
    ],
    ids=["reloaded", "merged", "a baseline last", "a baseline first"],
)
def test_a_trained_model_and_a_baseline_beside_it_are_quiet(tests):
    assert not trained_and_tested(with_adapter, tests).flagged


def test_a_frozen_part_that_runs_last_is_no_untrained_copy():
    def freeze_stem(base):
        base.stem.requires_grad_(False)
        return base

    assert not trained_and_tested(freeze_stem, {"test_loss": lambda base, trained: trained.stem}).flagged


@pytest.mark.parametrize(
    ("load", "is_flagged"),
    [
        (lambda base, folder: base, True),
        (PeftModel.from_pretrained, False),
        (lambda base, folder: PeftModel.from_pretrained(base, folder).merge_and_unload(), False),
    ],
    ids=["no adapter", "reloaded", "merged"],
)
def test_a_hugging_face_model_that_is_loaded_again_with_a_new_head(load, is_flagged, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=20, **sizes)).save_pretrained(tmp_path / "base")

    def base():
        return BertForSequenceClassification.from_pretrained(tmp_path / "base")

    class Tuned(Loop):
        epochs = 1

        def make_data(self):
            tokens = torch.randint(1, 20, (320, 6))
            return tokens, tokens[:, 0] % 2

        def make_model(self):
            return get_peft_model(base(), LoraConfig(task_type="SEQ_CLS", r=2))

        def loss(self, x, y):
            return self.model(input_ids=x, labels=y).loss

        def end_epoch(self):
            self.model.save_pretrained(tmp_path / "adapter")
            tested = load(base(), tmp_path / "adapter").eval()
            with torch.no_grad():
                self.log(self.step, test_loss=tested(input_ids=self.x, labels=self.y).loss.item())

    assert ("weights-not-loaded" in watch(Tuned).flagged) == is_flagged
