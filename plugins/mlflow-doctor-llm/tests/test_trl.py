"""Real TRL trainers on a tiny model, so that a renamed metric fails here."""

import pytest
import torch
from datasets import Dataset
from mlflow_doctor_llm import doctor_detectors
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from mlflow_doctor import Doctor

WORDS = ["<pad>", "<eos>", "say", "it", "yes", "no", "good", "bad"]
QUIETLY = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
QUICKLY = {"logging_steps": 1, "per_device_train_batch_size": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=1, eos_token_id=1, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def judged(trainer):
    """The closing report, and the rules that warned at any step."""
    trainer.train()
    warned = set()
    doctor = Doctor(detectors=doctor_detectors(), on_diagnosis=lambda found: warned.add(found.rule))
    for row in trainer.state.log_history:
        doctor.log(row["step"], row)
        doctor.check()
    return doctor.report(), warned


def dpo(model, folder, **settings):
    pairs = Dataset.from_list([{"prompt": "say it", "chosen": " yes good", "rejected": " no bad"}] * 16)
    config = DPOConfig(folder, learning_rate=3e-3, warmup_steps=5, **QUIETLY, **QUICKLY, **settings)
    return judged(DPOTrainer(model, args=config, train_dataset=pairs))


def grpo(model, folder, reward, **settings):
    prompts = Dataset.from_list([{"prompt": "say it"}] * 16)
    config = GRPOConfig(folder, max_steps=55, num_generations=8, learning_rate=3e-3, **QUIETLY, **QUICKLY, **settings)
    return judged(GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=prompts))


def test_healthy_dpo(model, tmp_path):
    report, warned = dpo(model, tmp_path, max_steps=110)
    assert not warned
    assert set(report.passed) == {"dpo-stuck", "dpo-rewards-falling"}


def test_dpo_with_beta_0(model, tmp_path):
    _, warned = dpo(model, tmp_path, max_steps=30, beta=0.0)
    assert warned == {"dpo-stuck"}


def test_healthy_grpo(model, tmp_path):
    def says_yes(completions, **_):
        return [float(text.count("yes")) for text in completions]

    report, warned = grpo(model, tmp_path, says_yes, beta=0.04, max_completion_length=4)
    assert not warned
    assert {skip.rule for skip in report.skipped} == {"dpo-stuck", "dpo-rewards-falling"}


def test_grpo_whose_answers_are_cut_off_before_they_can_score(model, tmp_path):
    def is_long(completions, **_):
        return [float(len(text.split()) > 5) for text in completions]

    never_ends = {"suppress_tokens": [0, 1]}
    report, warned = grpo(model, tmp_path, is_long, max_completion_length=2, generation_kwargs=never_ends)
    assert warned == {"no-reward-variance", "completions-truncated"}
    assert [found.rule for found in report.causes] == ["completions-truncated"]
