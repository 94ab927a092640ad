"""Cablings in ibsim's format, for `Fabric(cabling=...)`. Each has the adapters of nodes 0 to N, one port each."""

from collections import defaultdict
from collections.abc import Collection

from tests.lab.fabric.nodes import node_name, port_guid

HOSTS_PER_LEAF = 32
SPINES = 2
PLAIN_LINK = "4xSDR"
FAST_LINK = "4xHDR"
SLOWER_LINKS = ("4xEDR", "4xQDR", "1xSDR", "4xFDR")
CONNECTX_6 = 0x101B
TAVOR = 0x5A44  # under `enable_quirks`, OpenSM gives its paths an MTU of 1024
ROUTER_GUID = 0x0002C90400000001
FIRST_TORUS_GUID = 0x200000


def _switch(name: str, ports: int, links: list[str]) -> str:
    return f'Switch {ports} "{name}"\n' + "".join(links)


def _link(port: int, peer: str, peer_port: int, speed: str = PLAIN_LINK) -> str:
    """One of a switch's links."""
    return f'[{port}] "{peer}"[{peer_port}] # lid 0 {speed}\n'


def _uplink(switch: str, port: int, speed: str) -> str:
    return f'[1] "{switch}"[{port}] # lid 0 lmc 0 "" lid 0 {speed}\n'


def _adapter(node: int, switch: str, port: int, speed: str = PLAIN_LINK, device: int = CONNECTX_6) -> str:
    identity = f"vendid=0x2c9\ndevid={device:#x}\ncaguid={port_guid(node) - 1:#x}\n"
    return f'{identity}Hca 1 "{node_name(node)}"\n{_uplink(switch, port, speed)}'


def fat_tree(
    nodes: int,
    *,
    hosts_per_leaf: int = HOSTS_PER_LEAF,
    slow_every: int = 0,
    slow_uplinks: Collection[tuple[int, int]] = (),
    router: bool = False,
) -> str:
    """Two levels. With `slow_every`, links are fast but for that share of the nodes, of which a third are Tavors.

    With `slow_uplinks`, links are fast but for those between these leaves and spines.
    """
    usual = FAST_LINK if slow_every or slow_uplinks else PLAIN_LINK
    uplinks = defaultdict(lambda: usual, dict.fromkeys(slow_uplinks, SLOWER_LINKS[0]))
    leaves = range(nodes // hosts_per_leaf + 1)
    below_leaf: list[list[str]] = [[] for _ in leaves]
    records = []
    for node in range(nodes + 1):
        leaf, place = divmod(node, hosts_per_leaf)
        speed = usual
        device = CONNECTX_6
        if slow_every and node > 1 and node % slow_every == 0:
            speed = SLOWER_LINKS[node // slow_every % len(SLOWER_LINKS)]
            device = TAVOR if node % (3 * slow_every) == 0 else CONNECTX_6
        records.append(_adapter(node, f"leaf{leaf}", place + 1, speed, device))
        below_leaf[leaf].append(_link(place + 1, node_name(node), 1, speed))
    for leaf in leaves:
        above = [
            _link(hosts_per_leaf + 1 + spine, f"spine{spine}", leaf + 1, uplinks[leaf, spine])
            for spine in range(SPINES)
        ]
        records.append(_switch(f"leaf{leaf}", hosts_per_leaf + SPINES, below_leaf[leaf] + above))
    spare_port = len(leaves) + 1
    for spine in range(SPINES):
        links = [_link(leaf + 1, f"leaf{leaf}", hosts_per_leaf + 1 + spine, uplinks[leaf, spine]) for leaf in leaves]
        if router and spine == 0:
            links.append(_link(spare_port, "router", 1, usual))
        records.append(_switch(f"spine{spine}", spare_port, links))
    if router:
        records.append(f'rtguid={ROUTER_GUID - 1:#x}\nRt 1 "router"\n{_uplink("spine0", spare_port, usual)}')
    return "\n".join(records)


def torus(side: int, hosts_per_switch: int) -> str:
    """A square torus. The switch at (x, y) has the GUID FIRST_TORUS_GUID + side * y + x."""
    adapters = []
    switches = []
    for at in range(side * side):
        y, x = divmod(at, side)
        around = [(x + 1, y, 2), (x - 1, y, 1), (x, y + 1, 4), (x, y - 1, 3)]
        links = [
            _link(port, f"ring{row % side * side + column % side}", far_port)
            for port, (column, row, far_port) in enumerate(around, 1)
        ]
        for node in range(at * hosts_per_switch, (at + 1) * hosts_per_switch):
            port = len(links) + 1
            links.append(_link(port, node_name(node), 1))
            adapters.append(_adapter(node, f"ring{at}", port))
        switches.append(f"switchguid={FIRST_TORUS_GUID + at:#x}\n{_switch(f'ring{at}', len(links), links)}")
    return "\n".join(adapters + switches)
