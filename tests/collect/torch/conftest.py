from tests.collect.loop.conftest import clock  # noqa: F401
from tests.observers.conftest import samples_that_do_not_depend_on_the_clock  # noqa: F401
