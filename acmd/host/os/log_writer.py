"""Writes the log from a thread. A pipe that nobody reads, or a hung file system, costs lines and never a wait."""

from __future__ import annotations

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

from acmd.host.os.threads import start_thread
from acmd.wire.text import printable

NOTICE = 25
MOST_WAITING = 4096  # entries
LONGEST_LINE = 2048  # characters, before escaping
_LONGEST_TRACE = 100  # lines
_FLUSH_S = 1.0
_JOURNAL_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, NOTICE: 5, logging.WARNING: 4}
_JOURNAL_ERROR = 3


class Entry(NamedTuple):
    created: float
    level: int
    text: str
    journal: bool
    error: BaseException | None = None
    trace: TracebackType | None = None

    def _prefix(self) -> str:
        if self.journal:
            return f"<{_JOURNAL_PRIORITIES.get(self.level, _JOURNAL_ERROR)}>"
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(self.created))
        return f"{moment}.{int(self.created % 1 * 1000):03}: {logging.getLevelName(self.level).lower()}: "

    def encode(self) -> bytes:
        """Reads source files for a trace. Its lines are marked, so that an error's text cannot pose as an entry."""
        lines = [self.text]
        if self.error:
            trace = "".join(traceback.format_exception(type(self.error), self.error, self.trace))
            lines += [f"| {line}" for line in trace.rstrip("\n").split("\n")[-_LONGEST_TRACE:]]
        prefix = self._prefix()
        return "".join(f"{prefix}{printable(line[:LONGEST_LINE])}\n" for line in lines).encode()


class LogWriter:
    """Owns a bounded queue of entries, and the thread that hands them to one destination."""

    dropped_by_all = 0

    def __init__(self, serve: Callable[[LogWriter], None]) -> None:
        """`serve` runs in the thread. It prepares the destination, and then calls `drain` or `drain_to`."""
        self._changed = threading.Condition()
        self._waiting: list[Entry] = []
        self._unwritten = 0  # those that wait, and those that the thread holds
        self._untold_drops = 0
        self._retired = False
        self.thread = start_thread("log", lambda: serve(self))

    def put(self, entry: Entry) -> None:
        with self._changed:
            if self._unwritten >= MOST_WAITING:
                self._count_drops(1)
                return
            self._waiting.append(entry)
            self._unwritten += 1
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until all is written, but not for long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, _FLUSH_S)

    def retire(self) -> None:
        """The thread ends once it has written what is waiting."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def _count_drops(self, count: int) -> None:
        with self._changed:
            self._untold_drops += count
            LogWriter.dropped_by_all += count

    def drain(self, deliver: Callable[[list[Entry]], None]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._retired)
                batch = self._waiting
                self._waiting = []
            if not batch:
                return
            deliver(batch)
            with self._changed:
                self._unwritten -= len(batch)
                self._changed.notify_all()

    def drain_to(self, fd: int) -> None:
        self.drain(lambda batch: self._write(fd, batch))

    def _write(self, fd: int, batch: list[Entry]) -> None:
        if not _write_all(fd, b"".join(entry.encode() for entry in batch)):
            self._count_drops(len(batch))
        elif drops := self._untold_drops:
            text = f"{drops} lines were lost while the log could not be written"
            if _write_all(fd, Entry(time.time(), logging.WARNING, text, batch[-1].journal).encode()):
                with self._changed:
                    self._untold_drops -= drops


def _write_all(fd: int, data: bytes) -> bool:
    try:
        while data:
            data = data[os.write(fd, data) :]
    except OSError:  # a full disk, or a reader that has left
        return False
    return True
