"""Recognises the id of a run, by itself or in a link. A link is only read, and never followed."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from mlflow_doctor.core.errors import InputError

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_LINK = re.compile(r"https?://|runs:/|\S*#(/|mlflow/)", re.IGNORECASE)
_RUN_PAGE = re.compile(r"(?:^runs:/*|/runs|/evaluation-runs)/([\w-]+)")
_LIST_OF_RUNS = re.compile(r"[?&]runs=\[([^\]]*)\]")
"""The pages of a metric and of a comparison have their runs in the query."""


def is_run_id(typed: str) -> bool:
    return _RUN_ID.fullmatch(typed) is not None and not os.path.exists(typed)


def is_link(typed: str) -> bool:
    return _LINK.match(typed) is not None


def run_id_in(link: str) -> str:
    """Return the id of the run that a link shows, or raise InputError.

    MLflow's UI has its route after the `#`, as in `#/experiments/1/runs/ID/artifacts`. Databricks has it there or in
    the path, as in `/ml/experiments/1/runs/ID?o=2`.
    """
    address, _, fragment = link.partition("#")
    for route in (fragment, address):
        page = _RUN_PAGE.search(route.partition("?")[0])
        if page:
            return page[1]
    runs = _LIST_OF_RUNS.search(unquote(link))
    ids = re.findall(r"[\w-]+", runs[1]) if runs else []
    if len(ids) != 1:
        raise InputError("The link is not that of one run. Open the run in the UI, and copy the address of its page.")
    return ids[0]
