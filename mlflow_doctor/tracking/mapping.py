"""Maps a scan over many runs, with a bounded number in flight: here, in threads, or on a Dask cluster."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.tracking.scan import Scanned, Scanner


def in_threads(scanner: Scanner, runs: Iterable[Any], jobs: int) -> Iterator[Scanned]:
    """Even one job runs in a thread: Ctrl-C then lets the runs in hand finish their writes."""
    pool = ThreadPoolExecutor(jobs, "mlflow-doctor-scan")
    try:
        yield from _bounded(lambda run: pool.submit(scanner.scan, run), runs, 2 * jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def on_dask(scanner: Scanner, runs: Iterable[Any], address: str) -> Iterator[Scanned]:
    """Workers need mlflow-doctor, the same plugins, and their own access to the store."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--dask needs Dask. Install it with: pip install "dask[distributed]"') from error
    try:
        cluster = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {describe(error)}") from error
    plan = {
        "scan": uuid.uuid4().hex,  # This keeps a worker from reusing an earlier scan's references.
        "tracking_uri": scanner.client.tracking_uri,
        "defaults": scanner.defaults.for_judging(),
        "options": {"overrides": scanner.overrides, "dry_run": scanner.dry_run, "force": scanner.force}
        | {"objective": scanner.objective},
    }
    with cluster:
        if not (threads := sum(cluster.nthreads().values())):
            raise InputError(f"The Dask cluster at {address} has no workers.")
        text = storage.dumps_verbatim(plan)
        yield from _bounded(lambda run: cluster.submit(_scan_there, text, run.info.run_id), runs, 4 * threads)


def _bounded(submit: Callable[[Any], Any], runs: Iterable[Any], most: int) -> Iterator[Scanned]:
    pending: deque[tuple[str, Any]] = deque()
    for run in runs:
        pending.append((run.info.run_id, submit(run)))
        if len(pending) >= most:
            yield _result(*pending.popleft())
    while pending:
        yield _result(*pending.popleft())


def _result(run_id: str, future: Any) -> Scanned:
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
