"""Reads an adapter's ports. Each attribute and each entry of a table may be a firmware command."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from acmd.host.interfaces import DeviceError, PortInfo
from acmd.host.verbs import abi
from acmd.host.verbs.libibverbs import Context
from acmd.wire.ib import GUID, RATE_GBPS, Gid, parse_gid

_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_NDR = 128
_XDR = 256
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, _NDR: 100, _XDR: 200}
# Verbs reports an Omni-Path port as InfiniBand, so only its driver tells the two apart.
_OMNI_PATH_DRIVERS = ("hfi1", "hfi2")


def rate_code(width: int, speed: int) -> int:
    """The code of the highest rate that a link of this width and speed carries."""
    gbps = _LANES.get(width, 1) * _LANE_GBPS.get(speed, 2.5)
    return max((code for code, rate in RATE_GBPS.items() if rate <= gbps), key=RATE_GBPS.__getitem__)


def _is_assigned(gid: Gid) -> bool:
    """Whether an entry of the GID table is in use. An unused one has no GUID, though it may have the prefix."""
    return any(gid[GUID])


class _Sysfs:
    """An adapter's files in sysfs, for what libibverbs cannot tell."""

    def __init__(self, device: str) -> None:
        folder = Path("/sys/class/infiniband", device)
        self._ports = folder / "ports"
        self.driver = (folder / "device/driver").resolve().name

    def read(self, port: int, name: str) -> str:
        try:
            return (self._ports / str(port) / name).read_text().strip()
        except OSError as error:
            raise DeviceError(f"cannot read port {port}'s {name}: {error.strerror}") from None

    def gid(self, port: int, index: int) -> Gid:
        return parse_gid(self.read(port, f"gids/{index}"))

    def pkey(self, port: int, index: int) -> int:
        return int(self.read(port, f"pkeys/{index}"), 16)


class PortReader:
    """Turns an open adapter's attributes into `PortInfo`s. It may block, so it runs in the adapter's thread."""

    def __init__(self, name: str, context: Context) -> None:
        self._name = name
        self._context = context
        self._sysfs = _Sysfs(name)
        self._tables = self._sysfs if context.was_renamed() else context

    def read(self) -> list[PortInfo]:
        adapter = self._context.attributes()
        return [self._port(adapter, number) for number in range(1, adapter.phys_port_cnt + 1)]

    def _gids(self, port: int, count: int) -> tuple[Gid, ...]:
        """The GIDs that are in use. We send from entry 0, so a port without that entry counts as having none."""
        gids = [self._tables.gid(port, 0)]
        if not _is_assigned(gids[0]):
            return ()
        for index in range(1, count):
            with suppress(DeviceError):  # some kernels refuse to read an empty entry
                gids.append(self._tables.gid(port, index))
        return tuple(filter(_is_assigned, gids))

    def _speed(self, port: int, attributes: abi.PortAttr) -> int:
        """The lanes' speed. The port attribute is one byte and shows XDR as NDR, so sysfs has to tell them apart."""
        if attributes.active_speed == _NDR and "XDR" in self._sysfs.read(port, "rate"):
            return _XDR
        return int(attributes.active_speed)

    def _port(self, adapter: abi.DeviceAttr, number: int) -> PortInfo:
        attributes = self._context.port(number)
        infiniband = attributes.link_layer != abi.LINK_LAYER_ETHERNET
        pkey_count = attributes.pkey_tbl_len if infiniband else 0
        return PortInfo(
            device=self._name,
            number=number,
            node_guid=int.from_bytes(adapter.node_guid.to_bytes(8, sys.byteorder), "big"),
            port_count=adapter.phys_port_cnt,
            infiniband=infiniband,
            active=attributes.state >= abi.PORT_ACTIVE,
            lid=attributes.lid,
            lmc=attributes.lmc,
            sm_lid=attributes.sm_lid,
            sm_sl=attributes.sm_sl,
            gids=self._gids(number, attributes.gid_tbl_len) if infiniband else (),
            pkeys=tuple(self._tables.pkey(number, index) for index in range(pkey_count)),
            mtu_code=attributes.active_mtu,
            rate_code=rate_code(attributes.active_width, self._speed(number, attributes)),
            subnet_timeout=attributes.subnet_timeout,
            grh_required=bool(attributes.flags & abi.QPF_GRH_REQUIRED),
            omni_path=self._sysfs.driver in _OMNI_PATH_DRIVERS,
        )
