"""The simulated subnet's ports, their addresses, and the paths between them as OpenSM would give them."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import ip_address

from acmd.wire.address import NAME, Address
from acmd.wire.ib import DEFAULT_PARTITION, EXACTLY, FULL_MEMBER, NO_GID, RATE_GBPS, Gid, partition
from acmd.wire.path import DGID, DLID, MASK_BITS, PathRecord

SUBNET_PREFIX = bytes.fromhex("fe80000000000000")
SUBNET_TIMEOUT = 18  # about a second
PORTS_PER_SWITCH = 32
_FIRST_GUID = 0x0002C90300000001
_FIRST_IP = ip_address("198.18.0.0")  # set aside for benchmarks


def node_gid(number: int) -> Gid:
    return SUBNET_PREFIX + (_FIRST_GUID + 2 * number).to_bytes(8, "big")


def node_ip(number: int) -> Address:
    return Address.of_ip((_FIRST_IP + number).packed)


def node_name(number: int) -> Address:
    return Address(NAME, b"node%05d" % number)


def number_of_gid(gid: Gid) -> int | None:
    number, odd = divmod(int.from_bytes(gid[8:], "big") - _FIRST_GUID, 2)
    return number if gid[:8] == SUBNET_PREFIX and not odd else None


def number_of_address(address: Address) -> int | None:
    """Return the node that has this address by default. `Topology.moved` can give it to another."""
    if address.is_ip:
        return int.from_bytes(address.value, "big") - int(_FIRST_IP)
    digits = address.value.removeprefix(b"node")
    return int(digits) if digits.isdigit() and node_name(int(digits)) == address else None


@dataclass(slots=True)
class SimPort:
    number: int
    lid: int
    switch: int = 0
    up: bool = True
    pkeys: tuple[int, ...] = (0xFFFF,)
    runs_ibacm: bool = True
    answers_arp: bool = True
    answers_echoes: bool = True
    mtu_code: int = 5  # 4096 bytes
    rate_code: int = 17  # 200 Gb/s
    grh_required: bool = False
    is_virtual: bool = False  # NVIDIA's SM gives the paths to and from a virtual port hop limit 2.
    description: bytes | None = None  # None stands for the usual one, such as "node00007 sim0".

    @property
    def gid(self) -> Gid:
        return node_gid(self.number)

    @property
    def guid(self) -> int:
        return int.from_bytes(self.gid[8:], "big")

    def reaches(self, other: SimPort, pkey: int) -> bool:
        """Say whether both ports are up and in the partition, and at least one is a full member."""
        ours, theirs = ([each for each in port.pkeys if partition(each) == partition(pkey)] for port in (self, other))
        full = any(each & FULL_MEMBER for each in ours + theirs)
        return self.up and other.up and bool(ours and theirs) and full


class Topology:
    """Node N has LID N + 1, the address 198.18.0.0 + N and the name nodeNNNNN, and is on switch N // 32."""

    def __init__(self, nodes: int, lmc: int) -> None:
        self.lmc = lmc
        self.ports = [SimPort(number, number + 1 << lmc, number // PORTS_PER_SWITCH) for number in range(nodes + 1)]
        self.moved: dict[Address, int] = {}
        self.aliases: dict[Gid, int] = {}  # Further GIDs of a node, or of ports that it is the router for.
        self.traffic: Counter[str] = Counter()  # The packets sent, by kind. The SA counts its own.
        self._index_lids()

    def _index_lids(self) -> None:
        self._by_lid = {port.lid: port for port in self.ports}

    def _port(self, number: int | None) -> SimPort | None:
        return self.ports[number] if number is not None and 0 <= number < len(self.ports) else None

    def port_with(self, gid: Gid) -> SimPort | None:
        return self._port(self.aliases.get(gid, number_of_gid(gid)))

    def port_at(self, lid: int) -> SimPort | None:
        return self._by_lid.get(lid >> self.lmc << self.lmc)

    def owner(self, address: Address) -> SimPort | None:
        return self._port(self.moved.get(address, number_of_address(address)))


@dataclass
class SimPaths:
    """The routing, the partitions' SLs and the QoS policy.

    Switches forward by destination, so what the routing decides depends on the source's switch and not on its port.
    `sl_rule` is a rule of the policy. It is given the source port, the destination port and the service ID, and
    returns the SL, or None to leave that to the other rules.
    """

    topology: Topology
    # These make up the policy.
    sl_by_service: dict[int, int] | None = None  # None means that QoS is off.
    sl_by_class: dict[int, int] = field(default_factory=dict)  # This applies only to a query that names a QoS class.
    sl_rule: Callable[[SimPort, SimPort, int], int | None] | None = None
    default_sl: int = 0
    # These do not.
    sl_by_partition: dict[int, int] = field(default_factory=dict)
    sl_by_switches: Callable[[int, int], int] | None = None  # This is added to the SL, as under torus-2QoS.
    # The routes that cross a degraded link have a rate code here, by the source's switch and the destination's number.
    degraded: dict[tuple[int, int], int] = field(default_factory=dict)
    drawn_sls: int = 1  # Above 1, each answer has one of that many SLs at random, as under dfsssp.
    errors: int = 0  # OpenSM logs one for each port that the asker can see and the table's partition lacks.
    chance: random.Random = field(default_factory=lambda: random.Random(1))

    @property
    def has_policy(self) -> bool:
        rules = self.sl_by_service or self.sl_by_class or self.sl_rule or self.default_sl
        return self.sl_by_service is not None and bool(rules)

    def path(self, port: SimPort, asked: PathRecord, mask: int = 0) -> bytes | None:
        """Return the true answer at this moment, or None if there is no path."""
        topology = self.topology
        port = topology.port_with(asked.sgid) or port
        dest = topology.port_at(asked.dlid) if asked.dgid == NO_GID else topology.port_with(asked.dgid)
        if dest is None or (asked.dlid and topology.port_at(asked.dlid) is not dest):
            return None
        pkey = asked.pkey or _first_common(port, dest)
        if not port.reaches(dest, pkey):
            return None
        sl = self._sl(port, dest, asked._replace(pkey=pkey), mask)
        if mask & MASK_BITS["sl"]:
            if asked.sl != sl and (self.has_policy or self.drawn_sls > 1):
                return None
            sl = asked.sl
        is_routed = asked.dgid != NO_GID and asked.dgid[:8] != port.gid[:8]
        return PathRecord(
            dgid=dest.gid if asked.dgid == NO_GID else asked.dgid,
            sgid=port.gid,
            dlid=asked.dlid or dest.lid,
            slid=asked.slid or port.lid,
            pkey=pkey,
            sl=sl,
            mtu=EXACTLY | min(port.mtu_code, dest.mtu_code),
            rate=EXACTLY | self._rate_code(port, dest),
            lifetime=EXACTLY | (0 if dest is port else SUBNET_TIMEOUT),
            reversible=True,
            hop_limit=255 if is_routed else 2 if port.is_virtual or dest.is_virtual else 0,
            service_id=asked.service_id,
        ).encode()

    def _rate_code(self, port: SimPort, dest: SimPort) -> int:
        between = self.degraded.get((port.switch, dest.number), port.rate_code)
        return min(port.rate_code, between, dest.rate_code, key=RATE_GBPS.__getitem__)

    def _sl(self, port: SimPort, dest: SimPort, asked: PathRecord, mask: int) -> int:
        if self.sl_rule and (sl := self.sl_rule(port, dest, asked.service_id)) is not None:
            return sl
        if self.drawn_sls > 1:
            return self.chance.randrange(self.drawn_sls)
        if mask & MASK_BITS["qos_class"] and asked.qos_class in self.sl_by_class:
            return self.sl_by_class[asked.qos_class]
        if self.has_policy:
            return (self.sl_by_service or {}).get(asked.service_id, self.default_sl)
        routed = self.sl_by_switches(port.switch, dest.switch) if self.sl_by_switches else 0
        return self.default_sl + routed + self.sl_by_partition.get(partition(asked.pkey), 0)

    def table(self, port: SimPort, asked: PathRecord, mask: int) -> bytes:
        """Return the paths to all ports. Most differ only in GID and LID, so each kind is worked out only once."""
        ends = [(each.gid, each) for each in self.topology.ports]
        aliases = self.topology.aliases.items()
        ends += [(gid, self.topology.ports[number]) for gid, number in aliases if gid[:8] == port.gid[:8]]
        models: dict[object, tuple[bytes | None, bool]] = {}
        paths = []
        for gid, dest in ends:
            sl = self._sl(port, dest, asked, mask)
            rate_code = self._rate_code(port, dest)
            kind = (sl, dest is port, dest.up, dest.pkeys, dest.mtu_code, rate_code, dest.is_virtual)
            if kind not in models:
                models[kind] = self.path(port, asked._replace(dgid=gid), mask), bool(_first_common(port, dest))
            model, visible = models[kind]
            if model:
                lid = dest.lid.to_bytes(2, "big")
                paths.append(model[: DGID.start] + gid + model[DGID.stop : DLID.start] + lid + model[DLID.stop :])
            else:
                self.errors += visible
        return b"".join(paths)


def _first_common(port: SimPort, dest: SimPort) -> int:
    """Return the first P_Key that the ports share, trying the default partition last, or 0 if there is none."""
    pkeys = sorted(filter(partition, port.pkeys), key=lambda pkey: partition(pkey) == DEFAULT_PARTITION)
    return next((pkey for pkey in pkeys if port.reaches(dest, pkey)), 0)
