"""The daemon's notifications to systemd, which never block the thread that serves clients."""

from __future__ import annotations

import logging

import trio

from acmd.keeper.systemd import NotifySocket

log = logging.getLogger(__name__)


class Notifier(NotifySocket):
    """It does nothing unless systemd is listening. A failure is logged, and does not stop the daemon."""

    async def notify(self, *lines: str) -> None:
        """Send, waiting for room in systemd's queue if need be. Only one task at a time may call this."""
        while not self.notify_nowait(*lines):
            await trio.lowlevel.wait_writable(self)

    def notify_nowait(self, *lines: str) -> bool:
        """Returns False if the message was dropped because systemd's queue is full."""
        try:
            self.send(*lines)
        except BlockingIOError:
            return False
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
        return True
