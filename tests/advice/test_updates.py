"""The advice of the rules about gradients, precision and checkpoints."""

from pathlib import Path

from tests.advice.cases import EXAMPLE, Stage, assert_advice_works, execute, for_each
from tests.advice.stages import CLASSES, IMPORTS, TOKENIZER, classifier, loop, watched

trainer = Stage(
    watched,
    """
    <imports>
    <tokenizer>
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False))

        <example>


    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (64, 12))]
    arguments = TrainingArguments(
        max_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    Trainer(Wrapper(), arguments, train_dataset=rows).train()
    """,
    imports=IMPORTS,
    tokenizer=TOKENIZER,
)

LARGE_ACTIVATIONS = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.stem(x) * 1.5**step
        return self.head(F.layer_norm(hidden, (16,)))


model = Model()
"""

RESUME = """
import os

scheduler = StepLR(optimizer, step_size=1, gamma=0.5)
if os.path.exists("last.pt"):
    checkpoint = torch.load("last.pt")
    step = checkpoint["step"]
    <example>
for epoch in range(2):
    train_one_epoch()
    scheduler.step()
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, "last.pt")
"""


def resumed(source, request):
    """Run the program afresh, and then watch it go on from its checkpoint."""
    Path("last.pt").unlink(missing_ok=True)
    execute(source, log=lambda step, **metrics: None)
    return watched(source, request)


CASES = [
    trainer.case("accumulation-not-averaged"),
    classifier.case(
        "clipping-misplaced",
        optimizer="""
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            scaler = torch.amp.GradScaler(device)
        """,
        update="""
            optimizer.zero_grad()
            <example>
            scaler.update()
        """,
    ),
    classifier.case(
        "graph-retained",
        data="""
            dataset = TensorDataset(*rows(640))
            total = 0
        """,
        loss="""
            global total
            loss = criterion(model(x), y)
            <example>
        """,
    ),
    classifier.case(
        "precision-overflow",
        data="dataset = TensorDataset(*rows(1280))",
        model=LARGE_ACTIVATIONS,
        loss=EXAMPLE,
        training="train_one_epoch()",
    ),
    classifier.case(
        "softmax-wrong-dimension",
        loss="""
            logits = model(x)
            <example>
        """,
    ),
    loop(resumed, CLASSES).case("state-not-restored", training=RESUME),
    classifier.case(
        "weights-not-loaded",
        model="""
            torch.save(nn.DataParallel(nn.Linear(8, 3)).state_dict(), "ddp.pt")
            model = nn.Linear(8, 3)
            <example>
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
