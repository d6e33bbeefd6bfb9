"""The `trace` setting."""

import json
import sys
import types

import numpy as np
import pytest
import torch

from mlflow_doctor import Config, RunContext
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.engine.probe import loop_collector
from tests.observers.loops import Sliced


class Base:
    def inherited(self, rows):
        return rows


class Tools(Base):
    @staticmethod
    def static(rows):
        return np.zeros((len(rows), 2))

    @classmethod
    def of_class(cls, rows):
        return {"ids": torch.zeros(len(rows)), "my private sentence": 1}

    def fails(self):
        raise KeyError("the user's own")


@pytest.fixture
def module(monkeypatch):
    module = types.ModuleType("traced")
    module.Tools, module.double = Tools, lambda x: x * 2
    monkeypatch.setitem(sys.modules, "traced", module)
    return module


def traced(names, work):
    collector = loop_collector(RunContext("", Config(trace=names)))
    collector.start()
    try:
        work()
    finally:
        collector.stop()
    return EvidenceStore(collector.collect(wait=True))


def test_each_kind_of_method_is_summarised_and_put_back_and_no_data_is_kept(module):
    def work():
        rows = ["a secret", "another secret"]
        assert Tools().inherited(rows) is rows and Tools().static(rows).shape == (2, 2) and Tools.of_class(rows)
        with pytest.raises(KeyError, match="user's own"):
            Tools().fails()

    before = dict(vars(Tools))
    loop = traced([f"traced.Tools.{name}" for name in ("inherited", "static", "of_class", "fails")], work)
    lengths = {fact.subject: set(fact.answers) for fact in loop.all(Fact) if fact.question == "trace_length"}
    assert lengths == {
        "traced.Tools.inherited: result and rows": {"equal"},
        "traced.Tools.static: result and rows": {"equal"},
        "traced.Tools.of_class: result.ids and rows": {"equal"},
    }
    assert "secret" not in json.dumps(loop.to_dict()) and "private" not in json.dumps(loop.to_dict())
    assert dict(vars(Tools)) == before


def test_a_name_that_cannot_be_traced_is_listed_and_one_defined_later_is_found(module):
    class Late(Sliced):
        def prepare(self):
            module.late = lambda x: x

        def loss(self, x, y):
            return super().loss(module.late(x), y)

    loop = traced(["traced.late", "traced.typo", "traced.Tools", "no_such_package.f"], lambda: Late(lambda *_, **__: 0))
    missing = {each.what for each in loop.all(Missing)}
    assert missing == {"trace traced.typo", "trace traced.Tools", "trace no_such_package.f"}
    assert any(fact.subject == "traced.late: result and x" for fact in loop.all(Fact))


def test_a_traced_function_does_not_break_a_compiled_graph(module):
    def work():
        assert torch.compile(lambda x: module.double(x) + 1, backend="eager", fullgraph=True)(torch.ones(1)) == 3
        module.double(torch.ones(2))

    assert Fact in traced(["traced.double"], work)


def test_many_calls_are_summarised_ever_more_rarely(module):
    loop = traced(["traced.double"], lambda: [module.double(1) for _ in range(20_000)])
    assert 64 < loop[Fact].answers["a number"].count < 500
