"""Maps a scan over many runs, with a bounded number in flight: here, in threads, or on a Dask cluster."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.tracking.scan import Scanned, Scanner

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

_RUNS_A_THREAD = 2
_RUNS_A_DASK_THREAD = 4
_SCHEDULER_WAIT = 10


def in_threads(scanner: Scanner, runs: Iterable[MlflowRun], jobs: int) -> Iterator[Scanned]:
    """Scan the runs in `jobs` threads, and yield the results in order.

    Even one job runs in a thread, so that Ctrl-C lets the runs in hand finish their writes.
    """
    pool = ThreadPoolExecutor(jobs, "mlflow-doctor-scan")
    try:
        yield from _bounded(lambda run: pool.submit(scanner.scan, run), runs, most=_RUNS_A_THREAD * jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def on_dask(scanner: Scanner, runs: Iterable[MlflowRun], address: str) -> Iterator[Scanned]:
    """Scan the runs on a Dask cluster, and yield the results in order.

    Workers need mlflow-doctor, the same plugins, and their own access to the store.
    """
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--dask needs Dask. Install it with: pip install "dask[distributed]"') from error
    try:
        cluster = Client(address, timeout=_SCHEDULER_WAIT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {describe(error)}") from error
    plan = _plan_of(scanner)
    with cluster:
        threads = sum(cluster.nthreads().values())
        if not threads:
            raise InputError(f"The Dask cluster at {address} has no workers.")
        plan_text = storage.dumps_verbatim(plan)
        yield from _bounded(
            lambda run: cluster.submit(_scan_there, plan_text, run.info.run_id),
            runs,
            most=_RUNS_A_DASK_THREAD * threads,
        )


def _plan_of(scanner: Scanner) -> dict[str, object]:
    """Return what a worker needs to make a scanner like this one."""
    return {
        "scan": uuid.uuid4().hex,  # This keeps a worker from reusing an earlier scan's references.
        "tracking_uri": scanner.client.tracking_uri,
        "defaults": scanner.defaults.for_judging(),
        "options": {
            "overrides": scanner.overrides,
            "dry_run": scanner.dry_run,
            "force": scanner.force,
            "objective": scanner.objective,
        },
    }


def _bounded(submit: Callable[[MlflowRun], Future[Scanned]], runs: Iterable[MlflowRun], most: int) -> Iterator[Scanned]:
    """Submit each run and yield the results in order, with no more than `most` of them pending."""
    pending: deque[tuple[str, Future[Scanned]]] = deque()
    for run in runs:
        pending.append((run.info.run_id, submit(run)))
        if len(pending) >= most:
            yield _result(*pending.popleft())
    while pending:
        yield _result(*pending.popleft())


def _result(run_id: str, future: Future[Scanned]) -> Scanned:
    try:
        return future.result()
    except Exception as error:  # A worker died, or cannot reach the store.
        return Scanned(run_id, error=describe(error))


def _scan_there(plan: str, run_id: str) -> Scanned:
    scanner = _scanner_of(plan)
    return scanner.scan(scanner.client.get_run(run_id))


@lru_cache(maxsize=1)
def _scanner_of(plan_text: str) -> Scanner:
    from mlflow_doctor.tracking.connect import connect

    plan: Mapping[str, Any] = storage.loads(plan_text, "the scan's plan")
    return Scanner(connect(plan["tracking_uri"]), Config().updated(plan["defaults"]), **plan["options"])
