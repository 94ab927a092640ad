"""How much more memory the process may take. Beyond a cgroup's limit it gets no error, but is killed."""

from __future__ import annotations

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Hierarchy(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat


# By the list of controllers in /proc/self/cgroup, which is empty for version 2.
_HIERARCHIES = {
    "": _Hierarchy("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    "memory": _Hierarchy(
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_RESOURCE_LIMITS = {"VmSize:": resource.RLIMIT_AS, "VmData:": resource.RLIMIT_DATA}


def _number_after(name: str, file: Path) -> int:
    words = file.read_text(errors="replace").split()
    return int(words[words.index(name) + 1])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if hierarchy := _HIERARCHIES.get(controllers):
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                yield from _free_in(root / hierarchy.mount / group, hierarchy)


def _free_in(group: Path, hierarchy: _Hierarchy) -> Iterator[int]:
    for name in hierarchy.limits:
        with suppress(OSError, ValueError):  # there is no such limit, or it is "max"
            limit = int((group / name).read_text())
            reclaimable = sum(_number_after(kind, group / "memory.stat") for kind in hierarchy.reclaimable)
            yield limit - int((group / hierarchy.usage).read_text()) + reclaimable


def _free_under_resource_limits(root: Path) -> Iterator[int]:
    for name, which in _RESOURCE_LIMITS.items():
        limit = resource.getrlimit(which)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - 1024 * _number_after(name, root / "proc/self/status")


def free_bytes(root: Path = Path("/")) -> float:
    """Under the tightest limit, or infinite."""
    free = [math.inf]
    with suppress(OSError):  # /proc is not mounted
        free += _free_under_resource_limits(root)
        free += _free_in_cgroups(root)
    return max(0, min(free))
