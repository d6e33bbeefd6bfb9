"""The one owner of a run while it lasts: its state, its lock, its threads and its ending.

The MLflow attachment, `Doctor` and the trainers' callbacks only call its methods, each of which is safe in any thread.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.rows import Fit
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.threads import UnjoinableThread, start_thread
from mlflow_doctor.engine import stopping
from mlflow_doctor.engine.announcer import Announcer, tell_plugins
from mlflow_doctor.engine.builder import RunBuilder, Saved
from mlflow_doctor.engine.collectors import CollectorGroup, plugin_collectors
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.engine.store import RunStore
from mlflow_doctor.engine.writer import StoreWriter
from mlflow_doctor.render.console import ConsoleReporter

Listener = Callable[[Diagnosis], object]

CLOSING_SECONDS = 8.0
"""How long the end of a run waits for the store. Saving the report locally fits in the rest of ten seconds."""
LONGEST_CHECK_INTERVAL = 60.0
"""While points arrive, the run is checked at least this often, in seconds."""
_PLUGIN_SECONDS = 1.5
"""What plugins may add to the closing time."""
_PAUSE = 2.5
"""Seconds between two checks in the background, which share the interpreter with training."""
_PAUSE_AFTER_ALARM = 0.25

_last_crash: object = None


class LiveRun:
    """Records a run, checks it as it grows, announces what is new, and writes the verdict to its store.

    Until `start`, it only records: it has no thread and no collector, and writes nothing.
    With a `store` that allows threads, checks run in the background. Otherwise the caller runs `check_if_due`.
    """

    def __init__(self, rules: RuleSet, source: str = "", store: RunStore | None = None) -> None:
        self._lock = threading.RLock()  # A signal handler or a finaliser may log in the middle of our own work.
        self._checking = threading.RLock()
        self._builder = RunBuilder(rules, source)
        self._history = history = self._builder.history
        self._announcer = Announcer()
        self._collectors = CollectorGroup()
        self._listeners: Sequence[Listener] = ()
        self._prints = True
        self._show_command = store.show_command if store else ""
        """It follows the first warning that is printed, and is then emptied."""
        self._store = store
        self._writer: StoreWriter | None = None
        if store:
            self._writer = StoreWriter(store, self._read_store, lambda: history.has_points, self._take_tags)
        self._wake = wake = threading.Event()
        self._end_pause = threading.Event()
        self._ended = threading.Event()
        self._check_by = time.time() + LONGEST_CHECK_INTERVAL
        self._has_new_points = False
        self._is_started = False
        self._has_thread = False
        self._losses_logged = 0
        self._stop_reason: Diagnosis | None = None
        self._stopped_at: int | None = None
        self._caller_stops = False
        self._closing: Report | None = None
        self._stored_tags: set[str] = set()

        def request_check() -> None:  # It must not refer to `self`, which collectors would then keep alive.
            history.due = True
            wake.set()

        self._context = RunContext(source, rules.config, request_check=request_check)

    @property
    def context(self) -> RunContext:
        return self._context

    @property
    def config(self) -> Config:
        return self._builder.rules.config

    @property
    def is_started(self) -> bool:
        return self._is_started

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def has_loss_curve(self) -> bool:
        return self._losses_logged >= 2

    @property
    def stop_reason(self) -> Diagnosis | None:
        """The first announced diagnosis that matches the `stop_on` setting."""
        return self._stop_reason

    @property
    def stop_collectors(self) -> Callable[[], None]:
        """A function that does not keep this run alive, for use in a finaliser."""
        return self._collectors.stop

    def is_idle(self, collect: bool = False) -> bool:
        """Return whether nothing has happened to the run here. It may be meant for a job that runs elsewhere."""
        if collect:
            self._collect(wait=False)
        has_written = self._writer is not None and self._writer.has_written
        return not (self._history.has_points or has_written or self._has_seen_training())

    def _has_seen_training(self) -> bool:
        """Return whether this process has gathered evidence of training, such as a loop."""
        with self._lock:
            return self._builder.evidence.shows_training

    def start(self, collectors: Iterable[Collector] = ()) -> None:
        with self._lock:
            if self._is_started:
                return
            self._is_started = True
        if self._store:
            collectors = [*collectors, *self._store.collectors(self._context)]
        self._collectors.start([*collectors, *plugin_collectors(self._context)])
        registry().call("doctor_run_start", context=self._context)
        if self._writer:
            self._writer.start(self._wake.set)
        if self._store and self._store.allows_threads and threading.main_thread().is_alive():
            self._has_thread = bool(start_thread(self._keep_checking, "mlflow-doctor-check", UnjoinableThread))

    def add_collectors(self, collectors: Iterable[Collector]) -> None:
        self._collectors.start(collectors)

    def use_rules(self, rules: RuleSet) -> None:
        with self._lock:
            self._builder.rules = rules
            self._history.reconsider(rules)

    def use_listeners(self, listeners: Sequence[Listener], prints: bool) -> None:
        self._listeners = listeners
        self._prints = prints

    def describe(self, **changes: Any) -> None:
        """Set the `source`, `name` or `url` of the run."""
        with self._lock:
            self._context = replace(self._context, **changes)
            self._builder.source = self._context.source
            self._builder.name = self._context.name

    def record_step(self, step: int, values: Mapping[str, float]) -> bool:
        """Record the values of one step, and return whether a check is due."""
        history = self._history
        now = time.time()
        with self._lock:
            for name, value in values.items():
                history.append(name, step, value, now)
        return history.due or now >= self._check_by

    def record_points(self, points: Iterable[tuple[str, int, float, float]]) -> None:
        """Record points, each of which is a name, a step, a value and a time."""
        history = self._history
        with self._lock:
            for point in points:
                history.append(*point)
                if self._losses_logged < 2 and recognise(point[0], self.config.roles).role == "loss":
                    self._losses_logged += 1
                    if Ending not in self._builder.evidence:  # An earlier crash is over.
                        self._builder.evidence.put(Ending.kind, [Ending("running")])
        self._has_new_points = True
        if history.due:
            self._wake.set()
            if history.alarmed:
                self._end_pause.set()

    def record_params(self, params: Mapping[str, str], overwrite: bool = True) -> None:
        with self._lock:
            for name, value in params.items():
                if overwrite or name not in self._builder.params:
                    self._builder.params[name] = value

    def record_tags(self, tags: Mapping[str, str]) -> None:
        with self._lock:
            self._builder.tags.update(tags)

    def record_log(self, log: Log) -> None:
        with self._lock:
            self._builder.add_log(log)

    def report(self, finished: bool, wait: bool) -> Report:
        """Judge all the evidence afresh, and announce nothing. With `wait`, collectors may take a moment to finish."""
        self._collect(wait)
        return self._judge(finished)

    def _judge(self, finished: bool) -> Report:
        with self._lock:
            snapshot = self._builder.snapshot()
            self._history.schedule_next_check()
            self._check_by = time.time() + LONGEST_CHECK_INTERVAL
        report = snapshot.judge(finished)
        if self._store and self._is_started:
            report = replace(report, own_settings=report.settings)
        if self._stop_reason and self._stopped_at is not None:
            return stopping.with_stop(report, self._stop_reason, self._stopped_at)
        return report

    def check(self) -> tuple[Report, list[Diagnosis]]:
        """Judge the run so far. Return the report, and the diagnoses that this call announced."""
        with self._checking:
            self._has_new_points = False
            report = self.report(finished=False, wait=False)
            if self._is_under_other_settings(report):
                return report, []
            news = self.announce(report)
            if self._writer and not self._ended.is_set():
                self._writer.publish(report)
            return report, news

    def check_in_full(self) -> Report:
        """Judge the run so far, once the collectors have had a moment to finish, because a decision rests on it."""
        self._collect(wait=True)
        report, _ = self.check()
        return report

    def _is_under_other_settings(self, report: Report) -> bool:
        """Return whether this is a later evaluation of a run that was trained under other settings.

        It leaves the verdict to the closing report, which uses those.
        """
        earlier = self._builder.saved.report
        is_training = self._losses_logged or self._has_seen_training()
        return not is_training and earlier is not None and earlier.own_settings not in (None, report.settings)

    def check_if_due(self, urgent: bool = False) -> None:
        """Check in this thread if no other will. With `urgent`, do so anyway, since a late stop would cost steps."""
        if self._is_started and (urgent or not self._has_thread):
            with self._checking:
                if self._history.due and self._may_check:
                    self.check()

    def announce(self, report: Report) -> list[Diagnosis]:
        """Pass on the diagnoses that are new or have got worse, and return them."""
        with self._lock:
            news = self._announcer.news(report, self._builder.rules)
            self._stop_reason = self._stop_reason or stopping.stop_reason(news, self.config.stop_on)
        for found in news:
            if found.is_alarm and not _is_same_crash(found, report):
                if self._prints:
                    self._print(found)
                for listener in self._listeners:
                    with harmless("an on_diagnosis callback"):
                        listener(found)
        tell_plugins(self._context, news)
        return news

    def _print(self, found: Diagnosis) -> None:
        with self._lock:
            more = self._show_command
            self._show_command = ""
        ConsoleReporter()(found, self._context.name, more)

    def leave_stopping_to_caller(self, leave: bool) -> None:
        """Have `raise_if_stop_is_due` do nothing, while a trainer's callback stops the run cleanly."""
        self._caller_stops = leave

    def raise_if_stop_is_due(self) -> None:
        """Raise `TrainingStopped` if `stop_on` asks for it, and only once, so that clean-up code can still log."""
        if self._stop_reason and self._stopped_at is None and not self._caller_stops:
            self.record_stop()
            raise stopping.stop_error(self._stop_reason)

    def record_stop(self) -> None:
        self._collect(wait=False)
        with self._lock:
            snapshot = self._builder.snapshot()
        loss = snapshot.run(finished=False).series("loss")
        if loss:
            self._stopped_at = int(loss.steps[-1])
        else:
            self._stopped_at = -1

    def abandon(self) -> None:
        """End with no report."""
        self._end()
        if self._writer:
            self._writer.abandon()

    def close(self, ending: Ending | None = None) -> Report:
        deadline = time.monotonic() + CLOSING_SECONDS
        self.begin_closing(ending)
        return self.finish_closing(deadline)

    def begin_closing(self, ending: Ending | None) -> None:
        """Do the first half of `close`, so that several runs can share one deadline."""
        self._end()
        if ending is not None:
            with self._lock:
                self._builder.evidence.put(Ending.kind, [ending])
        if self._writer:
            self._writer.begin_closing(self._closing_report)

    def finish_closing(self, deadline: float) -> Report:
        writer = self._writer
        if writer:
            report = writer.finish_closing(deadline, self._closing_report)
        else:
            report = self._closing_report()
        self.announce(report)
        if writer:
            writer.save_locally_if_unwritten(report)
            self.describe(end_by=deadline + _PLUGIN_SECONDS)
        registry().call("doctor_run_end", context=self._context, report=report)
        self._closing = replace(report, run=None)
        return report

    def amend(self) -> None:
        """Judge a closed run again with what its collectors have found since, and store that if it is news."""
        with self._checking:
            before = self._closing
            if before is None or self._store is None:
                return
            report = self.report(finished=True, wait=False)
            if (report.verdict, report.passed) == (before.verdict, before.passed):
                return
            self._closing = replace(report, run=None)
            self.announce(report)
            writer = StoreWriter(self._store, self._read_store, lambda: True, self._take_tags)
            judge = functools.partial(self._judge, finished=True)
            writer.begin_closing(judge)
            writer.save_locally_if_unwritten(writer.finish_closing(time.monotonic() + CLOSING_SECONDS, judge))

    @property
    def _may_check(self) -> bool:
        return not self._ended.is_set() and (self._writer is None or self._writer.knows_the_past)

    def _keep_checking(self) -> None:
        while not self._ended.is_set():
            asked = self._wake.wait(max(_PAUSE, self._check_by - time.time()))
            self._wake.clear()
            self._end_pause.clear()
            if (asked or self._has_new_points) and self._may_check:
                with harmless("a check of the run"):
                    self.check()
            if not self._ended.is_set() and self._end_pause.wait(_PAUSE):
                self._ended.wait(_PAUSE_AFTER_ALARM)

    def _end(self) -> None:
        for event in (self._ended, self._wake, self._end_pause):
            event.set()
        self._collectors.stop()

    def _collect(self, wait: bool) -> None:
        found = self._collectors.collect(wait)
        with self._lock:
            self._builder.evidence.update(found)

    def _read_store(self, files: bool) -> None:
        """Take in what other processes have written: an earlier attempt, a child process, another rank."""
        assert self._store is not None and self._writer is not None
        history = self._history
        builder = self._builder
        is_first = self._writer.has_unread_past

        def is_behind(name: str, latest_step: int) -> bool:
            with self._lock:
                seen = history.last_step(name)
            return is_first or (history.wants(name) and (seen is None or seen < latest_step))

        stored = self._store.read(history.wants, is_behind, files)
        with self._lock:
            for series in stored.series:
                history.rebase(series)
            for name, summary in stored.summaries.items():
                history.adopt_summary(name, summary)
            builder.params = {**stored.params, **builder.params}
            self._take_tags(stored.tags)
            builder.evidence.put("store", stored.evidence)
            builder.saved = stored.saved
            self._announcer.inherit(stored.saved.report)
            self.describe(name=stored.name, url=stored.url)

    def _take_tags(self, stored: Mapping[str, str]) -> None:
        """Take in the tags that the store has, and drop those that were deleted there."""
        with self._lock:
            for name in self._stored_tags - stored.keys():
                self._builder.tags.pop(name, None)
            self._builder.tags.update(stored)
            self._stored_tags = set(stored)

    def _closing_report(self) -> Report:
        self._collect(wait=True)
        with self._lock:
            saved = self._builder.saved
            has_trained = self._losses_logged or Fit in self._builder.evidence
            if has_trained or not (saved.evidence or saved.lost):
                self._supersede(saved)
            else:
                self._defer_to(saved)
        return self._judge(finished=True)

    def _supersede(self, saved: Saved) -> None:
        """Let go of an earlier stop and of lost evidence, since this process has trained the run."""
        report = saved.report and replace(saved.report, stopped=None)
        self._builder.saved = replace(saved, report=report, lost=None)

    def _defer_to(self, saved: Saved) -> None:
        """Keep the evidence and the settings of the training process, in a later evaluation or in a launcher."""
        evidence = self._builder.evidence
        ending = evidence.get(Ending)
        trained = saved.evidence.get(Ending)
        evidence.update(saved.evidence)
        if ending and ending.how == "crash":
            evidence.put(Ending.kind, [ending])
        elif ending and trained and ending.status in ("FAILED", "KILLED") and ending.how != "exited":
            evidence.put(Ending.kind, [replace(trained, status=ending.status)])  # MLflow now lists the run so.
        if saved.report and saved.report.own_settings is not None:
            config = Config().updated(saved.report.own_settings)
            if self.config.accept:
                config = config.overruled({"accept": self.config.accept})
            self._builder.rules = RuleSet(config, lenient=True)


def _is_same_crash(found: Diagnosis, report: Report) -> bool:
    """Return whether this crash has been printed for another run.

    One exception may pass through a run and each of its parents, or end every run in the process.
    """
    global _last_crash
    if found.rule != "crashed" or report.run is None:
        return False
    is_repeated = _last_crash == found.evidence
    _last_crash = found.evidence
    ending = report.run.evidence.get(Ending)
    ended_process = ending is not None and ending.ended_process
    return is_repeated and (not report.run.has_training or ended_process)
