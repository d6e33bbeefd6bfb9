"""What all machine rules share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.run import Run


@dataclass
class MachineRule(Detector):
    """A rule that judges the snapshot of the machine.

    In a sweep, a warning that has not changed is raised once, and is info on the runs after it.
    """

    needs = (Machine,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        machine = run.evidence[Machine]
        raised = {each.subject: each.run_id for each in machine.already_raised if each.rule == self.rule}
        for found in self.inspect(machine, run):
            if found.severity is Severity.WARNING and found.subject in raised:
                earlier = Evidence("sweep", f"unchanged since run {raised[found.subject]}, where it was a warning")
                found = replace(found, severity=Severity.INFO, evidence=[*found.evidence, earlier])
            yield found

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        """Yield what is wrong. A finding's `subject` must stay the same for as long as the problem does."""
        raise NotImplementedError
