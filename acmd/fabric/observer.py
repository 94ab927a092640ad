"""Telling whoever keeps the history and the accounts what happens on the fabric."""

from __future__ import annotations

from enum import Enum

from acmd.host.processes import Process


class Happening(Enum):
    PORT = "port"
    SA = "sa"
    TABLE = "table"
    ECHOES = "echoes"
    QOS = "qos"


class Observer:
    """Is told, and does nothing. A subclass must neither wait nor raise."""

    def sa_request(self, asker: Process) -> None:
        """One request has gone to the SA, a resend included."""

    def happened(self, kind: Happening, port: str, text: str) -> None:
        """`port` is the port's label."""
