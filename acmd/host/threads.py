"""Threads for calls that may never return. They take no signal, and do not delay the process's exit."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    # A thread inherits the mask. While the daemon holds signals back, none may end it by way of this thread.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
