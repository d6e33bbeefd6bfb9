"""The stages that several families share."""

import mlflow

from mlflow_doctor import Doctor
from mlflow_doctor.rules import FAMILIES
from tests.advice.cases import Stage, execute
from tests.support import stored_json

IMPORTS = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cpu"
"""

MACHINE_RULES = ",".join(rule.rule for rule in FAMILIES["machine"])
"""A real run ignores these, since they would judge the machine that runs the tests."""


def watched(source, request, config=None, **names):
    """Run the program under the probe, and judge it by every rule."""
    with Doctor(config, probe=True) as doctor:
        doctor.set_auto_print(False)
        variables = execute(source, log=doctor.log, **names)
    variables.clear()  # Left to the garbage collector, a loader would wait 5 s for each of its workers.
    return doctor.report().to_dict()


def tracked(source, request, **names):
    """Run the program in an MLflow run, and return the report that is stored with it."""
    client = request.getfixturevalue("client")
    request.getfixturevalue("monkeypatch").setenv("MLFLOW_DOCTOR_IGNORE", MACHINE_RULES)
    with mlflow.start_run() as run:
        execute(source, mlflow=mlflow, log=lambda step, **metrics: None, **names)
    return stored_json(client, run.info.run_id)


def script(judge, program):
    """Return a stage for a program that only one case uses."""
    return Stage(judge, "<imports>\n<body>", imports=IMPORTS, body=program)


_LOOP = """
<imports>
epochs = 3
step = 0
criterion = nn.CrossEntropyLoss()


def rows(count):
    <rows>
    return x, y


<data>
val_set = TensorDataset(*rows(128))
<loader>
<val_loader>
<model>
<optimizer>


def train_step(x, y):
    global step
    <loss>
    <update>
    log(step, loss=loss.item(), lr=optimizer.param_groups[0]["lr"])
    step += 1
    return loss.item()


def train_one_epoch():
    for x, y in loader:
        train_step(x, y)


def evaluate(model, loader):
    return np.mean([criterion(model(x), y).item() for x, y in loader])


def validate():
    <validation>
    log(step, val_loss=score)
    return score


<training>
"""

CLASSES = {
    "imports": IMPORTS,
    "rows": """
        x = torch.randn(count, 8)
        y = (x[:, :3] + 0.3 * torch.randn(count, 3)).argmax(1)
    """,
    "data": "dataset = TensorDataset(*rows(640))",
    "loader": "loader = DataLoader(dataset, batch_size=32, shuffle=True)",
    "val_loader": "val_loader = DataLoader(val_set, batch_size=64)",
    "model": "model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))",
    "optimizer": "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)",
    "loss": "loss = criterion(model(x), y)",
    "update": """
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """,
    "validation": """
        model.eval()
        with torch.no_grad():
            score = evaluate(model, val_loader)
        model.train()
    """,
    "training": """
        for epoch in range(epochs):
            train_one_epoch()
            validate()
    """,
}

NUMBERS = CLASSES | {
    "rows": """
        x = torch.randn(count, 8)
        y = x[:, 0] - x[:, 1] + 0.3 * torch.randn(count)
    """,
    "model": """
        model = nn.Sequential(nn.Linear(8, 1), nn.Flatten(0))
        criterion = nn.MSELoss()
    """,
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.02)",
}


def loop(judge, parts):
    return Stage(judge, _LOOP, **parts)


classifier = loop(watched, CLASSES)
regression = loop(watched, NUMBERS)

TOKENIZER = """
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<eos>"}
vocabulary = [*special.values(), *(f"w{number}" for number in range(61))]
words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


def text(shortest, longest):
    length = int(torch.randint(shortest, longest + 1, ()))
    return " ".join(vocabulary[index] for index in torch.randint(3, 64, (length,)).tolist())
"""

language_model = Stage(
    watched,
    """
    <imports>
    <tokenizer>
    from transformers import DataCollatorForLanguageModeling, LlamaConfig, LlamaForCausalLM

    <settings>
    <model>
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for step in range(12):
        <texts>
        <batch>
        <labels>
        <loss>
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss=loss.item())
    """,
    imports=IMPORTS,
    tokenizer=TOKENIZER,
    settings="",
    model="model = LlamaForCausalLM(LlamaConfig(**sizes, pad_token_id=tokenizer.pad_token_id, eos_token_id=2))",
    texts='texts = [f"{text(3, 24)} <eos>" for _ in range(8)]',
    batch='batch = tokenizer(texts, padding=True, return_tensors="pt")',
    labels='labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)',
    loss='loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss',
)


def answers_to_prompts(shortest, longest):
    """Return the parts of a language model that learns only the answers, which follow prompts of such lengths."""
    return {
        "texts": f"""
            prompts = [text({shortest}, {longest}) for _ in range(4)]
            texts = [f"{{prompt}} {{text(4, 8)}} <eos>" for prompt in prompts]
        """,
        "labels": """
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            for row, prompt in zip(labels, prompts):
                row[: len(prompt.split())] = -100
        """,
        "loss": """
            count = (labels != -100).sum().clamp(min=1)
            output = model(batch["input_ids"], batch["attention_mask"], labels=labels, num_items_in_batch=count)
            loss = output.loss
        """,
    }


SLOW_IMAGES = """
class Images(TensorDataset):
    '''Reading takes time on the stand-in clock. A worker has its own copy of that, so it does not hold the loop up.'''

    def __getitem__(self, index):
        clock.spend("data")
        return super().__getitem__(index)


clock.delays = {"data": 4, "forward": 40}
pixels = torch.randn(20 * 64, 8)
images = Images(pixels, pixels[:, :3].argmax(1))
"""
