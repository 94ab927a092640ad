"""The subnets and OpenSM settings under which acmd must give the SA's own answer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tests.lab.fabric.nodes import LIMITED_DEFAULT_PARTITION, guid2lid, partition, port_guid
from tests.lab.fabric.topologies import FIRST_TORUS_GUID, ROUTER_GUID, fat_tree, torus

NODES = 150
BLUE = 0x8123
TCP_SERVICES = 0x0106 << 16
FIRST_PORT = 20000
FAR_PREFIX = 0xFEC0_0000_0000_0002
SIDE = 5

QOS = "qos TRUE\n"
TREE = fat_tree(NODES)
TORUS = torus(SIDE, 2)
TORUS_2QOS = f"""torus {SIDE} {SIDE} 1
xp_link {FIRST_TORUS_GUID:#x} {FIRST_TORUS_GUID + 1:#x}
yp_link {FIRST_TORUS_GUID:#x} {FIRST_TORUS_GUID + SIDE:#x}
"""


def policy(
    rule: str, level: str = "sl: 3\nmtu-limit: 3\nrate-limit: 2\npacket-life: 12", **groups: Iterable[int]
) -> str:
    """Paths that match the rule get that QoS level. The rule may name `groups`, each of which lists nodes."""
    listed = "".join(
        f"port-group\nname: {name}\nport-guid: {', '.join(hex(port_guid(node)) for node in nodes)}\nend-port-group\n"
        for name, nodes in groups.items()
    )
    port_groups = f"port-groups\n{listed}end-port-groups" if groups else ""
    return f"""{port_groups}
qos-levels
    qos-level
        name: DEFAULT
        sl: 0
    end-qos-level
    qos-level
        name: other
        {level}
    end-qos-level
end-qos-levels
qos-match-rules
    qos-match-rule
        {rule}
        qos-level-name: other
    end-qos-match-rule
end-qos-match-rules
"""


@dataclass(frozen=True)
class Configuration:
    subnet: Mapping[str, object]  # the arguments of Fabric
    pkey: int = 0xFFFF
    refuses_another_sl: bool = False  # With QoS on, the SA does, so librdmacm is sent on to the kernel.
    aliases: bool = False  # some peers get alias GUIDs, which are asked for too
    far_gids: list[bytes] = field(default_factory=list)  # to ask for, in other subnets
    most_queries: int | None = None  # single ones, in two launches by address or GID
    varies: str = ""  # a field in which the SA's answers must differ, or the configuration shows nothing


def on(cabling: str, opensm_options: str = "", **arguments: object) -> dict[str, object]:
    return {"cabling": cabling, "opensm_options": opensm_options, **arguments}


def routed_by(engine: str) -> str:
    return f"routing_engine {engine},no_fallback\n"


CONFIGURATIONS = {
    "default": Configuration(on(TREE), most_queries=64),
    "mixed rates": Configuration(
        on(fat_tree(NODES, slow_every=7), "enable_quirks TRUE\nrouting_engine updn"), most_queries=64, varies="mtu"
    ),
    "LMC 2": Configuration(on(TREE, "lmc 2"), most_queries=64),
    "SM at a high LID": Configuration(on(TREE, files={"guid2lid": guid2lid({0: 0xA000})})),
    "tenant": Configuration(on(TREE, partitions=partition(BLUE, range(1, 65))), BLUE),
    "limited": Configuration(
        on(
            TREE,
            default_partition=LIMITED_DEFAULT_PARTITION,
            partitions=partition(BLUE, full=range(2, 120, 2), limited=range(1, 120, 2)),
        ),
        BLUE,
    ),
    "QoS, no policy": Configuration(on(TREE, QOS), most_queries=64),
    "two partitions with SLs": Configuration(
        on(TREE, QOS, partitions="a=0x122, sl=1 : ALL_CAS=full;\nb=0x123, sl=2 : ALL_CAS=full;\n"),
        BLUE,
        most_queries=64,
    ),
    "QoS by P_Key": Configuration(
        on(TREE, QOS, partitions=partition(BLUE, range(NODES + 1)), qos_policy=policy("pkey: 0x123")),
        BLUE,
        refuses_another_sl=True,
    ),
    "QoS by service": Configuration(
        on(
            TREE,
            QOS,
            qos_policy=policy(f"service-id: {TCP_SERVICES + FIRST_PORT:#x}-{TCP_SERVICES + FIRST_PORT + 75:#x}"),
        ),
        refuses_another_sl=True,
    ),
    "lash": Configuration(on(TORUS, routed_by("lash")), varies="sl"),
    "dfsssp": Configuration(on(TORUS, QOS + routed_by("dfsssp")), refuses_another_sl=True, varies="sl"),
    "nue": Configuration(on(TORUS, QOS + routed_by("nue") + "nue_max_num_vls 4"), refuses_another_sl=True, varies="sl"),
    "torus-2QoS": Configuration(
        on(TORUS, QOS + routed_by("torus-2QoS") + "torus_config torus.conf", files={"torus.conf": TORUS_2QOS}),
        varies="sl",
    ),
    "ftree": Configuration(on(fat_tree(95), routed_by("ftree")), most_queries=64),
    "subnet prefix": Configuration(on(fat_tree(95), "subnet_prefix 0xfec0000000000001"), most_queries=64),
    "alias GUIDs": Configuration(on(fat_tree(95)), aliases=True, most_queries=64),
    "router": Configuration(
        on(
            fat_tree(95, router=True),
            "prefix_routes_file routes.conf",
            files={"routes.conf": f"{FAR_PREFIX:#x} {ROUTER_GUID:#x}\n"},
        ),
        far_gids=[(FAR_PREFIX << 64 | guid).to_bytes(16, "big") for guid in range(1, 21)],
        most_queries=64,
        varies="hops",
    ),
}
