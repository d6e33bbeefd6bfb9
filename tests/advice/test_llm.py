"""The advice of the plugin for language models, under TRL's own trainers."""

from dataclasses import replace

from mlflow_doctor import Config, Doctor
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from tests.advice.cases import EXAMPLE, LLM_RULES, Stage, assert_advice_works, execute, for_each
from tests.advice.stages import IMPORTS, TOKENIZER


def trained(source, request):
    trainer = execute(source)["trainer"]
    trainer.train()
    doctor = Doctor(detectors=LLM_RULES)
    doctor.set_auto_print(False)
    for row in trainer.state.log_history:
        doctor.log(row["step"], row)
    run = doctor.report().run
    params = {name: str(value) for name, value in trainer.args.to_dict().items()}
    return judge(replace(run, params=params), RuleSet(Config(), LLM_RULES)).to_dict()


PROGRAM = """
<imports>
<tokenizer>
import functools

import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM

tokenizer.save_pretrained("model")
model = LlamaForCausalLM(LlamaConfig(**sizes, pad_token_id=0, eos_token_id=2, initializer_range=2e-4))
# The examples' rates are meant for large models. With small weights and a large gain, a step moves this one as far.
nn.init.constant_(model.model.norm.weight, 3000)
model.save_pretrained("model")

usual = dict(report_to="none", save_strategy="no", disable_tqdm=True, use_cpu=True, bf16=False, logging_steps=1)
usual |= dict(gradient_checkpointing=False, lr_scheduler_type="constant", learning_rate=1e-6)
<steps>
DPOConfig = functools.partial(trl.DPOConfig, **usual, max_steps=steps)
GRPOConfig = functools.partial(trl.GRPOConfig, **usual, max_steps=steps, max_completion_length=2)
<reward>
config = (
    <config>
)
<trainer>
"""

PARTS = {"imports": IMPORTS, "tokenizer": TOKENIZER, "steps": "steps = 40", "config": EXAMPLE}

dpo = Stage(
    trained,
    PROGRAM,
    **PARTS,
    reward="",
    trainer="""
        pairs = [{"prompt": "w0", "chosen": " " + text(40, 40), "rejected": " " + text(40, 40)} for _ in range(8)]
        trainer = trl.DPOTrainer("model", args=config, train_dataset=Dataset.from_list(pairs))
    """,
)

grpo = Stage(
    trained,
    PROGRAM,
    **PARTS,
    reward="""
        def reward(completions, **_):
            '''A judge that is all noise, so that no policy gains anything.'''
            return torch.rand(len(completions)).tolist()
    """,
    trainer="""
        prompts = Dataset.from_list([{"prompt": "w0", "answer": "even"}] * 16)
        trainer = trl.GRPOTrainer("model", reward_funcs=reward, args=config, train_dataset=prompts)
    """,
)

CASES = [
    dpo.case("dpo-stuck", is_trial=True, steps="steps = 105"),
    dpo.case("dpo-rewards-falling", is_trial=True),
    grpo.case("entropy-collapse", is_trial=True),
    grpo.case("kl-runaway", is_trial=True),
    grpo.case(
        "no-reward-variance",
        is_trial=True,
        steps="steps = 52",
        reward="""
            def final_answer(text):
                return "even" if text.endswith(tuple("02468")) else "odd"


            <example>
        """,
        config="GRPOConfig()",
    ),
    grpo.case(
        "completions-truncated",
        is_trial=True,
        steps="""
            steps = 50
            usual["generation_kwargs"] = {"min_new_tokens": 65, "sequence_bias": [[[2], 20.0]]}
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
