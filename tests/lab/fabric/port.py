"""A port of a host's adapter: what the subnet manager set on it, shown in the host's sysfs and raised as events."""

import copy
import ipaddress
import re
from enum import IntEnum

from tests.lab.fabric.nodes import node_name

PKEY_TABLE_SIZE = 32
PORTS_PER_ADAPTER = 4
# From smpquery's words to libibverbs' codes.
WIDTHS = {"1X": 1, "4X": 2}
SPEEDS = {"2.5": 1, "5.0": 2, "10.0": 4, "14.0625": 16, "25.78125": 32, "53.125": 64}


class Event(IntEnum):
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


class Port:
    """Port `number` of adapter `lab<adapter>`, cabled as ibsim's node `node`; None makes it an Ethernet port."""

    def __init__(self, host, adapter: int, number: int, node: int | None) -> None:
        self.host = host
        self.device = f"lab{adapter}"
        self.number = number
        self.node = node
        self.umad = f"infiniband_mad/umad{adapter * PORTS_PER_ADAPTER + number - 1}"
        self.name = "ethernet" if node is None else node_name(node)
        self.gid = ipaddress.IPv6Address("fe80::200:ff:fe00:1") if node is None else host.fabric.gid(node)
        self.lid = 0
        self.lmc = 0
        self.sm_lid = 0
        self.width = WIDTHS["4X"]
        self.speed = SPEEDS["2.5"]
        self.active = True
        self.pkeys = ["0xffff"]

    def refresh(self) -> None:
        """Copy what the subnet manager set on the port into sysfs and onto the wire."""
        fabric = self.host.fabric
        if self.node is not None:
            info = fabric.port_info(self.name)
            self.lid = int(info["Lid"])
            self.lmc = int(info["LMC"])
            self.sm_lid = int(info["SMLid"])
            self.width = WIDTHS[info["LinkWidthActive"]]
            extended = SPEEDS.get(info["LinkSpeedExtActive"].split()[0])
            self.speed = extended or SPEEDS[info["LinkSpeedActive"].split()[0]]
            self.active = info["LinkState"] == "Active"
            self.pkeys = re.findall(r"0x[0-9a-f]{4}", fabric.smpquery(self.name, "pkeytable"))[:PKEY_TABLE_SIZE]
            self.connect(up=self.active)
        self.write_sysfs()

    def connect(self, *, up: bool) -> None:
        pkeys = [int(pkey, 16) for pkey in self.pkeys]
        state = {"lid": self.lid, "lmc": self.lmc, "gid": self.gid.packed.hex(), "pkeys": pkeys, "up": up}
        self.host.fabric.control(ports={self.name: state})

    def write_sysfs(self) -> None:
        facts = {
            "lab_node": self.name,
            "lab_width": self.width,
            "lab_speed": self.speed,
            "link_layer": "Ethernet" if self.node is None else "InfiniBand",
            "lid": hex(self.lid),
            "lid_mask_count": self.lmc,
            "sm_lid": hex(self.sm_lid),
            "sm_sl": 0,
            "phys_state": "5: LinkUp",
            "rate": "10 Gb/sec (4X SDR)",
            "cap_mask": "0x50c048",
            "gids/0": self.gid.exploded,
            **{f"pkeys/{index}": pkey for index, pkey in enumerate(self.pkeys)},
            "state": "4: ACTIVE" if self.active else "1: DOWN",
        }
        self.host.write_sysfs(self.umad, {"ibdev": self.device, "port": self.number, "lab_node": self.name})
        self.host.write_sysfs(f"{self.host.adapter_directory(self.device)}/ports/{self.number}", facts)

    def raise_events(self, *events: Event) -> None:
        adapter = f"{self.host.name}/{self.device}"
        self.host.fabric.control(events=[(adapter, event, self.number) for event in events])

    def notice_changes(self, *events: Event) -> None:
        """Refresh, and raise the events an adapter would for what changed; then `events`, if the port is active."""
        before = copy.copy(self)
        self.refresh()
        changed = {
            Event.PORT_ERR: before.active and not self.active,
            Event.LID_CHANGE: before.lid != self.lid,
            Event.PKEY_CHANGE: before.pkeys != self.pkeys,
            Event.SM_CHANGE: before.sm_lid != self.sm_lid,
            Event.PORT_ACTIVE: self.active and not before.active,
        }
        due = [event for event, happened in changed.items() if happened]
        if self.active:
            due += events
        self.raise_events(*due)
