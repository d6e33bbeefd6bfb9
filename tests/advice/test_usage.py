"""The advice of the rules about resources. The programs take their own readings, at the times of a stand-in clock."""

from mlflow_doctor import Config
from mlflow_doctor.collect.machine.usage import Samples
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules import FAMILIES
from mlflow_doctor.testing import make_run
from tests.advice.cases import assert_advice_works, execute, for_each
from tests.advice.stages import SLOW_IMAGES, script


def sampled(source, request):
    samples = Samples()
    losses = execute(source, samples=samples, clock=request.getfixturevalue("clock"))["losses"]
    run = make_run(loss=losses, evidence=[samples.evidence()], finished=False)
    return judge(run, RuleSet(Config(), FAMILIES["usage"])).to_dict()


CHECKPOINTS = """
import functools
import tempfile
from pathlib import Path

import transformers

folder = Path(tempfile.mkdtemp(dir="."))
TrainingArguments = functools.partial(
    transformers.TrainingArguments, folder, max_steps=800, report_to="none", use_cpu=True, disable_tqdm=True
)
losses = []


class Model(nn.Linear):
    def forward(self, x):
        loss = super().forward(x).square().mean()
        losses.append(loss.item())
        if len(losses) % 20 == 0:
            used = sum(path.stat().st_size for path in folder.rglob("*"))
            samples.add(len(losses), {"disk_left:/": 200_000 - used})
        return {"loss": loss}


arguments = (
    <example>
)
transformers.Trainer(Model(8, 1), arguments, train_dataset=[{"x": x} for x in torch.randn(6400, 8)]).train()
"""

KEPT_TENSORS = """
import weakref

alive = weakref.WeakSet()


class Saved:
    '''A tensor that autograd keeps for backward. These are what fills the stand-in GPU.'''

    def __init__(self, tensor):
        self.tensor = tensor.detach()
        alive.add(self)


model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
total = 0
losses = []
with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
    for step in range(60):
        loss = model(torch.randn(32, 8)).square().mean()
        <example>
        losses.append(loss.item())
        used = sum(saved.tensor.nbytes for saved in alive)
        samples.add(15 * step, {"gpu_used:0": used, "gpu_left:0": 1_000_000 - used})
"""

WAITING_GPU = f"""
{SLOW_IMAGES}
model = nn.Linear(8, 3)
losses = []
<example>
before = clock.now
for x, y in loader:
    losses.append(F.cross_entropy(model(x), y).item())
    clock.spend("forward")
    samples.add(clock.now, {{"gpu_percent:0": 100 * clock.delays["forward"] / (clock.now - before)}})
    before = clock.now
"""

CASES = [
    script(sampled, CHECKPOINTS).case("disk-filling"),
    script(sampled, WAITING_GPU).case("gpu-idle"),
    script(sampled, KEPT_TENSORS).case("memory-leak"),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
