"""How much memory and processor time a container or a batch job has."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _ControlFiles(NamedTuple):
    """What a version of the control groups calls things."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]
    """Lines of memory.stat. The kernel drops this cache before it refuses memory."""


# Past memory.high a process is not killed, but slowed to a crawl.
_CGROUP_V2 = _ControlFiles(
    ("memory.max", "memory.high"),
    "memory.current",
    ("inactive_file", "active_file", "slab_reclaimable"),
)
_CGROUP_V1 = _ControlFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def _groups(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of all above it, and whether each is of version 1."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = root / controller if controllers else root, Path(group.lstrip("/"))
            yield from ((top / each, bool(controllers)) for each in (own, *own.parents))


def cpu_quota(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """How many cores' worth of time this process may use. Infinite if there is no quota."""
    cores = math.inf
    for group, is_v1 in _groups("cpu", root, membership):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # No such group here, or no limit.
            quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
            cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def container_headroom(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """The least room under the limits of this process's control group or any above it."""
    room = float("inf")
    for group, is_v1 in _groups("memory", root, membership):
        files = _CGROUP_V1 if is_v1 else _CGROUP_V2
        for name in files.limits:
            with contextlib.suppress(OSError, ValueError):  # No such group here, or no limit.
                room = min(room, int((group / name).read_text()) - _held(group, files))
    return room


def free_memory() -> float:
    """This process's share, if torchrun has started several on the machine."""
    free = min(psutil.virtual_memory().available, container_headroom())
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _held(group: Path, files: _ControlFiles) -> int:
    stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    cache = sum(int(stat.get(name, 0)) for name in files.reclaimable)
    return int((group / files.usage).read_text()) - cache
