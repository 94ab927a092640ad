"""Who asks: a client's process, the kernel or the daemon itself, and a process's command, user and Slurm job.

The unit's sandbox may not read another user's environment, so the job comes from the process's control group.

An identity is read in two steps. The command and the parent are read at once, because the process may exit as soon as
it has its reply. The job and the user's name may block, so threads read them later, and whoever wants the whole
identity is called back. A step that takes too long is left out, and is skipped for as long as its thread hangs.
"""

from __future__ import annotations

import pwd
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import trio

from acmd.base.tasks import Backlog
from acmd.host.os.threads import Worker


class Process:
    """A process that asks. The SA requests that it causes are counted here, and limits are shared out by its uid."""

    def __init__(self, pid: int, uid: int) -> None:
        self.pid = pid  # 0 if it is not known, as over TCP
        self.uid = uid
        self.sa_requests = 0


# The kernel and the daemon each get a share of their own, under a uid that no user has.
KERNEL = Process(0, -2)
DAEMON = Process(0, -3)

# The job's directory is job_N or, from Slurm 26.05, its SLUID. Below user.slice, users name directories themselves.
_JOB = re.compile(r"^\d+:[^:\n]*:(?!/user\.slice).*?slurm.*?/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)", re.MULTILINE)
READ_TIMEOUT_S = 1.0  # after that, an identity goes without its job or its user's name
_MOST_CALLBACKS = 16384  # that may wait for identities; further ones get what is known so far
_NAMES_KEPT = 1024
_NO_USER = 2**32 - 1  # what a socket's credentials say when they are not known


@dataclass(frozen=True)
class Identity:
    """What is known of a process. A field is None where it is not known."""

    command: str | None
    pid: int | None = None
    parent: int | None = None
    uid: int | None = None
    user: str | None = None
    job: str | None = None


def _read(pid: int, name: str) -> str:
    """The text of a file in /proc, which is empty if the process has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    return ""


def command_of(pid: int) -> str | None:
    return _read(pid, "comm").removesuffix("\n") or None


def glance_at(process: Process) -> Identity:
    """The part of an identity that can be read without blocking. Call this before replying, as the process may exit."""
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
    """This may block on a lock in the kernel. If a short command has exited by now, its parent's job is taken."""
    for pid in (identity.pid, identity.parent):
        if pid and (cgroups := _read(pid, "cgroup")):
            return replace(identity, job=job_in(cgroups))
    return identity


def with_user(identity: Identity) -> Identity:
    """This may block on a directory server."""
    if identity.uid is not None:
        with suppress(KeyError):
            return replace(identity, user=_user_name(identity.uid))
    return identity


@lru_cache(_NAMES_KEPT)
def _user_name(uid: int) -> str:
    """A failure is not kept: the directory server may be down for now."""
    return pwd.getpwuid(uid).pw_name


@dataclass(eq=False)
class _Known:
    identity: Identity
    callbacks: list[Callable[[Identity], None]] | None = field(default_factory=list)  # None once it has been read


class Identifier:
    """Finds out who each process is, once, without ever blocking the serving thread.

    An identity is kept for as long as a connection or a lookup still refers to its process.
    """

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Process, _Known] = WeakKeyDictionary()
        self._unread: Backlog[_Known] = Backlog()
        self._callbacks = 0

    def identify(self, process: Process) -> None:
        """Begin to find out who the process is."""
        if process in self._known:
            return
        known = self._known[process] = _Known(glance_at(process))
        if known.identity.uid is None:
            known.callbacks = None
        else:
            self._unread.add(known)

    def when_known(self, process: Process, callback: Callable[[Identity], None]) -> None:
        self.identify(process)
        known = self._known[process]
        if known.callbacks is None or self._callbacks >= _MOST_CALLBACKS:
            callback(known.identity)
        else:
            known.callbacks.append(callback)
            self._callbacks += 1

    async def run(self) -> None:
        # Each call has its own thread, so that a hung directory server does not cost the job too.
        workers = {with_job: Worker("jobs"), with_user: Worker("user names")}
        hung: set[Worker] = set()
        while True:
            batch = await self._unread.take()
            try:
                for complete, worker in workers.items():
                    if worker in hung and worker.busy:
                        continue
                    hung.add(worker)
                    with trio.move_on_after(READ_TIMEOUT_S):
                        await worker.run(partial(_complete_all, complete, batch))
                        hung.remove(worker)
            finally:  # also when the daemon stops, so that the log gets its lines
                for known in batch:
                    self._call_back(known)

    def _call_back(self, known: _Known) -> None:
        callbacks = known.callbacks or []
        known.callbacks = None
        self._callbacks -= len(callbacks)
        for callback in callbacks:
            callback(known.identity)


def _complete_all(complete: Callable[[Identity], Identity], batch: list[_Known]) -> None:
    for known in batch:
        known.identity = complete(known.identity)
