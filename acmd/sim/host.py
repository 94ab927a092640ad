"""A machine on the simulated subnet: its adapters, and channels on them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from acmd.host.interfaces import DeviceError, EventKind, Packet, PortEvent, PortInfo, Remote
from acmd.sim.inbox import Inbox
from acmd.sim.model import MTU_CODE, RATE_CODE, SUBNET_TIMEOUT, SimPort, node_name
from acmd.sim.network import SimNetwork
from acmd.wire.ib import GSI_QPN, Gid

if TYPE_CHECKING:
    from acmd.sim.subnet import Subnet


class SimChannel:
    def __init__(self, subnet: Subnet, port: SimPort, pkey: int, qpn: int, *, reports: bool = False) -> None:
        self._subnet, self.port, self.pkey, self.qpn, self.reports = subnet, port, pkey, qpn, reports
        self.inbox: Inbox[Packet] = Inbox()
        self.group: Gid | None = None
        self.broken = False
        subnet.channels.append(self)

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        if self.broken:
            raise DeviceError("the channel is closed, or has failed")
        self._subnet.carry(self, data, to)

    async def receive(self) -> Packet:
        return await self.inbox.get()

    def attach(self, mgid: Gid, mlid: int) -> None:
        self.group = mgid

    def close(self) -> None:
        self.broken = True
        self._subnet.channels.remove(self)


class SimDevice:
    def __init__(self, subnet: Subnet, name: str, port: SimPort) -> None:
        self._subnet, self.name, self.port = subnet, name, port
        self.infiniband = self.has_pyverbs = self.present = True
        self.is_open = False
        self._events: Inbox[EventKind | None] = Inbox()

    def raise_event(self, kind: EventKind | None) -> None:
        """None: the adapter is removed."""
        if self.is_open:
            self._events.put(kind)

    def ports(self) -> list[PortInfo]:
        port, subnet, guid = self.port, self._subnet, int.from_bytes(self.port.gid[8:], "big") - 1
        identity = self.name, 1, guid, 1, self.infiniband, port.up, port.lid, subnet.lmc, subnet.sa.lid, 0
        return [PortInfo(*identity, (port.gid,), port.pkeys, MTU_CODE, RATE_CODE, SUBNET_TIMEOUT)]

    async def events(self) -> list[PortEvent]:
        if (kind := await self._events.get()) is None:
            raise DeviceError("the adapter was removed")
        return [PortEvent(1, kind)]

    def open_queue_pair(self, port: PortInfo, pkey_index: int, depth: int) -> SimChannel:
        if not self.has_pyverbs:
            raise DeviceError("pyverbs is not installed")
        return SimChannel(self._subnet, self.port, port.pkeys[pkey_index], next(self._subnet.qpns))

    def open_umad(self, port: PortInfo, *, reports: bool = False) -> SimChannel:
        return SimChannel(self._subnet, self.port, port.pkeys[port.sa_pkey_index], GSI_QPN, reports=reports)

    def open_echo_umad(self, port: PortInfo, pkey_index: int) -> SimChannel:
        return SimChannel(self._subnet, self.port, port.pkeys[pkey_index], GSI_QPN)

    def close(self) -> None:
        self.is_open, self._events = False, Inbox()


class SimHost:
    event_fd = None

    def __init__(self, subnet: Subnet, devices: list[SimDevice]) -> None:
        self.devices = {device.name: device for device in devices}
        self.name = str(node_name(devices[0].port.number))
        self.network = SimNetwork(subnet, [device.port for device in devices])
        self._changes: Inbox[None] = Inbox()

    def device_names(self) -> list[str]:
        return [name for name, device in self.devices.items() if device.present]

    def open_device(self, name: str) -> SimDevice:
        self.devices[name].is_open = True
        return self.devices[name]

    async def devices_changed(self) -> None:
        await self._changes.get()

    def set_present(self, name: str, *, present: bool) -> None:
        self.devices[name].present = present
        if not present:
            self.devices[name].raise_event(None)
        self._changes.put(None)
