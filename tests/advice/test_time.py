"""The advice of the rules about where one process spends its time."""

import functools
import queue
import threading

import mlflow
import torch
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from mlflow_doctor import Doctor
from mlflow_doctor.collect.loop import activity, watchdog
from mlflow_doctor.collect.loop.frames import stack_of
from mlflow_doctor.engine.probe import PROBE
from tests.advice.cases import EXAMPLE, assert_advice_works, execute, for_each
from tests.advice.stages import CLASSES, SLOW_IMAGES, loop, tracked, watched
from tests.support import eventually

A_LONG_WAIT = 1200
"""The seconds after which a job that still waits is judged."""


def timed(source, request):
    return watched(source, request, clock=request.getfixturevalue("clock"))


def with_a_slow_store(source, request):
    monkeypatch = request.getfixturevalue("monkeypatch")
    clock = request.getfixturevalue("clock")
    clock.delays = {"forward": 1, "logging": 9}
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "false")  # The mended example sets it, and this undoes that.

    def slowly(write):
        def wait_and_write(*arguments, **options):
            if threading.current_thread() is threading.main_thread():  # The clock is that of the loop's thread.
                clock.spend("logging")
            return write(*arguments, **options)

        return wait_and_write

    with monkeypatch.context() as patch:
        for name in ("log_metric", "log_batch"):
            patch.setattr(SqlAlchemyStore, name, slowly(getattr(SqlAlchemyStore, name)))
        report = tracked(source, request, clock=clock)
        mlflow.flush_async_logging()
    return report


def compiled(source, request):
    """A model this small compiles at once, so any time that is lost counts here."""
    request.getfixturevalue("monkeypatch").setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    try:
        return watched(source, request, {"rules": {"recompiling": {"share": 0, "min_seconds": 0}}})
    finally:
        torch.compiler.reset()


class AbandonedQueue:
    """Gives ten samples. After those it waits until the test has moved the watchdog's time on by its time-out."""

    def __init__(self):
        self.samples = list(torch.randn(10, 8))
        self.timeout = None
        self.is_waiting = threading.Event()
        self.is_over = threading.Event()

    def get(self, timeout=None):
        if self.samples:
            return self.samples.pop()
        self.timeout = timeout
        self.is_waiting.set()
        self.is_over.wait()
        raise queue.Empty


def while_it_waits(source, request):
    """Judge the job at the last moment at which it still waits."""
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(watchdog.Watchdog, "start", lambda *_: None)
    monkeypatch.setattr(activity, "_counters", dict)  # This test's own work would pass for progress.
    samples = AbandonedQueue()
    trainer = threading.Thread(target=execute, args=[source], kwargs={"queue": samples, "log": lambda *_, **__: None})
    with Doctor(probe=True) as doctor:
        trainer.start()
        try:
            assert samples.is_waiting.wait(60)
            eventually(lambda: stack_of(trainer.ident)[-1].function == "wait")
            for _ in range(min(samples.timeout or A_LONG_WAIT, A_LONG_WAIT)):
                PROBE.runs[0].recorder.timing.watchdog.look(1.0)
            return doctor._live.report(finished=False, wait=False).to_dict()
        finally:
            samples.is_over.set()
            trainer.join()


COMPUTES = """
clock.spend("forward")
loss = criterion(model(x), y)
"""

CASES = [
    loop(while_it_waits, CLASSES).case(
        "hung",
        data="""
            class Stream(torch.utils.data.IterableDataset):
                queue = queue

                def __iter__(self):
                    while True:
                        <example>
                        yield sample, sample[:3].argmax()
        """,
        loader="loader = DataLoader(Stream())",
        training="""
            from queue import Empty

            try:
                train_one_epoch()
            except Empty:
                pass
        """,
    ),
    loop(timed, CLASSES).case("input-bound", data=SLOW_IMAGES, loader=EXAMPLE, loss=COMPUTES),
    loop(with_a_slow_store, CLASSES).case("logging-bound", loss=COMPUTES, training=EXAMPLE),
    loop(compiled, CLASSES).case(
        "recompiling",
        is_trial=True,
        model=f"model = nn.Linear(8, 3)\n{EXAMPLE}",
        training="""
            for length in range(2, 10):
                train_step(*rows(length))
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
