"""The public base of everything that watches a training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from mlflow_doctor.collect.loop.events import Event

if TYPE_CHECKING:
    from mlflow_doctor.core.evidence.measurement import Measurement
    from mlflow_doctor.core.series import Series

F = TypeVar("F", bound=Callable[..., None])


class Loop(Protocol):
    """What an observer can ask of the loop, as `self.loop`."""

    step: int
    """The optimizer steps so far, which is also the number of the current one."""
    backwards: int
    backwards_in_step: int

    @property
    def epochs(self) -> int | None:
        """Complete passes over the training DataLoader; None without one."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def modules(self) -> list[Any]:
        """The models that take part in training, without wrappers such as DDP. Empty before the first backward."""

    def name_of(self, parameter: Any) -> str:
        """The parameter's name in its model, or an empty string."""

    def user_line(self) -> str:
        """The innermost file and line on the stack that is the user's own."""

    def read_later(self, tensor: Any, callback: Callable[[Any], None]) -> None:
        """Call `callback(tensor.tolist())` once a small tensor's values have arrived, without waiting for its device.

        That is at once on the CPU, and otherwise at a later backward or at the end of the run.
        """

    def trace_forward(self) -> None:
        """Raise the events of the next forward pass, unless the model is compiled. That slows it by milliseconds."""

    def request_samples(self) -> None:
        """Sample this step and the next nine, because something has changed. Requests are rationed."""

    def keep_sampling(self) -> None:
        """Sample one more step than was planned, because what is being seen is too new to judge. Also rationed."""

    def request_check(self) -> None:
        """Have the rules run soon, because there is something new to judge."""


class LoopObserver:
    """Watches one run's loop. Mark methods with `@listen`, and return what they found from `measurements`.

    If a method raises, this observer is switched off for the rest of the run, and the others carry on.
    """

    measures: ClassVar[Sequence[Any]] = ()
    """The classes of its measurements. If it fails, the rules that ask for them are skipped with the reason."""
    loop: Loop
    """Set before the first event."""

    def measurements(self) -> Iterable[Measurement | Series]:
        """All that has been found so far. Called before each check, from any thread, but never during an event."""
        return ()


def listen(event: type[Event], *, every: int | None = None) -> Callable[[F], F]:
    """Have a method called with each event of this class on sampled steps, and also on every `every`-th step.

    A sampled step may wait for the device. Any other must not, and should take microseconds.
    """
    if not (isinstance(event, type) and issubclass(event, Event)) or (every is not None and every < 1):
        raise TypeError("listen takes a class from mlflow_doctor.events, and a number of steps of 1 or more")

    def mark(method: F) -> F:
        vars(method).setdefault("listens_to", []).append((event, every))
        return method

    return mark
