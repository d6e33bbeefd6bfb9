"""Inference, checking and the file, on facts that are written out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.analysis.invariants import file
from mlflow_doctor.analysis.invariants.check import check
from mlflow_doctor.analysis.invariants.infer import ReferenceFacts, as_facts, infer
from mlflow_doctor.analysis.invariants.kinds import ANY, KINDS
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.facts import Fact, Tally

SAMPLE = Path(__file__).with_name("invariants-v1.json")


def fact(kind, subject="", among=0, since=0, low=1.0, **counts):
    tallies = {value: Tally(count, since, count, since, low=low, high=low) for value, count in counts.items()}
    return Fact(kind, subject, tallies, among)


def learned(*runs):
    return infer(ReferenceFacts([f"run {name}"], facts) for name, facts in zip("XYZ", runs, strict=False))


def violations(invariants, *facts):
    return check(invariants, facts, finished=True)[0]


def test_a_violation_says_what_held_where_and_what_happens_here():
    (found,) = violations(learned([fact("clip", before=24)]), fact("clip", never=10))
    assert found.sentence == (
        "gradients were clipped before the optimizer stepped on each of 24 observed steps in run X; "
        "here they are not clipped, from the start"
    )
    (found,) = violations(learned([fact("clip", before=24)]), fact("clip", since=70, before=20, never=5))
    assert found.step == 70 and found.sentence.endswith("from step 70")


def test_what_is_thinly_supported_mixed_or_disputed_is_dropped():
    assert not learned([fact("clip", before=2)])
    assert not learned([fact("clip", before=20, never=1)])
    assert not learned([fact("clip", before=20)], [fact("clip", never=20)])
    assert not learned([fact("clip", never=20)])  # adding clipping harms nobody
    (pooled,) = learned([fact("clip", before=2)], [fact("clip", before=2)], [])
    assert (pooled.observed, pooled.references) == (4, ["run X", "run Y"])


def test_an_invariant_applies_only_under_its_precondition():
    invariants = learned([fact("frozen_count", "h.*.weight", 4, **{"2": 9})])
    assert check(invariants, [fact("frozen_count", "h.*.weight", 8, **{"4": 9})], True) == ([], 0)
    (found,) = violations(invariants, fact("frozen_count", "h.*.weight", 4, **{"3": 9}))
    assert "when there are 4 of them" in found.sentence


def test_a_passing_lapse_is_no_violation():
    assert not violations(learned([fact("clip", before=24)]), fact("clip", before=30, never=2))


def test_harmless_changes_are_allowed_in_one_direction_only():
    for kind, safe, risky in (("device", "cpu", "cuda"), ("compute_dtype", "float32", "bfloat16")):
        assert not violations(learned([fact(kind, **{safe: 9})]), fact(kind, **{risky: 9}))
        assert violations(learned([fact(kind, **{risky: 9})]), fact(kind, **{safe: 9}))


def test_a_range_has_slack():
    invariants = learned([fact("input_scale", measured=9, low=0.5)], [fact("input_scale", measured=9, low=1.0)])
    outcomes = [bool(violations(invariants, fact("input_scale", measured=9, low=size))) for size in (0.004, 0.2, 6, 90)]
    assert outcomes == [True, False, False, True]


def test_a_limit_is_learned_only_if_it_was_reached():
    assert not learned([fact("trace_limit", "f: x", under=9)])
    assert violations(learned([fact("trace_limit", "f: x", under=8, reached=1)]), fact("trace_limit", "f: x", over=1))


@st.composite
def runs(draw):
    facts = []
    for name in draw(st.sets(st.sampled_from(sorted(KINDS)), max_size=6)):
        answers = sorted({*KINDS[name].held, *KINDS[name].broken, *KINDS[name].neutral} - {ANY} or {"a", "b"})
        counts = draw(st.dictionaries(st.sampled_from(answers), st.integers(1, 30), min_size=1, max_size=2))
        facts.append(fact(name, draw(st.sampled_from(["", '{odd} "name"'])), **counts))
    return facts


@given(st.lists(runs(), min_size=1, max_size=3))
def test_no_reference_breaks_its_own_invariants_and_the_file_loses_nothing(references):
    invariants = learned(*references)
    for facts in references:
        assert not violations(invariants, *facts)
    read = file.from_text(file.to_text(invariants, ["id"]), "file")
    assert read == invariants == infer(map(as_facts, read))


@given(runs(), runs())
def test_any_violation_can_be_put_into_words(reference, facts):
    assert all("; here " in each.sentence and each.cause is not None for each in violations(learned(reference), *facts))


def test_a_file_of_the_first_version_is_still_read():
    invariants = file.from_text(SAMPLE.read_bytes(), "sample")
    assert [each.cause for each in violations(invariants, fact("clip", "optimizer 1", never=9))] == ["clipping"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(schema_version=99), "Upgrade"),
        (lambda data: data.pop("schema_version"), "no schema_version"),
        (lambda data: data.update(invariants=None), "no list of invariants"),
        (lambda data: data["invariants"].append(3), "is not an object"),
        (lambda data: data["invariants"][0].pop("value"), "Invariant 1 of f needs 'value'"),
        (lambda data: data["invariants"][0].update(kind="clipp"), "Did you mean 'clip'"),
        (lambda data: data["invariants"][0].update(kind="input_scale"), "'low' and 'high'"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(change, message):
    data = json.loads(SAMPLE.read_text())
    change(data)
    with pytest.raises(InputError, match=message):
        file.from_text(json.dumps(data), "f")


def test_inference_and_the_rules_need_no_torch():
    source = "import sys, mlflow_doctor.engine.references, mlflow_doctor.rules; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
