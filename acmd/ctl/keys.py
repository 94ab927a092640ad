"""Single keys from the terminal, for commands that run until they are told to stop."""

from __future__ import annotations

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


def _sleep_until_q(seconds: float) -> bool:
    end = time.monotonic() + seconds
    while select.select([sys.stdin], [], [], max(0, end - time.monotonic()))[0]:
        keys = os.read(sys.stdin.fileno(), 64)
        if not keys or b"q" in keys.lower():
            return False
    return True


def _has_keyboard() -> bool:
    """A background job that touched the terminal would be stopped, and a pager after us wants the keys itself."""
    try:
        return sys.stdout.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def pauses() -> Iterator[Callable[[float], bool]]:
    """Yields a sleep that ends early, and returns False, when q is pressed."""
    if not _has_keyboard():
        yield _sleep
        return
    modes = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield _sleep_until_q
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
