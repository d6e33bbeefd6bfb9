import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, location_of
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.tracebacks import without_code


@dataclass(frozen=True)
class _Failure:
    """A common way to crash, what it means, and what to try."""

    pattern: str
    """It is searched for in "Type: message"."""
    meaning: str
    advice: tuple[str, ...]


# The first match counts.
_KNOWN = (
    _Failure(
        pattern=r"^time limit",
        meaning="The scheduler ended the job",
        advice=("Resume from the last checkpoint. Ask for more time, or save and requeue before the limit.",),
    ),
    _Failure(
        pattern=r"^non-finite loss",
        meaning="The script stopped itself",
        advice=("Lower the learning rate or clip the gradient, and check the last batches for NaN inputs.",),
    ),
    _Failure(
        pattern=r"^SIGKILL",
        meaning="The process was killed, most likely for lack of memory",
        advice=("Look for `Out of memory` in dmesg, and lower num_workers or the batch size{batch}.",),
    ),
    _Failure(
        pattern=r"^out-of-memory kill|DefaultCPUAllocator|^MemoryError|Cannot allocate memory|"
        r"Unable to allocate|is killed by signal: Killed",
        meaning="The machine ran out of memory",
        advice=("Lower num_workers or the batch size{batch}, or stream the dataset instead of loading it whole.",),
    ),
    _Failure(
        pattern=r"OutOfMemory|out of memory|ResourceExhausted|CUBLAS_STATUS_ALLOC_FAILED",
        meaning="The GPU ran out of memory",
        advice=(
            "Halve the batch size{batch} and double gradient accumulation, which keeps the effective batch.",
            "Turn on gradient checkpointing or bf16, and run evaluation under torch.no_grad().",
            "If it came after many steps, look for a kept tensor, such as total += loss without .item().",
        ),
    ),
    _Failure(
        pattern=r"shared memory|[Bb]us error|/torch_\w+.*No space left",
        meaning="DataLoader workers ran out of shared memory",
        advice=("Start the container with --shm-size=8g or --ipc=host, or lower num_workers.",),
    ),
    _Failure(
        pattern=r"No space left|Disk quota|disk is full|PytorchStreamWriter failed",
        meaning="The disk is full",
        advice=("Keep fewer checkpoints (save_total_limit, save_top_k), or write them to a larger volume.",),
    ),
    _Failure(
        pattern=r"device-side assert|Target -?\d+ is out of bounds|index out of range in self",
        meaning="A label or token id is out of range",
        advice=(
            "Check that labels are below the number of classes, and token ids below the embedding size.",
            "On a GPU, rerun with CUDA_LAUNCH_BLOCKING=1 to get the line at fault.",
        ),
    ),
    _Failure(
        pattern=r"^MlflowException: API request to .* failed",
        meaning="The tracking server could not be reached",
        advice=(
            "Rerun once it is back. To outlast an outage, raise MLFLOW_HTTP_REQUEST_MAX_RETRIES or log asynchronously.",
        ),
    ),
    _Failure(
        pattern=r"NCCL|DistBackendError|DistNetworkError|Connection closed by peer",
        meaning="Communication between ranks failed",
        advice=("Read the other ranks' logs: the first one to fail holds the cause. NCCL_DEBUG=INFO tells more.",),
    ),
    _Failure(
        pattern=r"on the same device|Input type \(.*\) and weight type",
        meaning="Tensors are on different devices or of different types",
        advice=("Move each batch to the model's device and dtype, with .to(device).",),
    ),
    _Failure(
        pattern=r"shapes cannot be multiplied|size mismatch|must match the size of tensor|to match target batch_size",
        meaning="Tensor shapes do not match",
        advice=("Print the shapes at the line below. If it came at an epoch's end, try drop_last=True.",),
    ),
    _Failure(
        pattern=r"num_samples=0|[Dd]ataset (is|was) empty|empty dataset|with 0 sample|"
        r"not to be a single sample|Empty data",
        meaning="The dataset is empty",
        advice=(
            "Print its length after each step that drops rows: a filter by length, a split, or a pattern of files. "
            "TRL drops each row whose answer is cut off by max_length.",
        ),
    ),
    _Failure(
        pattern=r"DataLoader worker",
        meaning="A DataLoader worker failed",
        advice=("Rerun with num_workers=0 to get the worker's own traceback.",),
    ),
)


