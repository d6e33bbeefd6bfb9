"""Where on this machine a URI of MLflow's points."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import unquote

from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import get_uri_scheme


def local_path(uri: str) -> Path | None:
    """Return the path that a file URI or a plain path names, and None for any other URI."""
    if get_uri_scheme(uri) not in ("", "file"):
        return None
    return Path(os.path.realpath(local_file_uri_to_path(uri)))


def sqlite_file(uri: str) -> Path | None:
    """Return the file of a SQLite store, and None for any other store or for a database in memory.

    SQLAlchemy is not asked, because importing it takes a second.
    """
    if get_uri_scheme(uri) != "sqlite":
        return None
    name, _, options = uri.partition(":///")[2].partition("?")
    name = name.removeprefix("file://").removeprefix("file:")
    if name in ("", ":memory:") or "mode=memory" in options:
        return None
    if not os.path.exists(name):  # SQLAlchemy 2.1 decodes the name, and earlier releases do not.
        name = unquote(name)
    return Path(os.path.realpath(name))


def with_sqlite_file(uri: str, file: Path) -> str:
    """Return the URI of a SQLite store with `file` in the place of its own."""
    from sqlalchemy.engine import make_url

    url = make_url(uri)
    name = str(file)
    if url.database.startswith("file:"):
        name = file.as_uri()
    return url.set(database=name).render_as_string()


def store_path(uri: str) -> Path | None:
    """Return the file or the folder of a local store, and None for any other store."""
    if uri in ("databricks", "databricks-uc", "uc"):
        return None
    return sqlite_file(uri) or local_path(uri)


def under(root: Path, path: Path) -> Path:
    """Return `root/a/b` for the absolute path /a/b."""
    return root / path.relative_to(path.anchor)
