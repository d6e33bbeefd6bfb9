from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.core.evidence.batches import ClassLabels
from mlflow_doctor.testing import make_run


def test_labels_that_only_the_probe_counted_are_classes():
    labels = ClassLabels(step=0, location="train.py:9", classes=10, batch_size=32, counts=[40] * 10)
    found = task(make_run(evidence=[labels]))
    assert (found.choices, found.among) == (10, "classes")


def test_a_vocabulary_is_of_tokens():
    found = task(make_run(params={"vocab_size": 5000}))
    assert (found.choices, found.among) == (5000, "tokens")
