"""Letting clients in. When descriptors run short a newcomer is turned away, and no one else is harmed."""

from __future__ import annotations

import logging
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import suppress

log = logging.getLogger(__name__)

MAX_CLIENTS = 16384
_RESERVED_DESCRIPTORS = 192  # for adapters, files and acmctl, however many clients come
_ACCEPTS_PER_TURN = 64


class Admission:
    def __init__(self) -> None:
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self.accepted = self.refused = 0

    def accept(self, listener: socket.socket, connected: int) -> Iterator[socket.socket]:
        """Some of the clients that are waiting, given that `connected` are there already."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        highest_fd = limit - min(_RESERVED_DESCRIPTORS, limit // 4)
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                newcomer = listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: a client left in the queue would wait for ever
                os.close(self._spare)
                with suppress(OSError):
                    self._turn_away(listener.accept()[0], connected)
                self._spare = os.open(os.devnull, os.O_RDONLY)
                return
            if connected >= MAX_CLIENTS or newcomer.fileno() >= highest_fd:
                self._turn_away(newcomer, connected)
            else:
                self.accepted += 1
                connected += 1
                yield newcomer

    def _turn_away(self, newcomer: socket.socket, connected: int) -> None:
        newcomer.close()
        self.refused += 1
        log.warning("a client was refused: %d are connected; check LimitNOFILE", connected)

    def close(self) -> None:
        os.close(self._spare)
