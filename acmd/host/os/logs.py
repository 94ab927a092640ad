"""The log: no text can forge a line, there are no more lines than a disk can bear, and the caller never waits."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter, defaultdict
from functools import cache, partial

from acmd.base.containers import TokenBucket
from acmd.host.os.log_writer import LONGEST_LINE, Entry, LogWriter
from acmd.host.os.log_writer import NOTICE as NOTICE

log = logging.getLogger(__name__)

LEVELS = (NOTICE, logging.INFO, logging.DEBUG)  # by log_level
DEFAULT_FILE = "/var/log/ibacm.log"
MOST_WRITERS = 16  # each reopening of a file that hangs leaves a thread behind
_CANNOT_OPEN = "cannot open the log %s: %s"
_CONSOLES = {"stdout": 1, "stderr": 2}
# Of each kind of message.
_BURST = 20
_LINES_PER_S = 1 / 30
_HANDOVER_S = 0.5  # a file's new writer lets the last one finish, so that lines stay in order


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
        kind = (record.msg, error_type)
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


class _FileOutput(_Output):
    """Its writer's thread opens the file. If it cannot, the console gets what it would have missed."""

    def __init__(self, path: str, console: _Output, previous: _FileOutput | None) -> None:
        previous_thread = previous.writer.thread if previous else None
        super().__init__(LogWriter(partial(_serve_file, path, console, previous_thread)))

    def close(self) -> None:
        self.writer.retire()
        super().close()


def _serve_file(path: str, console: _Output, previous: threading.Thread | None, writer: LogWriter) -> None:
    def pass_on(batch: list[Entry]) -> None:
        for entry in batch:
            if entry.level < console.level:
                console.writer.put(entry)

    if previous:
        previous.join(_HANDOVER_S)
    try:
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)  # it names users' processes
    except OSError as error:
        console.warn(_CANNOT_OPEN % (path, error.strerror))
        writer.drain(pass_on)
        return
    try:
        writer.drain_to(fd)
    finally:
        os.close(fd)


@cache
def _console_writer(fd: int) -> LogWriter:
    return LogWriter(lambda writer: writer.drain_to(fd))


def set_level(level: int) -> None:
    logging.getLogger("acmd").setLevel(LEVELS[level])


def current_level() -> int:
    return LEVELS.index(logging.getLogger("acmd").level)


def lost_lines() -> int:
    """Since the start, because the log could not be written or did not keep up."""
    return LogWriter.dropped_by_all


def flush() -> None:
    """Wait until all is written, for at most a second a destination. Not for the serving thread while it serves."""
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
        if sum(thread.name == "log" for thread in threading.enumerate()) >= MOST_WRITERS:
            log.warning(_CANNOT_OPEN, target, "too many earlier attempts still hang")
            return
        previous = next((each for each in logging.root.handlers if isinstance(each, _FileOutput)), None)
        outputs.insert(0, _FileOutput(target, console, previous))
    logging.basicConfig(handlers=outputs, force=True)
