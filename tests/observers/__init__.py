import pytest

pytest.register_assert_rewrite("tests.observers.loops", "tests.observers.verdicts")
