"""Where a job writes, which disk that really is, and whether the disk outlives a rented machine."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal, NamedTuple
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

_Kind = Literal["cache", "output", "working", "store", "artifacts"]


@dataclass(frozen=True)
class Destinations:
    """Where the job is known to write. Of a URI only a local path is ever kept, so no password can be."""

    output: str | None = None
    tracking_uri: str | None = None
    artifact_uri: str | None = None


class Space(NamedTuple):
    """The size of a disk, and how much of it is free, in bytes."""

    free: int
    total: int


def mounts() -> dict[str, str]:
    """Return the type of filesystem at each mount point that can be written to."""
    partitions = psutil.disk_partitions(all=True)
    return {each.mountpoint: each.fstype for each in partitions if "ro" not in each.opts.split(",")}


def find_provider(mounted: Mapping[str, str]) -> Provider | None:
    """Return the company that this machine is rented from, if it is one that we know."""
    # An SSH login lacks the container's variables, so the files that the providers leave count too.
    if os.environ.get("RUNPOD_POD_ID") or os.path.exists("/etc/rp_environment"):
        return Provider(name="RunPod", wiped_when="stopped", volume=_volume(mounted))
    if os.environ.get("VAST_CONTAINERLABEL") or os.path.exists(os.path.expanduser("~/.vast_containerlabel")):
        return Provider(name="Vast.ai", wiped_when="destroyed", volume=_volume(mounted))
    for point in mounted:
        if point.startswith("/lambda/nfs/"):
            return Provider(name="Lambda", wiped_when="destroyed", volume=point)
    return None


def _volume(mounted: Mapping[str, str]) -> str | None:
    """Return where a disk that outlives the instance is mounted."""
    disks = [point for point, kind in mounted.items() if kind not in _IN_MEMORY and point != "/"]
    for point in _USUAL_VOLUMES:
        if point in disks:
            return point
    for point in disks:
        # A container also has single files, such as /etc/hosts and the driver's libraries, mounted into it.
        top_folder = point.split("/")[1]
        if top_folder not in _SYSTEM_FOLDERS and os.path.isdir(point):
            return point
    return None


def find_places(destinations: Destinations, mounted: Mapping[str, str]) -> list[DiskPlace]:
    """Return each path that the job writes to, with the disk that holds it."""
    return [_place(kind, path, variable, mounted) for kind, path, variable in _paths(destinations)]


def _paths(destinations: Destinations) -> Iterator[tuple[_Kind, str, str | None]]:
    """Yield the kind and the path of each place, and the environment variable that moves it."""
    if destinations.output:
        yield "output", destinations.output, None
    elif os.path.exists(".") and os.stat(".").st_nlink:  # It may have been deleted.
        yield "working", ".", None
    store = local_path(destinations.tracking_uri)
    if store:
        yield "store", store, "MLFLOW_TRACKING_URI"
    artifacts = local_path(destinations.artifact_uri)
    if artifacts:
        yield "artifacts", artifacts, None
    for variable, folder in _CACHES.items():
        if os.environ.get(variable):
            yield "cache", os.path.expandvars(os.environ[variable]), variable
        else:
            yield "cache", str(hugging_face_home() / folder), "HF_HOME"


def local_path(uri: str | None) -> str | None:
    """Return the file or folder behind a store's URI, if it is on this machine."""
    if not uri or uri.startswith("databricks"):
        return None
    if uri.startswith("sqlite:///"):
        path = uri.removeprefix("sqlite:///").partition("?")[0]
        if path in ("", ":memory:"):
            return None
        return path
    if uri.startswith("file:"):
        path = unquote(urlsplit(uri).path)
        has_drive = path[2:3] == ":"  # As in /C:/runs.
        if has_drive:
            return path.lstrip("/")
        return path
    has_scheme = ":" in uri[2:].partition("/")[0]  # A drive's colon comes earlier than a scheme's.
    if has_scheme:
        return None
    return uri


def _place(kind: _Kind, path: str, variable: str | None, mounted: Mapping[str, str]) -> DiskPlace:
    real = Path(os.path.realpath(os.path.expanduser(path)))  # People link ~/.cache to their volume.
    mount = _mount_of(real, mounted)
    space = free_space(real)
    return DiskPlace(
        kind=kind,
        path=str(real),
        variable=variable,
        mount=mount,
        ephemeral=mount == real.anchor or mounted[mount] in _IN_MEMORY,
        free=space.free if space else None,
        total=space.total if space else None,
    )


def _mount_of(path: Path, mounted: Mapping[str, str]) -> str:
    for folder in (path, *path.parents):
        if str(folder) in mounted:
            return str(folder)
    return path.anchor


def free_space(path: PurePath) -> Space | None:
    """Return the space on the disk that holds a path, or will hold it."""
    for folder in (path, *path.parents):
        try:
            usage = shutil.disk_usage(folder)
        except OSError:
            reraise_if_from_signal()
            continue
        if not usage.total:  # Some network filesystems report zeros.
            return None
        return Space(free=usage.free, total=usage.total)
    return None
