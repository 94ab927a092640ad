"""The log. No text can forge a line, each kind of message is limited in rate, and the caller never waits.

Lines are written from a thread, so a pipe that nobody reads, or a hung file system, costs only lines. Each
destination has a bounded queue, and lines that do not fit are counted and reported once writing works again.

A kind of message is one place in the code. Each kind may log a burst and then a line now and then, which says how many
were left out, so that one noisy fault cannot hide another. Debugging lines and those marked `bounded` have no limit.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import traceback
from collections import Counter, defaultdict
from functools import cache, partial
from types import TracebackType
from typing import NamedTuple

from acmd.base.containers import TokenBucket
from acmd.host.os.threads import Worker
from acmd.wire.text import printable

log = logging.getLogger(__name__)

NOTICE = 25
LEVELS = (NOTICE, logging.INFO, logging.DEBUG)  # by log_level
DEFAULT_FILE = "/var/log/ibacm.log"
MOST_WAITING = 4096  # entries, for each destination
MOST_WRITERS = 16  # each reopening of a file that hangs leaves a thread behind
LONGEST_LINE = 2048  # characters, before escaping
_LONGEST_TRACE = 100  # lines
_BURST = 20  # lines of one kind of message, after which its rate is limited
_LINES_PER_S = 1 / 30
_FLUSH_S = 1.0
_HANDOVER_S = 0.5  # a file's new writer lets the last one finish, so that lines stay in order
_FILE_THREAD = "log"
_CANNOT_OPEN = "cannot open the log %s: %s"
_CONSOLES = {"stdout": 1, "stderr": 2}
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
        """This may block, since a traceback reads source files. A mark keeps its lines from posing as entries."""
        lines = [self.text]
        if self.error:
            trace = "".join(traceback.format_exception(type(self.error), self.error, self.trace))
            lines += [f"| {line}" for line in trace.rstrip("\n").split("\n")[-_LONGEST_TRACE:]]
        prefix = self._prefix()
        return "".join(f"{prefix}{printable(line[:LONGEST_LINE])}\n" for line in lines).encode()


class LogWriter:
    """Owns a bounded queue of entries for one descriptor, and the worker that writes them."""

    dropped_by_all = 0

    def __init__(self, fd: int | None, thread_name: str) -> None:
        self._fd = fd
        self._worker = Worker(thread_name)
        self._changed = threading.Condition()
        self._waiting: list[Entry] = []
        self._unwritten = 0  # the entries that wait, and those that are being written
        self._unreported_drops = 0

    def put(self, entry: Entry) -> None:
        with self._changed:
            if self._unwritten >= MOST_WAITING:
                self._count_drops(1)
                return
            self._waiting.append(entry)
            self._unwritten += 1
            if len(self._waiting) == 1 or not self._worker.busy:
                self._worker.submit(self._write_waiting)

    def flush(self, timeout_s: float = _FLUSH_S) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, timeout_s)

    def _count_drops(self, count: int) -> None:
        with self._changed:
            self._unreported_drops += count
            LogWriter.dropped_by_all += count

    def _write_waiting(self) -> None:
        with self._changed:
            batch = self._waiting
            self._waiting = []
        if batch:
            self._deliver(batch)
        with self._changed:
            self._unwritten -= len(batch)
            self._changed.notify_all()

    def _deliver(self, batch: list[Entry]) -> None:
        if not self._write(batch):
            self._count_drops(len(batch))
        elif drops := self._unreported_drops:
            text = f"{drops} lines were lost while the log could not be written"
            if self._write([Entry(time.time(), logging.WARNING, text, batch[-1].journal)]):
                with self._changed:
                    self._unreported_drops -= drops

    def _write(self, batch: list[Entry]) -> bool:
        assert self._fd is not None
        data = b"".join(entry.encode() for entry in batch)
        try:
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError:  # a full disk, or a reader that has left
            return False
        return True


class _Output(logging.Handler):
    """Limits the rate of each kind of message, and passes the rest to a writer."""

    def __init__(self, writer: LogWriter, *, journal: bool = False, level: int = 0) -> None:
        super().__init__(level)
        self.writer = writer
        self._journal = journal
        self._budgets: defaultdict[object, TokenBucket] = defaultdict(lambda: TokenBucket(_BURST, _LINES_PER_S))
        self._suppressed: Counter[object] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        error_type, error, trace = record.exc_info or (None, None, None)
        kind = (record.pathname, record.lineno, record.msg, record.levelno, error_type)
        limited = record.levelno != logging.DEBUG and not hasattr(record, "bounded")
        if limited and not self._budgets[kind].take(time.monotonic()):
            self._suppressed[kind] += 1
            return
        try:
            text = record.getMessage()[:LONGEST_LINE]
        except Exception as fault:  # a mistake in a log call must not cost the caller its work
            text = f"cannot format {record.msg!r}: {fault!r}"
        if suppressed := self._suppressed.pop(kind, 0):
            text += f" ({suppressed} more like this were not logged)"
        self.writer.put(Entry(record.created, record.levelno, text, self._journal, error, trace))

    def warn(self, text: str) -> None:
        self.writer.put(Entry(time.time(), logging.WARNING, text, self._journal))

    def flush(self) -> None:
        """The logging module calls this at exit, on the newest handler first."""
        if self in logging.root.handlers:
            self.writer.flush()


class _FileWriter(LogWriter):
    """Opens its file in the worker's thread too. If that fails, the console gets the lines that it would not have."""

    def __init__(self, path: str, console: _Output, previous: LogWriter | None) -> None:
        super().__init__(None, _FILE_THREAD)
        self._console = console
        self._worker.submit(partial(self._open, path, previous))

    def _open(self, path: str, previous: LogWriter | None) -> None:
        if previous:
            previous.flush(_HANDOVER_S)
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)  # the log names users' processes
        except OSError as error:
            self._console.warn(_CANNOT_OPEN % (path, error.strerror))

    def _deliver(self, batch: list[Entry]) -> None:
        if self._fd is not None:
            super()._deliver(batch)
            return
        for entry in batch:
            if entry.level < self._console.level:
                self._console.writer.put(entry)

    def close(self) -> None:
        """Close the file once all that is waiting has been written."""
        self._worker.submit(self._close_file)

    def _close_file(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


class _FileOutput(_Output):
    writer: _FileWriter

    def close(self) -> None:
        self.writer.close()
        super().close()


@cache
def _console_writer(fd: int) -> LogWriter:
    return LogWriter(fd, "console")


def set_level(level: int) -> None:
    logging.getLogger("acmd").setLevel(LEVELS[level])


def current_level() -> int:
    return LEVELS.index(logging.getLogger("acmd").level)


def lost_lines() -> int:
    """How many lines have been dropped since the start, because the log failed or did not keep up."""
    return LogWriter.dropped_by_all


def flush() -> None:
    """Block until all is written, for at most a second for each destination. Never call it while serving clients."""
    for handler in logging.root.handlers:
        handler.flush()


def configure(target: str | None, level: int, *, journal: bool) -> None:
    """Open the log, or open it again after rotation. Call it before pyverbs is loaded, which would set up its own."""
    logging.addLevelName(NOTICE, "NOTICE")
    set_level(level)
    target = target or ("stderr" if journal else DEFAULT_FILE)
    console = _Output(_console_writer(_CONSOLES.get(target, _CONSOLES["stderr"])), journal=journal)
    outputs = [console]
    if target not in _CONSOLES:
        if not journal:
            console.setLevel(logging.WARNING)
        if sum(thread.name == _FILE_THREAD for thread in threading.enumerate()) >= MOST_WRITERS:
            log.warning(_CANNOT_OPEN, target, "too many earlier attempts still hang")
            return
        previous = next((each.writer for each in logging.root.handlers if isinstance(each, _FileOutput)), None)
        outputs.insert(0, _FileOutput(_FileWriter(target, console, previous)))
    logging.basicConfig(handlers=outputs, force=True)
