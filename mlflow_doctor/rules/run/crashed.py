import re
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.run import Run

# A pattern in "Type: message", what it means, and what to try. The first match counts.
_KNOWN = (
    (
        r"^time limit",
        "The scheduler ended the job",
        ("Resume from the last checkpoint. Ask for more time, or save and requeue before the limit.",),
    ),
    (
        r"^non-finite loss",
        "The script stopped itself",
        ("Lower the learning rate or clip the gradient, and check the last batches for NaN inputs.",),
    ),
    (
        r"^SIGKILL",
        "The process was killed, most likely for lack of memory",
        ("Look for `Out of memory` in dmesg, and lower num_workers or the batch size{batch}.",),
    ),
    (
        r"^out-of-memory kill|DefaultCPUAllocator|^MemoryError|Cannot allocate memory|"
        r"Unable to allocate|is killed by signal: Killed",
        "The machine ran out of memory",
        ("Lower num_workers or the batch size{batch}, or stream the dataset instead of loading it whole.",),
    ),
    (
        r"OutOfMemory|out of memory|ResourceExhausted|CUBLAS_STATUS_ALLOC_FAILED",
        "The GPU ran out of memory",
        (
            "Halve the batch size{batch} and double gradient accumulation, which keeps the effective batch.",
            "Turn on gradient checkpointing or bf16, and run evaluation under torch.no_grad().",
            "If it came after many steps, look for a kept tensor, such as total += loss without .item().",
        ),
    ),
    (
        r"shared memory|[Bb]us error|/torch_\w+.*No space left",
        "DataLoader workers ran out of shared memory",
        ("Start the container with --shm-size=8g or --ipc=host, or lower num_workers.",),
    ),
    (
        r"No space left|Disk quota|disk is full|PytorchStreamWriter failed",
        "The disk is full",
        ("Keep fewer checkpoints (save_total_limit, save_top_k), or write them to a larger volume.",),
    ),
    (
        r"device-side assert|Target -?\d+ is out of bounds|index out of range in self",
        "A label or token id is out of range",
        (
            "Check that labels are below the number of classes, and token ids below the embedding size.",
            "On a GPU, rerun with CUDA_LAUNCH_BLOCKING=1 to get the line at fault.",
        ),
    ),
    (
        r"^MlflowException: API request to .* failed",
        "The tracking server could not be reached",
        ("Rerun once it is back. To outlast an outage, raise MLFLOW_HTTP_REQUEST_MAX_RETRIES or log asynchronously.",),
    ),
    (
        r"NCCL|DistBackendError|DistNetworkError|Connection closed by peer",
        "Communication between ranks failed",
        ("Read the other ranks' logs: the first one to fail holds the cause. NCCL_DEBUG=INFO tells more.",),
    ),
    (
        r"on the same device|Input type \(.*\) and weight type",
        "Tensors are on different devices or of different types",
        ("Move each batch to the model's device and dtype, with .to(device).",),
    ),
    (
        r"shapes cannot be multiplied|size mismatch|must match the size of tensor|to match target batch_size",
        "Tensor shapes do not match",
        ("Print the shapes at the line below. If it came at an epoch's end, try drop_last=True.",),
    ),
    (
        r"num_samples=0|[Dd]ataset (is|was) empty|empty dataset|with 0 sample|not to be a single sample|Empty data",
        "The dataset is empty",
        (
            "Print its length after each step that drops rows: a filter by length, a split, or a pattern of files. "
            "TRL drops each row whose answer is cut off by max_length.",
        ),
    ),
    (
        r"DataLoader worker",
        "A DataLoader worker failed",
        ("Rerun with num_workers=0 to get the worker's own traceback.",),
    ),
)


@dataclass
class Crashed(Detector):
    """An uncaught exception ended the run, or its console output ends in a kill or a time limit.

    MLflow records FINISHED when a script dies outside a `with start_run()` block, so a crash can pass for a
    result. Common exceptions, such as running out of memory, come with their usual fix.

    Ctrl-C, a pruned trial, `sys.exit(0)` and a stop by `stop_on` are not crashes. A FAILED run whose
    process was not observed is only info, because MLflow records those endings as FAILED too.

    Bad:

        mlflow.start_run()
        train()  # if this raises, MLflow records FINISHED

    Mended:

        with mlflow.start_run():
            train()
    """

    rule = "crashed"
    needs = (Ending,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        ending = run.evidence[Ending]
        loss = run.series("loss")
        step = int(loss.steps[-1]) if loss else None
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

    def _crash(self, run: Run, ending: Ending, step: int | None) -> Diagnosis:
        said = f"{ending.exception}: {' '.join(ending.message.split())}".removesuffix(": ")
        loop = run.evidence.get(LoopCounts)
        has_trained = bool(run.series("loss") or run.series("eval_loss") or (loop and loop.steps))
        then = "resume from the last checkpoint" if has_trained else "start again, since no step was logged"
        meaning, advice = next(
            ((meaning, advice) for pattern, meaning, advice in _KNOWN if re.search(pattern, said)),
            ("The run crashed", (f"Mend the error at the line below, and {then}.",)),
        )
        size = run.number("per_device_train_batch_size", "batch_size", "train_batch_size", "batch")
        batch = f" from {size:.0f} to {size // 2:.0f}" if size and size >= 2 else ""
        where = ending.where or "the line that raised it"
        hidden = " MLflow may show the run as FINISHED or RUNNING all the same." * (ending.status != "FAILED")
        return self.diagnose(
            Severity.CRITICAL,
            f"{meaning} ({ending.exception})",
            step=step,
            confidence=1.0,
            explanation=f"The run ended before its work was done.{hidden}",
            evidence=[Evidence("exception", said), *[Evidence("raised at", where)] * bool(ending.where)],
            suggestions=[text.format(batch=batch).replace("the line below", where) for text in advice],
        )
