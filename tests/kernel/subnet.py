"""The guest's subnet: five fakeib adapters, of which the node under test has two.

The SA and two peers that run no daemon each have an adapter and a network namespace of their own.
"""

import json
import re
from dataclasses import dataclass
from enum import IntEnum

from tests.kernel.guest import Guest, Program

# inside/sa.py marks each path with who asked for it.
SL_FROM_KERNEL_QUERY = 1
SL_FROM_ACMD = 2
DEFAULT_PKEY = 0xFFFF
PARTITION = 0x8001
CONTROLS = "/sys/module/fakeib/parameters"
NO_DAD = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad"


class Event(IntEnum):
    PORT_ACTIVE = 9
    PORT_DOWN = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13


def gid_of(lid: int) -> str:
    return f"fe80::2:0:0:{lid:x}"


@dataclass(frozen=True)
class Port:
    lid: int
    network: int = 0
    namespace: str = ""

    @property
    def gid(self) -> str:
        return gid_of(self.lid)

    @property
    def device(self) -> str:
        return f"fakeib{self.lid - 1}"

    @property
    def interface(self) -> str:
        return f"ib{self.lid - 1}"

    @property
    def ipv4(self) -> str:
        return f"10.0.{self.network}.{self.lid}"

    @property
    def ipv6(self) -> str:
        return f"fd00:{self.network}::{self.lid}"

    @property
    def ip(self) -> str:
        """The `ip` command on this port's node."""
        return f"ip -n {self.namespace}" if self.namespace else "ip"

    def event_command(self, event: Event, lid: int = 0) -> str:
        return f"echo {self.lid - 1} {event.value} {lid} >{CONTROLS}/event"


SM = Port(1, namespace="sm")
FIRST = Port(2, network=1)
SECOND = Port(3, network=2)
PEER = Port(4, network=1, namespace="peer")
OTHER_PEER = Port(5, network=1, namespace="other")
ELSEWHERE = (SM, PEER, OTHER_PEER)
IPOIB_PORTS = (FIRST, SECOND, PEER, OTHER_PEER)


@dataclass(frozen=True)
class PathQuery:
    asker: str
    slid: int
    dlid: int
    """The destination's usual LID, or 0 in a query for a table."""
    mask: int
    record: str


@dataclass(frozen=True)
class Packet:
    """A packet as the fabric saw it. See `kind_of` in inside/fakeib/wire.c."""

    kind: str
    slid: int
    source_qpn: int
    dlid: int
    dgid: str
    """All zero if it had no GRH."""
    pkey: int
    sl: int
    size: int
    taken: bool
    """Whether a queue pair at that LID got it."""

    @classmethod
    def parse(cls, line: str) -> "Packet":
        kind, slid, qpn, dlid, dgid, pkey, sl, size, taken = line.split()
        return cls(kind, int(slid), int(qpn), int(dlid), dgid, int(pkey), int(sl), int(size), taken == "1")


class Subnet:
    """The adapters, their IPoIB interfaces and the SA. What a test changes here lasts until the next `reset`."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._changed_ports: set[Port] = set()
        for port in ELSEWHERE:
            guest.run(f"ip netns add {port.namespace}; ip netns exec {port.namespace} sh -c '{NO_DAD}'")
        guest.run(NO_DAD)
        self.load_driver()

    def load_driver(self) -> None:
        self._guest.run("modprobe -a ib_uverbs ib_umad rdma_ucm ib_ipoib fakeib")
        # Moving an adapter makes its interface anew, under the first free name, so the interfaces go last.
        for port in ELSEWHERE:
            self._guest.run(f"rdma dev set {port.device} netns {port.namespace}")
        for port in ELSEWHERE:
            self._guest.run(f"ip link set {port.interface} netns {port.namespace}")
        self._sa = Program(self._guest, f"ip netns exec {SM.namespace} python3 -I /mnt/inside/sa.py {SM.device}")
        self.reset()

    def unload_driver(self) -> None:
        # IPoIB leaves its groups while there is still an SA to answer; otherwise rmmod waits out every retry.
        for port in IPOIB_PORTS:
            self._guest.run(f"{port.ip} link set {port.interface} down")
        self._guest.sleep(0.5)
        self._sa.close()
        self._guest.run("rmmod fakeib", timeout_s=20)

    def reset(self) -> None:
        """Gives each port its usual attributes and addresses, no neighbours, and an SA that answers."""
        self._sa.ask("reset")
        for port in self._changed_ports.copy():
            self.change_port(port, lid=port.lid, pkey=PARTITION, grh=0)
        self._changed_ports.clear()
        for port in IPOIB_PORTS:
            self._guest.run(
                f"{port.ip} -batch - <<END\n"
                f"link set {port.interface} down\n"
                f"address flush dev {port.interface}\n"
                f"link set {port.interface} up\n"
                f"address add {port.ipv4}/24 dev {port.interface}\n"
                f"address add {port.ipv6}/64 dev {port.interface}\n"
                "END"
            )
        for port in IPOIB_PORTS:
            self.wait_for_carrier(port, port.interface)
        self.take_packets("rc")

    def wait_for_carrier(self, port: Port, interface: str) -> None:
        # The state alone may still be that from before the link was taken down.
        show = f"{port.ip} link show {interface}"
        self._guest.wait_until(lambda: re.search("LOWER_UP.* state UP", self._guest.run(show)))

    def raise_event(self, port: Port, event: Event, lid: int = 0) -> None:
        self._guest.run(port.event_command(event, lid))

    def change_port(self, port: Port, *, quietly: bool = False, **attributes: int) -> None:
        """See `set_attribute` in inside/fakeib/adapter.c. The SA is not told. Quietly means with no event."""
        self._changed_ports.add(port)
        script = [f"echo {port.lid - 1} {name} {value} >{CONTROLS}/set" for name, value in attributes.items()]
        if not quietly:
            script += [port.event_command(Event.PKEY_CHANGE), port.event_command(Event.LID_CHANGE)]
        self._guest.run("\n".join(script))

    def require_grh(self, *ports: Port) -> None:
        """Makes these ports like virtual functions, under an SA that knows it."""
        self.set_sa(grh=[port.lid for port in ports])
        for port in ports:
            self.change_port(port, grh=1)

    def take_packets(self, kind: str) -> list[Packet]:
        """The packets of one kind since the last call for any: "echo", "rc", "arp", or "multicast" from a daemon.

        The fabric keeps only about the first thousand.
        """
        lines = self._guest.run(
            f'while page=$(cat {CONTROLS}/tap; echo .); [ "$page" != . ]; do printf %s "${{page%.}}"; done'
        )
        return [packet for packet in map(Packet.parse, lines.splitlines()) if packet.kind == kind]

    def set_sa(self, **settings: object) -> None:
        """See DEFAULTS in inside/sa.py."""
        self._sa.ask(json.dumps(settings))

    def members(self) -> dict[str, list[int]]:
        """The LIDs of the ports that have joined each multicast group at the SA, by MGID."""
        return self._sa.ask("groups")

    def take_path_queries(self) -> list[PathQuery]:
        """The path queries that the SA got from the node under test since the last call."""
        queries = [PathQuery(**query) for query in self._sa.ask("take")]
        return [query for query in queries if query.slid in (FIRST.lid, SECOND.lid)]
