import mlflow  # noqa: F401  (Importing it puts the wrappers in place.)
import pytest

from mlflow_doctor.collect.fits.collector import FitCollector
from mlflow_doctor.core.config import Config
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from mlflow_doctor.tracking.fits import FITS

RULES = (
    "split-leakage,preprocessing-leak,preprocessing-mismatch,data-shifted,target-leak,target-mismatch,not-learning,"
    "evaluation-drops-rows"
)


@pytest.fixture
def verdict(monkeypatch, capsys):
    """Runs a script under the real wrappers, with a collector in the place of a stored run, and returns its report.

    The script may return the metrics that it would log.
    """

    def of(script, *arguments):
        fits = FitCollector()
        FITS.reset()
        monkeypatch.setattr(FITS, "active", lambda: fits)
        monkeypatch.setattr("mlflow_doctor.engine.notices._said", set())
        metrics = {name: [value] for name, value in (script(*arguments) or {}).items()}
        report = judge(make_run(metrics, evidence=fits.collect(wait=True)), RuleSet(Config(select=RULES)))
        assert "mlflow-doctor" not in capsys.readouterr().err
        return report

    yield of
    FITS.reset()
