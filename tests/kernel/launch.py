"""Launches of made-up peers, for which one real peer speaks, and the node's neighbour table meanwhile."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from acmd.lookup.terms import CONFIRMED_FOR_S
from acmd.wire.rtnetlink import GROUPS
from tests.kernel.clients import path_request, without_socket
from tests.kernel.guest import Guest, Program
from tests.kernel.subnet import FIRST, PEER, Event, Port

SYSCTLS = Path(__file__).parents[2] / "conf/10-acmd.conf"
LINUX_DEFAULTS = "net.ipv4.neigh.default.gc_thresh2 = 512\nnet.ipv4.neigh.default.gc_thresh3 = 1024"
OUR_MARK = 197
# The node's own address in the made-up peers' subnet, the first of them, and an address that no node has.
OWN = "10.1.0.2"
CROWD = IPv4Address("10.1.128.0")
NOBODY = "10.1.0.99"


@contextmanager
def table_limits(guest: Guest, settings: str) -> Iterator[None]:
    """Applies the lines of a sysctl file."""
    apply = "sysctl -q -p - <<'END'\n{}\nEND".format
    before = guest.run("sysctl net.ipv4.neigh.default.gc_thresh2 net.ipv4.neigh.default.gc_thresh3")
    guest.run(apply(settings))
    try:
        yield
    finally:
        guest.run(apply(before))


@contextmanager
def crowd_subnet(guest: Guest, prefix: int = 16) -> Iterator[None]:
    """Puts the node in the made-up peers' subnet. The real peer answers for them all."""
    route = f"{CROWD}/17 dev {PEER.interface} table local"
    guest.run(f"ip address add {OWN}/{prefix} dev {FIRST.interface}")
    guest.run(f"{PEER.ip} address add 10.1.0.4/16 dev {PEER.interface}; {PEER.ip} route add local {route}")
    try:
        yield
    finally:
        guest.run(f"{PEER.ip} route delete local {route}")


def on(port: Port, command: str) -> str:
    return f"ip netns exec {port.namespace} {command}" if port.namespace else command


def requests(target, first, count: int = 1, step: int = 1, *, own: bool = False, interface: str = "", port=PEER) -> str:
    """The command that broadcasts them. See inside/arp_requests.c."""
    hardware = "own" if own else "made-up"
    return on(port, f"arp_requests {interface or port.interface} {target} {first} {count} {step} {hardware}")


def our_entries(guest: Guest, interface: str = "") -> Counter[str]:
    """How many entries with acmd's mark the node has, by state."""
    where = f"dev {interface}" if interface else ""
    lines = guest.run(
        f"ip -4 neighbour show proto {OUR_MARK} nud all {where} |"
        """ awk '{n[match($0, /[A-Z]+/) ? substr($0, RSTART, RLENGTH) : "NONE"]++} END {for (s in n) print s, n[s]}'"""
    )
    return Counter({state: int(count) for state, count in map(str.split, lines.splitlines())})


def packets_sent(guest: Guest, interface: str = FIRST.interface) -> int:
    """All that IPoIB has sent, which is an upper bound on its broadcasts."""
    return int(guest.run(f"cat /sys/class/net/{interface}/statistics/tx_packets"))


def cpu_s(guest: Guest) -> float:
    """The processor time that acmd has used, in all its threads and in the kernel on their behalf."""
    return int(guest.run("grep usage_usec /sys/fs/cgroup/system.slice/acmd.service/cpu.stat").split()[1]) / 1e6


@dataclass(frozen=True)
class Resolved:
    resolved: int
    seconds: float


def resolve_addresses(guest: Guest, first, count: int, port: Port = FIRST) -> Resolved:
    """As 16 ranks would. See inside/address_timer.c."""
    return Resolved(**json.loads(guest.run(without_socket(f"address_timer {first} {count} 16", port), timeout_s=200)))


def set_neighbours(count: int, state: str) -> str:
    """The command that gives so many made-up peers an entry in that state, with the real peer's hardware address."""
    hardware = f"$({PEER.ip} -brief link show {PEER.interface} | awk '{{print $3}}')"
    line = f"neighbour replace 10.1.%d.%d dev {FIRST.interface} nud {state} lladdr %s\\n"
    program = f'BEGIN {{for (n = 0; n < {count}; n++) printf "{line}", 128 + n / 256, n % 256, hardware}}'
    return f"awk -v hardware={hardware} '{program}' | ip -batch -"


def _event_queue(guest: Guest) -> tuple[int, int]:
    """The bytes that wait on acmd's socket for the kernel's events, and how many events the socket has lost."""
    sockets = (line.split() for line in guest.run("cat /proc/net/netlink").splitlines())
    ((waiting, lost),) = ((each[4], each[8]) for each in sockets if each[1] == "0" and int(each[3], 16) == GROUPS)
    return int(waiting), int(lost)


def wait_until_events_are_read(guest: Guest) -> None:
    guest.wait_until(lambda: _event_queue(guest)[0] == 0)


@dataclass(frozen=True)
class Burst:
    cpu_s: float
    lost: int
    hits: int
    longest_hit_s: float


def event_burst(guest: Guest, pid: int, command: str, *, with_hits: bool = True) -> Burst:
    """Runs the command while acmd is stopped, and then lets it find all the events at once. See inside/hit_timer.c.

    The peer's confirmation runs out while the events are being read, so one of the hits waits for an echo. The port is
    restarted beforehand, which makes that echo the dearest kind: its first, for which it opens a queue pair.
    """
    lost = _event_queue(guest)[1]
    guest.run(f"{FIRST.event_command(Event.SM_CHANGE)}; sleep 1")
    guest.run(f"acmctl flush {PEER.gid}; ib_acme -f g -s {FIRST.gid} -d {PEER.gid}; kill -STOP {pid}")
    confirmed_at = guest.now()
    try:
        guest.run(f"{command}; sleep 0.3", timeout_s=15)
        if with_hits:
            guest.sleep(confirmed_at + CONFIRMED_FOR_S - 0.4 - guest.now())
        timer = Program(guest, f"hit_timer {path_request(PEER).hex()}" if with_hits else "cat")
        before_s = cpu_s(guest)
    finally:
        guest.run(f"kill -CONT {pid}")
    with closing(timer):
        wait_until_events_are_read(guest)
        timed = {"hits": 0, "longest_s": 0}
        if with_hits:
            timer.hear()
            timed = timer.ask("")
            assert timed["refusals"] == 0
    guest.sleep(0.05)
    return Burst(cpu_s(guest) - before_s, _event_queue(guest)[1] - lost, timed["hits"], timed["longest_s"])
