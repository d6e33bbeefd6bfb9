import pytest

pytest.register_assert_rewrite("tests.probe.loops", "tests.probe.verdicts")
