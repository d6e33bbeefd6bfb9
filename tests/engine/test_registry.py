import pytest

from mlflow_doctor import Detector, hookimpl
from mlflow_doctor.engine.registry import Registry


class Extra(Detector):
    rule = "extra"


class Wrapping:
    @hookimpl(wrapper=True)
    def doctor_detectors(self):
        offered = yield
        return [[Extra], *([rule for rule in rules if rule.rule != "plateau"] for rules in offered)]

    @hookimpl(hookwrapper=True)
    def doctor_commands(self):
        outcome = yield
        outcome.force_result([*outcome.get_result(), "wrapped"])


class Plain:
    @hookimpl
    def doctor_commands(self):
        return "plain"


def test_wrappers_run():
    registry = Registry()
    for plugin in (Wrapping(), Plain()):
        registry.add(plugin, "a plugin")
    assert ("extra" in registry.rules, "plateau" in registry.rules) == (True, False)
    assert (registry.rules["non-finite"].origin, registry.call("doctor_commands")) == ("built-in", ["plain", "wrapped"])


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_wrapper_that_fails_costs_no_other_plugin_its_result(fails_first):
    class Failing:
        @hookimpl(wrapper=True)
        def doctor_commands(self):
            if not fails_first:
                yield
            raise SystemExit

    registry = Registry()
    for plugin in (Failing(), Plain()):
        registry.add(plugin, "a plugin")
    assert registry.call("doctor_commands") == ["plain"]
