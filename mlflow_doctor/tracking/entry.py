"""The entry point that MLflow loads while it is being imported.

An exception here would break `import mlflow`, and every import here is paid for by all of MLflow's users.
"""

import sys

from mlflow_doctor.core.signals import reraise_if_from_signal


class AttachOnImport:
    """Poses as a provider of the default experiment, and never provides one."""

    def __init__(self) -> None:
        try:
            from mlflow_doctor.tracking.attach import attach

            attach()
        except Exception as error:
            reraise_if_from_signal()
            if sys.stderr is not None:
                print(
                    f"mlflow-doctor: cannot attach to this MLflow ({type(error).__name__}: {error}), so runs are "
                    "not checked while they run. `mlflow-doctor scan` checks them afterwards.",
                    file=sys.stderr,
                )

    def in_context(self) -> bool:
        return False

    def get_experiment_id(self) -> None:
        return None
