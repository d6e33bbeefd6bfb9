"""The probe, as a run's collector."""

from __future__ import annotations

from mlflow_doctor.collect.torch.router import ROUTER, has_process_group
from mlflow_doctor.collect.torch.session import LoopSession, MakeObservers, OnFailure
from mlflow_doctor.collect.torch.waking import when_torch_is_imported
from mlflow_doctor.core import switch
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import Gathered
from mlflow_doctor.core.signals import reraise_if_from_signal

_is_installed = False


class LoopCollector(Collector):
    """The newest one that is started owns what is seen. Started again after `stop`, it carries on."""

    name = LoopCounts.kind

    def __init__(self, context: RunContext, make_observers: MakeObservers, on_failure: OnFailure) -> None:
        self._session = LoopSession(context, make_observers, on_failure)

    def start(self) -> None:
        self._session.begin()
        ROUTER.open(self._session)
        when_torch_is_imported(_install)

    def collect(self, wait: bool) -> list[Gathered]:
        if failure := ROUTER.failure or self._session.failure:
            return [Missing(LoopCounts.kind, failure)]
        return self._session.evidence(wait)

    def stop(self) -> None:
        ROUTER.close(self._session)
        self._session.end()


def wake(make_observers: MakeObservers, on_failure: OnFailure) -> None:
    """Install the hooks before any run opens, if they are wanted. It never raises, since it runs inside an import."""

    def make_standby() -> LoopSession:
        session = LoopSession(RunContext("", Config.load()), make_observers, on_failure, on_standby=True)
        session.begin()
        return session

    try:
        is_wanted = switch.is_enabled() and Config.load().probe
    except Exception:  # Bad settings are reported when a run opens.
        reraise_if_from_signal()
        is_wanted = False
    ROUTER.make_standby = make_standby if is_wanted else None
    if is_wanted:
        _install()


def _install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed, ROUTER.woke_before_ranks = True, not has_process_group()
    # With half of the hooks, the probe would miss calls and then blame the loop for not making them.
    failure: str | None = "a signal interrupted the setting up of the probe"
    try:
        from mlflow_doctor.collect.torch import hooks

        hooks.install()
        failure = None
    except Exception as error:
        reraise_if_from_signal()
        failure = f"the probe does not work with this torch: {describe(error)}"
    finally:
        ROUTER.failure = failure
