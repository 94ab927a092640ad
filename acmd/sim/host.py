"""A machine on the simulated subnet: its adapters."""

from __future__ import annotations

from typing import Protocol

from acmd.host.interfaces import DeviceError, EventKind, PortEvent, PortInfo
from acmd.sim.channel import Links, SimAgent, SimChannel
from acmd.sim.inbox import Inbox
from acmd.sim.model import SUBNET_TIMEOUT, SimPort, node_name
from acmd.sim.network import Link, SimNetwork
from acmd.wire.sa import MAD_SIZE


class Cabling(Links, Protocol):
    """What an adapter needs of the subnet."""

    lmc: int

    @property
    def sm_lid(self) -> int: ...

    def new_qpn(self) -> int: ...


class SimDevice:
    """An adapter with one port."""

    def __init__(self, subnet: Cabling, name: str, port: SimPort) -> None:
        self._subnet = subnet
        self.name = name
        self.port = port
        self.infiniband = True
        self.has_queue_pairs = True
        self.present = True
        self.is_open = False
        self._events: Inbox[EventKind | None] = Inbox()

    def raise_event(self, kind: EventKind | None) -> None:
        """None: the adapter is removed."""
        if self.is_open:
            self._events.put(kind)

    async def ports(self) -> list[PortInfo]:
        port = self.port
        info = PortInfo(
            device=self.name,
            number=1,
            node_guid=int.from_bytes(port.gid[8:], "big") - 1,
            port_count=1,
            infiniband=self.infiniband,
            active=port.up,
            lid=port.lid,
            lmc=self._subnet.lmc,
            sm_lid=self._subnet.sm_lid,
            sm_sl=0,
            gids=(port.gid,),
            pkeys=port.pkeys,
            mtu_code=port.mtu_code,
            rate_code=port.rate_code,
            subnet_timeout=SUBNET_TIMEOUT,
            grh_required=port.grh_required,
        )
        return [info]

    async def events(self) -> list[PortEvent]:
        if (kind := await self._events.get()) is None:
            raise DeviceError("the adapter was removed")
        return [PortEvent(1, kind)]

    async def open_queue_pair(
        self, port: PortInfo, pkey_index: int, depth: int, packet_size: int = MAD_SIZE
    ) -> SimChannel:
        if not self.has_queue_pairs:
            raise DeviceError("the adapter has no queue pair to give")
        return SimChannel(self._subnet, self.port, port.pkeys[pkey_index], self._subnet.new_qpn())

    async def open_umad(self, port: PortInfo, *, reports: bool = False) -> SimAgent:
        return SimAgent(self._subnet, self.port, port.pkeys[port.sa_pkey_index], reports=reports)

    async def open_echo_umad(self, port: PortInfo, pkey_index: int) -> SimAgent:
        return SimAgent(self._subnet, self.port, port.pkeys[pkey_index])

    def close(self) -> None:
        self.is_open = False
        self._events = Inbox()


class SimHost:
    """A machine with those adapters, and an IPoIB interface on each."""

    event_fd = None

    def __init__(self, subnet: Link, devices: list[SimDevice]) -> None:
        self.devices = {device.name: device for device in devices}
        self.name = str(node_name(devices[0].port.number))
        self.network = SimNetwork(subnet, [device.port for device in devices])
        self._changes: Inbox[None] = Inbox()

    def device_names(self) -> list[str]:
        return [name for name, device in self.devices.items() if device.present]

    async def open_device(self, name: str) -> SimDevice:
        self.devices[name].is_open = True
        return self.devices[name]

    async def devices_changed(self) -> None:
        await self._changes.get()

    def set_present(self, name: str, *, present: bool) -> None:
        self.devices[name].present = present
        if not present:
            self.devices[name].raise_event(None)
        self._changes.put(None)
