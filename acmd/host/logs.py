"""The log: one line for each record whatever its text holds, and no more lines than a disk can bear."""

from __future__ import annotations

import logging
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import TextIO

from acmd.cache.budget import Budget
from acmd.wire.text import printable

NOTICE = 25
LEVELS = (NOTICE, logging.INFO, logging.DEBUG)  # by log_level
DEFAULT_FILE = "/var/log/ibacm.log"
_JOURNAL_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, NOTICE: 5, logging.WARNING: 4}
_BURST, _LINES_PER_S = 20, 1 / 30  # of each kind of message


class _Output(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, stream: TextIO, *, journal: bool = False, level: int = 0) -> None:
        super().__init__(stream)
        self.setLevel(level)
        self._journal, self._is_file = journal, stream not in (sys.stdout, sys.stderr)
        self._budgets: defaultdict[object, Budget] = defaultdict(lambda: Budget(_BURST, _LINES_PER_S))
        self._dropped: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.DEBUG or hasattr(record, "bounded"):
            return True
        allowed = self._budgets[record.msg].take(time.monotonic())
        self._dropped[record.msg] += not allowed
        return allowed

    def format(self, record: logging.LogRecord) -> str:
        text = printable(record.getMessage())
        if dropped := self._dropped.pop(record.msg, 0):
            text += f" ({dropped} more like this were not logged)"
        if self._journal:
            return f"<{_JOURNAL_PRIORITIES.get(record.levelno, 3)}>{text}"
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(record.created))
        return f"{moment}.{int(record.msecs):03}: {record.levelname.lower()}: {text}"

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the line, not a traceback for each."""

    def close(self) -> None:
        if self._is_file:
            with suppress(OSError):  # a full disk
                self.stream.close()
        super().close()


def set_level(level: int) -> None:
    logging.getLogger("acmd").setLevel(LEVELS[level])


def current_level() -> int:
    return LEVELS.index(logging.getLogger("acmd").level)


def configure(target: str | None, level: int, *, journal: bool) -> None:
    """Open the log, or open it again after rotation. Call it before pyverbs is loaded, which would set up its own."""
    logging.addLevelName(NOTICE, "NOTICE")
    target = target or ("stderr" if journal else DEFAULT_FILE)
    outputs, failure = [], None
    if target not in ("stdout", "stderr"):
        try:
            outputs.append(_Output(open(target, "a", encoding="utf-8")))  # noqa: SIM115
        except OSError as error:
            failure = error
    console = sys.stdout if target == "stdout" else sys.stderr
    outputs.append(_Output(console, journal=journal, level=logging.WARNING if outputs and not journal else 0))
    logging.basicConfig(handlers=outputs, force=True)
    set_level(level)
    if failure:
        logging.getLogger(__name__).warning("cannot open the log %s: %s", target, failure.strerror)
