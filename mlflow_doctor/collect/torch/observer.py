"""The base of everything that watches a training loop, and all that it may ask of that loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from mlflow_doctor.collect.loop.facts import FactCounter
from mlflow_doctor.collect.torch.events import Event

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from mlflow_doctor.collect.torch.losses import Kind
    from mlflow_doctor.collect.torch.records.batches import Batch, LoaderPass
    from mlflow_doctor.collect.torch.records.gradients import Gradients
    from mlflow_doctor.collect.torch.records.training import ModelRecord, OptimizerRecord, ParameterRecord
    from mlflow_doctor.core.evidence.facts import A, Question
    from mlflow_doctor.core.evidence.measurement import Measurement
    from mlflow_doctor.core.series import Series

F = TypeVar("F", bound=Callable[..., None])


class Loop(Protocol):
    """What an observer can ask of the loop, as `self.loop`. None of it may be changed."""

    # Counts

    step: int
    """The optimizer steps so far, which is also the number of the current one."""
    backwards: int
    backwards_in_step: int
    step_lengths: tuple[int, ...]
    """The backward passes in each of the latest steps. They vary where optimizers take turns, as in a GAN."""
    was_zeroed: bool
    """Whether `zero_grad` has been called since the latest backward."""
    discarded: int
    """The backward passes whose gradients were zeroed with no step between."""

    @property
    def epochs(self) -> int | None:
        """The complete passes over the training DataLoader, or None without one."""

    @property
    def is_sampled(self) -> bool:
        """Whether this step is sampled."""

    # The process

    framework: str
    """What calls backward: "trainer", "trl", "lightning" or "keras". It is empty for any other loop."""
    opened_at: float
    """When the run was last opened, in seconds since the epoch."""
    saw_compiled: bool
    """Whether any part of the loop has been seen to be compiled."""
    inside_compiled: bool
    """Whether this event comes from inside a compiled function, where many calls are not seen."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def user_line(self) -> str:
        """Return the innermost file and line on the stack that is the user's own."""

    def eval_calls(self) -> list[tuple[nn.Module, str]]:
        """Return the modules with parts that were last taken out of training mode, newest first, each with the line.

        That may have been before the run began, and may have been undone since.
        """

    # These are for the events of a backward. Where the line is not known, each returns that of the backward.

    def model_line(self) -> str:
        """Return the user's line that calls the model."""

    def loss_line(self, *kinds: Kind) -> str:
        """Return the user's line that calls one of torch's losses of these kinds, if just one line does."""

    def loader_line(self) -> str:
        """Return the user's line that created the training DataLoader."""

    # Data

    @property
    def fetching(self) -> LoaderPass | None:
        """The pass over a DataLoader that was last asked for a batch."""

    @property
    def feeding(self) -> LoaderPass | None:
        """The pass that the latest backward took its batch from."""

    @property
    def batches(self) -> list[Batch]:
        """The DataLoader's batches behind the latest backward."""

    reads_loss_late: bool
    """Whether the loss is on a device, so that `LossRead` comes after its own step."""

    def is_held_out(self, source: LoaderPass) -> bool:
        """Return whether the pass is over another dataset than the one that feeds training."""

    # Models and optimizers. They are known from the first backward on.

    gradients: Gradients

    def modules(self) -> list[nn.Module]:
        """Return the models that take part in training, without wrappers such as DDP."""

    def models(self) -> list[ModelRecord]:
        """Return the records of those models."""

    def trained_models(self) -> list[ModelRecord]:
        """Return those of the records whose model an optimizer has been seen to train."""

    def parameters(self) -> list[ParameterRecord]:
        """Return the records of the parameters that are followed, which in a very large model is not all."""

    def parameter(self, tensor: Tensor | None) -> ParameterRecord | None:
        """Return the tensor's record, or None if it is no parameter."""

    def name_of(self, parameter: Tensor | None) -> str:
        """Return the parameter's name in its model, or an empty string."""

    def names_of(self, *parameters: Tensor | None) -> list[str]:
        """Return the names of those that have one."""

    def optimizers(self) -> Sequence[OptimizerRecord]: ...

    def optimizer(self, optimizer: Optimizer) -> OptimizerRecord:
        """Return the record of an event's optimizer."""

    # Requests

    def read_later(self, tensor: Tensor, callback: Callable[[Any], None]) -> None:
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

    def count_as_training(self) -> None:
        """Have this loop stored and judged, even if it never calls backward."""


class LoopObserver:
    """Watches one run's loop. Mark methods with `@listen`, and return what they found from `measurements`.

    If a method raises, this observer is switched off for the rest of the run, and the others carry on.
    """

    measures: ClassVar[Sequence[type[Measurement] | Question[Any]]] = ()
    """Its classes of measurement and its questions. If it fails, the rules that need them are skipped."""
    loop: Loop
    """It is set before the first event."""

    def measurements(self) -> Iterable[Measurement | Series]:
        """Return all that has been found so far. It is called before each check, but never during an event."""
        return ()

    @cached_property
    def fact_counter(self) -> FactCounter:
        """The answers that have been counted. They are stored along with the measurements."""
        return FactCounter()

    def count(
        self,
        question: Question[A],
        answer: A,
        subject: str = "",
        *,
        among: int = 0,
        names: Sequence[str] = (),
        location: str = "",
        measure: float | None = None,
        step: int | None = None,
        **details: object,
    ) -> None:
        """Count one answer to a question that is asked again and again. `Fact` and `Tally` describe the arguments."""
        if step is None:
            step = self.loop.step
        is_too_new = self.fact_counter.count(
            question,
            answer,
            subject,
            step=step,
            among=among,
            names=names,
            location=location,
            measure=measure,
            details=details,
        )
        if is_too_new:
            self.loop.keep_sampling()


class Subscription(NamedTuple):
    """What `listen` was given for a method."""

    event: type[Event]
    every: int | None
    when: Callable[[Any], bool] | None


def listen(
    event: type[Event], *, every: int | None = None, when: Callable[[Any], bool] | None = None
) -> Callable[[F], F]:
    """Have a method called with each event of this class on sampled steps.

    It is also called on every `every`-th step, and on any step on which `when(observer)` is true. That test must read
    no tensor's values. It is made at each backward for `BackwardStarted`. For other events it may be made only after
    the steps on which some event was raised, so it should rest on the observer's own state.

    A sampled step may wait for the device. Any other must not, and should take microseconds.
    """
    is_event = isinstance(event, type) and issubclass(event, Event)
    if not is_event or (every is not None and every < 1):
        raise TypeError("listen takes a class from mlflow_doctor.events, and a number of steps of 1 or more")

    def mark(method: F) -> F:
        vars(method).setdefault("listens_to", []).append(Subscription(event, every, when))
        return method

    return mark