@dataclass
class Crashed(Detector):
    """An uncaught exception ended the run, or its console output ends in a kill or a time limit.

    MLflow records FINISHED when a script dies outside a `with start_run()` block, so a crash can pass for a
    result. Common exceptions, such as running out of memory, come with their usual fix.

    Ctrl-C, a pruned trial, `sys.exit(0)` and a stop by `stop_on` are not crashes. A FAILED run whose
    process was not observed is only info, because MLflow records those endings as FAILED too.

    Python does not show exit handlers the code of `sys.exit`, so one that is not 0 counts only inside `with
    start_run()`. In console output, the traceback of a caught exception is no crash if more metrics follow it, if a
    word such as "skipping" or "retrying" stands beside it, if it was logged as a warning, or if it comes from a thread
    or from Python's own clean-up. If other text follows it, the script may have finished, so the warning says only that
    something failed.

    Bad:

        model.fc = nn.Linear(512, int(labels.max()))  # the labels count from 0

    Mended:

        model.fc = nn.Linear(512, int(labels.max()) + 1)
    """

    rule = "crashed"
    needs = (Ending,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        ending = run.evidence[Ending]
        loss = run.series("loss")
        step = None
        if loss:
            step = int(loss.steps[-1])
        if ending.how in ("ended", "unobserved") and ending.status == "FAILED":
            yield self.diagnose(
                Severity.INFO,
                "The run is marked FAILED, and no exception was recorded",
                step=step,
                confidence=0.5,
                explanation="It may have crashed, been interrupted or been pruned.",
                suggestions=["Read the end of the job's own output."],
            )
        elif ending.how == "unobserved":
            raise NotChecked(Ending.when_missing)
        elif ending.how == "crash":
            yield self._crash(run, ending, step)
        elif ending.how == "caught":
            yield replace(
                self._crash(run, ending, step),
                severity=Severity.WARNING,
                problem=f"The script caught an exception ({ending.exception}), and logged no metric after it",
                confidence=0.7,
                explanation="Either it ended there, or it went on without the work that failed.",
            )

    def _crash(self, run: Run, ending: Ending, step: int | None) -> Diagnosis:
        # The message keeps its lines, since it may hold a traceback, as that of a DataLoader's worker does.
        said = f"{ending.exception}: {without_code(ending.message).strip()}".removesuffix(": ")
        failure = _recognise(run, " ".join(said.split()))
        explanation = "The run ended before its work was done."
        if ending.status != "FAILED":
            explanation += " MLflow may show the run as FINISHED or RUNNING all the same."
        evidence = [Evidence("exception", said)]
        if ending.where:
            evidence.append(Evidence("raised at", ending.where))
        where = ending.where or "the line that raised it"
        batch = _halved_batch(run)
        return self.diagnose(
            Severity.CRITICAL,
            f"{failure.meaning} ({ending.exception})",
            step=step,
            location=location_of(ending.where),
            confidence=1.0,
            explanation=explanation,
            evidence=evidence,
            suggestions=[text.format(batch=batch).replace("the line below", where) for text in failure.advice],
        )


def _recognise(run: Run, said: str) -> _Failure:
    """Return the known failure that the exception's text matches, or else one that fits any crash."""
    for failure in _KNOWN:
        if re.search(failure.pattern, said):
            return failure
    loop = run.evidence.get(LoopCounts)
    has_trained = run.series("loss") or run.series("eval_loss") or (loop and loop.steps)
    if has_trained:
        then = "resume from the last checkpoint"
    else:
        then = "start again, since no step was logged"
    return _Failure(pattern="", meaning="The run crashed", advice=(f"Mend the error at the line below, and {then}.",))


def _halved_batch(run: Run) -> str:
    """Return words such as " from 64 to 32", or nothing if the run has no batch size that can be halved."""
    size = run.number("per_device_train_batch_size", "batch_size", "train_batch_size", "batch")
    if size and size >= 2:
        return f" from {size:.0f} to {size // 2:.0f}"
    return ""
