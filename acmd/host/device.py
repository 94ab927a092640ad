"""A real adapter: its ports, its events, and channels on it."""

from __future__ import annotations

import os
import select
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import trio

from acmd.host.interfaces import Channel, DeviceError, EventKind, PortEvent, PortInfo, QueuePair
from acmd.host.libibverbs import CONTEXT_ASYNC_FD, PlainContext, int_at, read_event, was_renamed
from acmd.host.pyverbs import PyverbsContext
from acmd.host.queue_pair import UdQueuePair
from acmd.host.umad import CM_REPLIES, SA_REPLIES, SA_REPORTS, UmadChannel
from acmd.wire.ib import RATE_GBPS, Gid, parse_gid

_PORT_ACTIVE, _LINK_LAYER_ETHERNET, _GRH_REQUIRED, _DEVICE_FATAL = 4, 2, 1, 8
_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100, 256: 200}
_PORT_EVENTS = frozenset(EventKind)


def rate_code(width: int, speed: int) -> int:
    """The code of the highest rate that a link of this width and speed carries."""
    gbps = _LANES.get(width, 1) * _LANE_GBPS.get(speed, 2.5)
    return max((code for code, rate in RATE_GBPS.items() if rate <= gbps), key=RATE_GBPS.__getitem__)


class _SysfsTables(NamedTuple):
    device: str

    def _read(self, port: int, name: str) -> str:
        try:
            return Path(f"/sys/class/infiniband/{self.device}/ports/{port}/{name}").read_text().strip()
        except OSError as error:
            raise DeviceError(f"cannot read port {port}'s {name}: {error.strerror}") from None

    def gid(self, port: int, index: int) -> Gid:
        return parse_gid(self._read(port, f"gids/{index}"))

    def pkey(self, port: int, index: int) -> int:
        return int(self._read(port, f"pkeys/{index}"), 16)


class VerbsDevice:
    def __init__(self, name: str, context: PyverbsContext | PlainContext, waiting_events: select.epoll) -> None:
        self._name, self._context, self._waiting_events = name, context, waiting_events
        self._tables = _SysfsTables(name) if was_renamed(context.pointer) else context
        self._event_fd = int_at(context.pointer + CONTEXT_ASYNC_FD)
        os.set_blocking(self._event_fd, False)
        waiting_events.register(self._event_fd, select.EPOLLIN)

    def ports(self) -> list[PortInfo]:
        guid, count = self._context.identity()
        return [self._port(guid, count, number, self._context.port(number)) for number in range(1, count + 1)]

    def _port(self, guid: int, count: int, number: int, attributes: Any) -> PortInfo:
        infiniband = attributes.link_layer != _LINK_LAYER_ETHERNET
        gids = (self._tables.gid(number, index) for index in range(attributes.gid_tbl_len * infiniband))
        return PortInfo(
            device=self._name,
            number=number,
            node_guid=guid,
            port_count=count,
            infiniband=infiniband,
            active=attributes.state >= _PORT_ACTIVE,
            lid=attributes.lid,
            lmc=attributes.lmc,
            sm_lid=attributes.sm_lid,
            sm_sl=attributes.sm_sl,
            gids=tuple(takewhile(lambda gid: any(gid[8:]), gids)),
            pkeys=tuple(self._tables.pkey(number, index) for index in range(attributes.pkey_tbl_len * infiniband)),
            mtu_code=attributes.active_mtu,
            rate_code=rate_code(
                attributes.active_width, getattr(attributes, "active_speed_ex", 0) or attributes.active_speed
            ),
            subnet_timeout=attributes.subnet_timeout,
            grh_required=bool(attributes.flags & _GRH_REQUIRED),
        )

    async def events(self) -> list[PortEvent]:
        await trio.lowlevel.wait_readable(self._event_fd)
        events = []
        while event := read_event(self._context.pointer):
            kind, port = event
            if kind == _DEVICE_FATAL:
                raise DeviceError("the adapter was removed, or has failed")
            if kind in _PORT_EVENTS:
                events.append(PortEvent(port, EventKind(kind)))
        return events

    def open_queue_pair(self, port: PortInfo, pkey_index: int, depth: int) -> QueuePair:
        if not isinstance(self._context, PyverbsContext):
            raise DeviceError("pyverbs is not installed for this Python; install python3-pyverbs")
        return UdQueuePair(self._context, port.number, pkey_index, depth)

    def open_umad(self, port: PortInfo, *, reports: bool = False) -> Channel:
        return UmadChannel(port, port.sa_pkey_index, SA_REPORTS if reports else SA_REPLIES)

    def open_echo_umad(self, port: PortInfo, pkey_index: int) -> Channel:
        return UmadChannel(port, pkey_index, CM_REPLIES)

    def close(self) -> None:
        self._waiting_events.unregister(self._event_fd)
        trio.lowlevel.notify_closing(self._event_fd)
        self._context.close()
