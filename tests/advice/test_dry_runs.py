"""The advice of the rules of `check` and `diff`."""

from functools import partial
from pathlib import Path

from mlflow_doctor import Config
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.resume import RESUMED_PLAN, compare_resume
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet
from tests.advice import checked_script
from tests.advice.cases import EXAMPLE, Stage, assert_advice_works, filled, for_each
from tests.advice.stages import IMPORTS
from tests.dry_run import forking


def checked(source, request):
    path = Path("train.py").resolve()
    path.write_text(source)
    request.getfixturevalue("monkeypatch").setenv(checked_script.VARIABLE, str(path))
    return forking.checked(checked_script, "script")


def judged(found):
    return judge_measurements([found], RuleSet(Config()), "train.py").to_dict()


def compared_with_itself(source, request):
    trace = partial(forking.traced, source)
    return judged(compare_runs(trace, trace))


def compared_with_the_baseline(source, request):
    split = "heads = torch.stack(hidden.chunk(n_heads, dim=-1), dim=1)"
    baseline = filled(PROGRAM, {**PARTS, **HEADS, "example": split})
    return judged(compare_runs(partial(forking.traced, baseline), partial(forking.traced, source)))


def resumed(source, request):
    def afresh(plan):
        Path("last.pt").unlink(missing_ok=True)
        return forking.traced(source, plan)

    broken = afresh(TracePlan(detailed_steps=[], stops_at_checkpoint=True))
    return judged(compare_resume(broken, forking.traced(source, RESUMED_PLAN), afresh))


PROGRAM = """
<imports>
from torch.utils.checkpoint import checkpoint

width = 16
<settings>


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        <layers>

    <forward>


model = Model()
<optimizer>
<steps>
    <batch>
    <loss>
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    <end_of_step>
"""

PARTS = {
    "imports": IMPORTS,
    "settings": "",
    "layers": """
        self.body = nn.Linear(8, width)
        self.head = nn.Linear(width, 3)
    """,
    "forward": """
        def forward(self, x):
            return self.head(F.gelu(self.body(x)))
    """,
    "optimizer": "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)",
    "steps": "for step in range(14):",
    "batch": """
        x = torch.randn(16, 8)
        y = x[:, :3].argmax(1)
    """,
    "loss": "loss = F.cross_entropy(model(x), y)",
    "end_of_step": "",
}

SEQUENCES = {
    "batch": """
        x = torch.randn(16, 6, 8)
        y = x.mean(1)[:, :3].argmax(1)
    """,
}

NEXT_TOKENS = {
    "batch": """
        ids = torch.randint(50, (4, 13))
        x = ids[:, :-1]
        y = ids[:, 1:]
    """,
    "loss": "loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())",
}

HEADS = SEQUENCES | {
    "forward": """
        def forward(self, x):
            batch, length, _ = x.shape
            n_heads = 2
            hidden = self.body(x)
            <example>
            mixed = F.scaled_dot_product_attention(heads, heads, heads)
            return self.head(mixed.mean(2).flatten(1))
    """,
}

check = Stage(checked, PROGRAM, **PARTS)

CASES = [
    check.case("cannot-fit-one-batch", optimizer=EXAMPLE),
    check.case(
        "checkpoint-incomplete",
        layers="""
            inputs = 8
            features = 32
            <example>
            self.head = nn.Linear(features, 3)
        """,
        forward="""
            def forward(self, x):
                return self.head((x @ self.projection).tanh())
        """,
    ),
    check.case(
        "evaluation-not-repeatable",
        forward="""
            def forward(self, x):
                hidden = F.gelu(self.body(x))
                <example>
                return self.head(hidden)
        """,
    ),
    check.case(
        "future-leak",
        **NEXT_TOKENS,
        layers="""
            self.embedding = nn.Embedding(50, width)
            self.attention = nn.Linear(width, 3 * width)
            self.head = nn.Linear(width, 50)
        """,
        forward="""
            def forward(self, ids):
                hidden = self.embedding(ids)
                query, key, value = self.attention(hidden).chunk(3, dim=-1)
                <example>
                return self.head(hidden + mixed)
        """,
    ),
    check.case(
        "initial-loss-off",
        **NEXT_TOKENS,
        layers="""
            embedding = self.embedding = nn.Embedding(50, width)
            self.body = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
            head = self.head = nn.Linear(width, 50)
            <example>
        """,
        forward="""
            def forward(self, ids):
                return self.head(self.body(self.embedding(ids)))
        """,
    ),
    check.case(
        "input-ignored",
        layers="""
            self.read = nn.Linear(4, width)
            self.see = nn.Linear(8, width)
            self.head = nn.Linear(width, 3)
        """,
        forward=EXAMPLE,
        loss="loss = F.cross_entropy(model(x, torch.randn(16, 4)), y)",
    ),
    check.case(
        "padding-changes-output",
        layers="""
            self.embedding = nn.Embedding(50, width)
            self.encoder = nn.TransformerEncoderLayer(width, 2, width, batch_first=True)
            self.head = nn.Linear(width, 3)
        """,
        forward="""
            def forward(self, ids, mask):
                hidden = self.encoder(self.embedding(ids), src_key_padding_mask=mask == 0)
                <example>
                return self.head(pooled)
        """,
        batch="""
            mask = (torch.arange(12) < torch.randint(3, 13, (16, 1))).long()
            ids = torch.randint(1, 50, (16, 12)) * mask
        """,
        loss="loss = F.cross_entropy(model(ids, mask), ids[:, 0] % 3)",
    ),
    check.case(
        "precision-loss",
        optimizer="optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)",
        loss=EXAMPLE,
    ),
    check.case(
        "samples-mixed",
        **SEQUENCES,
        layers="""
            heads = 2
            <example>
            self.body = nn.Sequential(nn.Linear(8, width), encoder)
            self.head = nn.Linear(width, 3)
        """,
        forward="""
            def forward(self, x):
                return self.head(self.body(x).mean(1))
        """,
    ),
    check.case(
        "wrong-gradients",
        **NEXT_TOKENS,
        layers="""
            self.embedding = nn.Embedding(50, width).requires_grad_(False)
            self.block = nn.Sequential(nn.Linear(width, width), nn.GELU())
            self.head = nn.Linear(width, 50)
        """,
        forward="""
            def forward(self, ids):
                frozen_embedding = self.embedding
                <example>
                return self.head(hidden)
        """,
    ),
    Stage(resumed, PROGRAM, **PARTS).case(
        "resume-differs",
        is_trial=True,
        settings="import os",
        steps="""
            start = 0
            if os.path.exists("last.pt"):
                checkpoint = torch.load("last.pt")
                start = checkpoint["step"] + 1
                <example>
            for step in range(start, 14):
                torch.manual_seed(step)
        """,
        end_of_step="""
            if step == 4:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.pt")
        """,
    ),
    Stage(compared_with_itself, PROGRAM, **PARTS).case(
        "run-not-repeatable",
        is_trial=True,
        settings="""
            import os
            from types import SimpleNamespace

            args = SimpleNamespace(seed=1)
            # Two forks may begin within one second, which two new Pythons do not.
            time = SimpleNamespace(time=os.getpid)
            <example>
        """,
    ),
    Stage(compared_with_the_baseline, PROGRAM, **PARTS).case("runs-differ", is_trial=True, **HEADS),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
