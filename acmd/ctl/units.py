"""Figures as an operator reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from acmd.wire.question import local_port_text

if TYPE_CHECKING:
    from acmd.wire.control.entries import PathReport


class OfPort(Protocol):
    @property
    def device(self) -> str | None: ...
    @property
    def port(self) -> int | None: ...


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for limit, scale, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / scale:.{1 if seconds < 10 * scale else 0}f} {unit}"
    return f"{seconds / 86400:.0f} days"


def share(part: float, whole: float) -> str | None:
    return f"{part / whole:.1%}" if whole else None


def rate(gbps: float | None) -> str | None:
    return f"{gbps:g} Gb/s" if gbps else None


def pkey(value: int | None) -> str | None:
    return f"{value:#06x}" if value else None


def port(report: OfPort) -> str | None:
    return local_port_text(report.device, report.port) if report.device else None


def route(path: PathReport) -> str:
    return f"LID {path.slid} -> {path.dlid}, SL {path.sl}, MTU {path.mtu_bytes}, {rate(path.rate_gbps)}"
