"""What a signal handler raises gets through each guard, and nothing else does."""

import ast
import functools
import gc
import signal
import sys
import weakref

import pytest

from mlflow_doctor import Detector, Doctor
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.engine.notices import harmless
from tests.support import ROOT


class Preempted(Exception):
    pass


def plain(number, frame):
    raise Preempted


def uninstalling(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


def deleting(number, frame):
    del number, frame
    raise Preempted


def with_anything(*arguments):
    signal.signal(arguments[-2], signal.SIG_IGN)
    raise Preempted


def decorated(function):
    @functools.wraps(function)
    def call(*arguments):
        return function(*arguments)

    return call


class Saver:
    def __call__(self, number, frame):
        del number, frame
        raise Preempted

    def stop(self, reason, number, frame):
        del number, frame
        raise Preempted(reason)


HANDLERS = {
    "plain": plain,
    "uninstalling": uninstalling,
    "deleting": deleting,
    "varargs": functools.partial(with_anything, "extra"),
    "decorated": decorated(deleting),
    "object": Saver(),
    "partial method": functools.partial(Saver().stop, "pre-empted"),
}


def send():
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("name", HANDLERS)
def test_each_kind_of_handler_is_recognised(on_signal, name):
    on_signal(HANDLERS[name])
    with pytest.raises(Preempted), harmless("outer"), ignoring(Exception):
        send()


@pytest.mark.parametrize(
    ("handler", "raised"), [(lambda *_: sys.exit(143), SystemExit), (signal.default_int_handler, KeyboardInterrupt)]
)
def test_an_exception_that_a_library_turned_into_its_own_is_raised_as_it_was(on_signal, handler, raised):
    def library():
        try:
            send()
        except BaseException as error:
            raise RuntimeError("the query was interrupted") from error

    on_signal(handler)
    with pytest.raises(raised), harmless("a query"):
        library()


def test_our_failure_is_still_contained_while_the_user_handles_a_signal(on_signal):
    def handler(number, frame):
        with harmless("inside the handler"):
            sys.exit("a plugin gave up")
        reached.append("handler")
        raise Preempted

    reached = []
    on_signal(handler)
    try:
        send()
    except Preempted:
        with harmless("inside the except block"):
            raise ValueError("ours") from None
        reached.append("except")
    assert reached == ["handler", "except"]


def test_a_plugin_that_shares_a_decorator_with_a_handler_is_still_contained(on_signal, capsys):
    on_signal(decorated(plain))
    with harmless("the decorated plugin"):
        decorated(sys.exit)(1)
    assert "the decorated plugin failed" in capsys.readouterr().err


def test_a_rule_that_a_signal_interrupts_is_not_taken_for_broken(on_signal, capsys):
    class Slow(Detector):
        rule = "slow-rule"

        def detect(self, run):
            send()
            return []

    on_signal(lambda *_: sys.exit(143))
    doctor = Doctor(detectors=[Slow])
    with pytest.raises(SystemExit, match="143"):
        doctor.check()
    on_signal(signal.SIG_IGN)
    assert doctor.report().passed == ["slow-rule"]
    assert "failed" not in capsys.readouterr().err


def test_a_contained_failure_keeps_nothing_of_the_callers_alive():
    def step(batch):
        with ignoring(Exception):
            int("not a number")

    batch = Saver()
    reference = weakref.ref(batch)
    gc.disable()
    try:
        step(batch)
        del batch
        assert reference() is None
    finally:
        gc.enable()


# What handlers raise derives from these: an alarm's TimeoutError is an OSError, and torch's SIGCHLD a RuntimeError.
WIDE = {"BaseException", "Exception", "SystemExit", "OSError", "RuntimeError", "FAILURES", "_FAILURES"}
ONLY_IN_OUR_COMMANDS_OR_THREADS = (
    "cli/",
    "collect/loop/exchange.py",
    "collect/loop/watchdog.py",
    "collect/machine/ticker.py",
    "dry_run/",
    "engine/following.py",
    "render/manual.py",
    "tracking/mapping.py",
    "tracking/scan.py",
    "tracking/scratch/",
    "tracking/watch.py",
)


def names_in(node):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def would_swallow(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith("suppress") and bool(names_in(node) & WIDE)
    if not isinstance(node, ast.ExceptHandler) or not names_in(node.type) & WIDE:
        return False
    always_raises_again = ast.unparse(node.body[-1]) == "raise"
    return not always_raises_again and "reraise_if_from_signal" not in names_in(node)


def test_each_wide_guard_that_runs_in_the_users_thread_lets_signals_through():
    package = ROOT / "mlflow_doctor"
    swallowing = []
    for path in [*package.rglob("*.py"), *ROOT.glob("plugins/*/mlflow_doctor_*/*.py")]:
        name = path.relative_to(ROOT).as_posix()
        if not name.removeprefix("mlflow_doctor/").startswith(ONLY_IN_OUR_COMMANDS_OR_THREADS):
            nodes = ast.walk(ast.parse(path.read_text()))
            swallowing += [f"{name}:{node.lineno}" for node in nodes if would_swallow(node)]
    assert not swallowing, "Call `reraise_if_from_signal` first, or use `ignoring`."
