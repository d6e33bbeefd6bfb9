"""The advice of the rules about how a run ends, and about how it compares with a good one."""

import contextlib
import functools

import mlflow

from mlflow_doctor import Config, Doctor
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.references import as_evidence, reference_from
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.advice.cases import EXAMPLE, assert_advice_works, execute, filled, for_each
from tests.advice.stages import CLASSES, loop, tracked
from tests.support import stored_json


def to_its_end(source, request):
    with contextlib.suppress(IndexError):
        tracked(source, request)
    return stored_json(request.getfixturevalue("client"), mlflow.last_active_run().info.run_id)


@functools.cache
def curves_of(source):
    doctor = Doctor()
    doctor.set_auto_print(False)
    execute(source, log=doctor.log)
    return {series.name: series for series in doctor.report().run.curves}


def beside_a_good_run(source, request):
    """The good run has AdamW's defaults and another seed."""
    optimizer = "optimizer = torch.optim.AdamW(model.parameters())"
    good = filled(compared.program, compared.parts | {"optimizer": f"{optimizer}\ntorch.manual_seed(1)"})
    references = as_evidence([reference_from(make_run(curves_of(good)), "the good run")])
    return judge(make_run(curves_of(source), evidence=references), RuleSet(Config())).to_dict()


compared = loop(beside_a_good_run, CLASSES | {"data": "dataset = TensorDataset(*rows(640))\nepochs = 10"})

CASES = [
    loop(to_its_end, CLASSES).case(
        "crashed",
        model="""
            labels = dataset.tensors[1]
            model = nn.Sequential(nn.Linear(8, 512), nn.GELU())
            <example>
        """,
        training="train_one_epoch()",
    ),
    compared.case("worse-than-reference", optimizer=EXAMPLE),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
