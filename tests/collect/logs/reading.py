"""Writing a log and reading it back as plain values."""

import pytest

from mlflow_doctor.collect.logs import read_log
from mlflow_doctor.core.errors import InputError


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def points(log):
    return {each.name: list(zip(each.steps.tolist(), each.values.tolist(), strict=True)) for each in log.series}


def read(path, content):
    return read_log(save(path, content))


def refusal(path, content=None):
    with pytest.raises(InputError) as caught:
        read_log(path if content is None else save(path, content))
    assert "\n" not in str(caught.value)
    return str(caught.value)
