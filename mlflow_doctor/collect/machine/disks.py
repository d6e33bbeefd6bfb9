"""Where a job writes, which disk that really is, and whether the disk outlives a rented machine."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil

from mlflow_doctor.collect.machine.software import hugging_face_home
from mlflow_doctor.core.evidence.machine import DiskPlace, Provider
from mlflow_doctor.core.signals import reraise_if_from_signal

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_USUAL_VOLUMES = ("/workspace", "/runpod-volume", "/data")
_SYSTEM_FOLDERS = (
    "proc",
    "sys",
    "dev",
    "etc",
    "usr",
    "run",
    "var",
    "lib",
    "lib64",
    "bin",
    "sbin",
    "boot",
    "snap",
    "tmp",
)
_CACHES = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


@dataclass(frozen=True)
class Destinations:
    """Where the job is known to write. Of a URI only a local path is ever kept, so no password can be."""

    output: str | None = None
    tracking_uri: str | None = None
    artifact_uri: str | None = None


def mounts() -> dict[str, str]:
    """The type of filesystem at each mount point that can be written to."""
    return {
        each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True) if "ro" not in each.opts.split(",")
    }


def find_provider(mounted: Mapping[str, str]) -> Provider | None:
    # An SSH login lacks the container's variables, so the files that the providers leave count too.
    if os.environ.get("RUNPOD_POD_ID") or os.path.exists("/etc/rp_environment"):
        return Provider(name="RunPod", wiped_when="stopped", volume=_volume(mounted))
    if os.environ.get("VAST_CONTAINERLABEL") or os.path.exists(os.path.expanduser("~/.vast_containerlabel")):
        return Provider(name="Vast.ai", wiped_when="destroyed", volume=_volume(mounted))
    if volume := next((point for point in mounted if point.startswith("/lambda/nfs/")), None):
        return Provider(name="Lambda", wiped_when="destroyed", volume=volume)
    return None


def _volume(mounted: Mapping[str, str]) -> str | None:
    disks = [point for point, kind in mounted.items() if kind not in _IN_MEMORY and point != "/"]
    usual = [point for point in _USUAL_VOLUMES if point in disks]
    # A container also has single files, such as /etc/hosts and the driver's libraries, mounted into it.
    others = (point for point in disks if point.split("/")[1] not in _SYSTEM_FOLDERS and os.path.isdir(point))
    return usual[0] if usual else next(others, None)


def find_places(destinations: Destinations, mounted: Mapping[str, str]) -> list[DiskPlace]:
    return [_place(kind, path, variable, mounted) for kind, path, variable in _paths(destinations)]


def _paths(destinations: Destinations) -> Iterator[tuple[str, str, str | None]]:
    if destinations.output:
        yield "output", destinations.output, None
    elif os.path.exists(".") and os.stat(".").st_nlink:  # it may have been deleted
        yield "working", ".", None
    if path := local_path(destinations.tracking_uri):
        yield "store", path, "MLFLOW_TRACKING_URI"
    if path := local_path(destinations.artifact_uri):
        yield "artifacts", path, None
    for variable, folder in _CACHES.items():
        if os.environ.get(variable):
            yield "cache", os.path.expandvars(os.environ[variable]), variable
        else:
            yield "cache", str(hugging_face_home() / folder), "HF_HOME"


def local_path(uri: str | None) -> str | None:
    """The file or folder behind a store's URI, if it is on this machine."""
    if not uri or uri.startswith("databricks"):
        return None
    if uri.startswith("sqlite:///"):
        path = uri.removeprefix("sqlite:///").partition("?")[0]
        return None if path in ("", ":memory:") else path
    if uri.startswith("file:"):
        path = unquote(urlsplit(uri).path)
        return path.lstrip("/") if path[2:3] == ":" else path  # /C:/runs
    return None if ":" in uri[2:].partition("/")[0] else uri


def _place(kind: Any, path: str, variable: str | None, mounted: Mapping[str, str]) -> DiskPlace:
    real = Path(os.path.realpath(os.path.expanduser(path)))  # people link ~/.cache to their volume
    mount = next((str(each) for each in (real, *real.parents) if str(each) in mounted), real.anchor)
    space = free_space(real)
    return DiskPlace(
        kind=kind,
        path=str(real),
        variable=variable,
        mount=mount,
        ephemeral=mount == real.anchor or mounted[mount] in _IN_MEMORY,
        free=space[0] if space else None,
        total=space[1] if space else None,
    )


def free_space(path: PurePath) -> tuple[int, int] | None:
    """The free and total bytes of the disk that holds a path, or will hold it."""
    for folder in (path, *path.parents):
        try:
            usage = shutil.disk_usage(folder)
        except OSError:
            reraise_if_from_signal()
            continue
        return (usage.free, usage.total) if usage.total else None  # some network filesystems report zeros
    return None
