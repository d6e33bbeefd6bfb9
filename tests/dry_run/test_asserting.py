"""`assert_checks_out` on real scripts."""

import pytest

from mlflow_doctor import DoctorError, assert_checks_out

SCRIPT = """
import torch
torch.manual_seed(0)
x = torch.randn(2048, 8)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for batch in x.split(32):
    loss = torch.nn.functional.cross_entropy(model(batch), (batch[:, 0] > 0).long())
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


def test_a_finding_fails_until_the_project_accepts_it(script):
    script.write_text(SCRIPT)
    with pytest.raises(AssertionError, match="missing-zero-grad"):
        assert_checks_out("train.py", steps=12)
    script.with_name("pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nmissing-zero-grad = "critical: meant"')
    assert assert_checks_out(script, steps=12).accepted_rules == ["missing-zero-grad"]


@pytest.mark.parametrize(
    ("source", "words"), [("raise KeyError('column')", "KeyError: 'column'"), ("pass", "before any training")]
)
def test_a_script_that_crashes_or_does_not_train_fails(script, source, words):
    script.write_text(source)
    with pytest.raises(AssertionError, match=words):
        assert_checks_out([script])


@pytest.mark.parametrize("arguments", [{"command": ""}, {"command": "train.py", "fail_on": "never"}])
def test_wrong_arguments_are_not_taken_for_a_finding(arguments):
    with pytest.raises(DoctorError):
        assert_checks_out(**arguments)
