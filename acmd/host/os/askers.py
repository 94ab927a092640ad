"""Who asks: a client's process, the kernel or the daemon itself, and a process's command, user and Slurm job.

The unit's sandbox may not read another user's environment, so the job comes from the process's control group.
"""

from __future__ import annotations

import pwd
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path


class Process:
    """What it asks of the SA is put down to it, and its user has one share of every window and budget."""

    def __init__(self, pid: int, uid: int) -> None:
        self.pid = pid  # 0 if it is not known, as over TCP
        self.uid = uid
        self.sa_requests = 0


# Each has a share of its own, under a number that no user has.
KERNEL = Process(0, -2)
DAEMON = Process(0, -3)

# The job's directory is job_N or, from Slurm 26.05, its SLUID. Below user.slice, users name directories themselves.
_JOB = re.compile(r"^\d+:[^:\n]*:(?!/user\.slice).*?slurm.*?/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)", re.MULTILINE)
_NAMES_KEPT = 1024
_NO_USER = 2**32 - 1  # what a socket's credentials say when they are not known


@dataclass(frozen=True)
class Identity:
    """None where it is not known."""

    command: str | None
    pid: int | None = None
    parent: int | None = None
    uid: int | None = None
    user: str | None = None
    job: str | None = None


def _read(pid: int, name: str) -> str:
    """Empty if the process has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    return ""


def command_of(pid: int) -> str | None:
    return _read(pid, "comm").removesuffix("\n") or None


def glance_at(process: Process) -> Identity:
    """The part that the kernel gives without waiting. Take it while the process still waits for its reply."""
    if process is KERNEL:
        return Identity("(kernel)")
    if process is DAEMON:
        return Identity("(acmd)")
    uid = process.uid if 0 <= process.uid < _NO_USER else None
    if not process.pid:
        return Identity("(TCP)", uid=uid)
    parent = re.search(r"\nPPid:\t(\d+)", _read(process.pid, "status"))
    return Identity(command_of(process.pid), process.pid, int(parent[1]) if parent else None, uid)


def job_in(cgroups: str) -> str | None:
    match = _JOB.search(cgroups)
    return (match[1] or match[2]) if match else None


def with_job(identity: Identity) -> Identity:
    """May wait for a lock in the kernel. A short command can be gone by now, and its parent is then the witness."""
    for pid in (identity.pid, identity.parent):
        if pid and (cgroups := _read(pid, "cgroup")):
            return replace(identity, job=job_in(cgroups))
    return identity


def with_user(identity: Identity) -> Identity:
    """May wait for a directory server."""
    if identity.uid is not None:
        with suppress(KeyError):
            return replace(identity, user=_user_name(identity.uid))
    return identity


@lru_cache(_NAMES_KEPT)
def _user_name(uid: int) -> str:
    """A failure is not kept: the directory server may be down for now."""
    return pwd.getpwuid(uid).pw_name
