"""Everything that keeps a part of one run's record, and the record that they make together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlflow_doctor.collect.probe.autograd.inspection import Inspector
from mlflow_doctor.collect.probe.data.batches import BatchWatch
from mlflow_doctor.collect.probe.modules.bystanders import BystanderWatch
from mlflow_doctor.collect.probe.modules.cast import Cast
from mlflow_doctor.collect.probe.modules.interludes import InterludeWatch
from mlflow_doctor.collect.probe.ranks.replicas import ReplicaWatch
from mlflow_doctor.collect.probe.recording.schedule import Schedule
from mlflow_doctor.collect.probe.recording.signs import Signs
from mlflow_doctor.collect.probe.updates.calls import CallLog
from mlflow_doctor.collect.probe.updates.groups import export_groups
from mlflow_doctor.collect.probe.updates.optimizers import Optimizers
from mlflow_doctor.collect.probe.updates.steps import StepWatch
from mlflow_doctor.collect.probe.updates.waste import WasteWatch
from mlflow_doctor.core.loop import Loop

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.watch import Watch


class Observers:
    def __init__(self, watch: Watch) -> None:
        book = self.book = watch.book
        self.backwards = 0
        self.discarded = 0
        """The backward passes whose gradients were zeroed with no step between."""
        self.was_zeroed = False
        """Since the latest backward."""
        self.empty_steps = 0
        """The optimizer steps with no gradient at all, while there has been no backward."""
        self.schedule = Schedule(enabled=not watch.on_standby)
        self.cast = Cast(is_frugal=not watch.on_standby)
        self.signs = Signs(self.cast)
        self.optimizers = Optimizers()
        self.calls = CallLog(book)
        self.steps = StepWatch(book, self.cast)
        self.batches = BatchWatch(book)
        self.interludes = InterludeWatch(book, self.cast)
        self.inspector = Inspector(book, self.cast, self.batches, self.steps.gradients)
        self.waste = WasteWatch(book)
        self.bystanders = BystanderWatch()
        self.replicas = ReplicaWatch(watch)

    @property
    def has_training(self) -> bool:
        return self.backwards > 0 or self.empty_steps > 0

    def export(self, loop: Loop) -> None:
        optimizers = [each for each in self.optimizers if each.steps or each.skipped or each.wait]
        records = self.cast.parameters()
        trained = [each for each in records if each.optimizer is not None] or records
        loop["steps"], loop["backwards"] = self.book.step, self.backwards
        loop["sampled_steps"], loop["epochs"] = self.schedule.sampled_steps, self.batches.epochs
        loop["batch_size"], loop["world_size"] = self.batches.batch_size, self.replicas.world_size
        loop["devices"] = sorted({record.device for record in trained})
        loop["parameter_count"] = sum(record.size for record in records)
        loop["parameters"] = export_groups(records, optimizers)
        loop["optimizers"] = [each.export() for each in optimizers]
        loop["interludes"], loop["interlude_counts"] = self.interludes.export()
        loop["repeats"], loop["units"] = self.batches.export(), self.inspector.units.export()
        loop["series"] = self.steps.gradients.series()
        loop["first_affected"] = dict(self.steps.gradients.first_affected)
        if silence := self.replicas.silence():
            loop["blind"]["ranks"] = silence
        if any(model.is_sharded for model in self.cast.models):
            loop["blind"]["sharding"] = "the weights are sharded between ranks"
