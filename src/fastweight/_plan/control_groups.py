"""How much memory a container or a batch job has left."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple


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


def container_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The least room under the limits of this process's control group or any above it."""
    room = float("inf")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, files = (root / "memory", _CGROUP_V1) if controllers else (root, _CGROUP_V2)
        own = Path(group.lstrip("/"))
        for each, name in itertools.product((own, *own.parents), files.limits):
            with contextlib.suppress(OSError, ValueError):  # No such group here, or no limit.
                room = min(room, int((top / each / name).read_text()) - _held(top / each, files))
    return room


def _held(group: Path, files: _ControlFiles) -> int:
    stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    cache = sum(int(stat.get(name, 0)) for name in files.reclaimable)
    return int((group / files.usage).read_text()) - cache
