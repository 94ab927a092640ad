"""The addresses of IPoIB interfaces are the daemon's own, as they come and go."""

import signal

from tests.lab.client import Client, dst, lookup, src
from tests.lab.daemons import start_acmd
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip, partition
from tests.lab.fabric.port import Event
from tests.lab.programs import true_path
from tests.lab.waiting import becomes

BLUE = 0x8123
PREFIX = 0xFEC0_0000_0000_0001
HOSTS = hosts_file([2])


def paths_from(host, sources):
    with Client(host) as client:
        return [client.ask(src(source), dst(node_ip(2))).path for source in sources]


def test_addresses_of_every_kind_come_and_go(shared_fabric):
    host = shared_fabric.host(1)
    added = ["198.19.0.1/24 dev ib0", "198.19.0.2/24 dev ib0", "2001:2:0:1::1/64 dev ib0", "fe80::77/64 dev ib0"]
    extras = ["", "label ib0:web", "nodad", "nodad"]
    sources = [line.partition("/")[0] for line in added]
    add = [f"address add {line} {extra}" for line, extra in zip(added, extras, strict=True)]
    host.configure(*add)
    start_acmd(host, hosts=HOSTS)
    assert paths_from(host, sources) == [true_path(host, 2)] * 4

    host.configure(*(f"address del {line}" for line in reversed(added)))
    becomes(lambda: paths_from(host, sources), [None] * 4, 2)
    host.configure(*add)
    becomes(lambda: paths_from(host, sources), [true_path(host, 2)] * 4, 2)


def test_a_child_interface_brings_its_partition(make_fabric):
    host = start_acmd(make_fabric(partitions=partition(BLUE, [1, 2])).host(1), hosts=HOSTS).host
    host.add_interface("ib0.8123", host.ports[0], "198.19.0.1/24", pkey=BLUE)
    sources = ["198.19.0.1", host.ip]
    becomes(lambda: paths_from(host, sources), [true_path(host, 2, pkey=BLUE), true_path(host, 2)], 3)
    host.configure("link del ib0.8123")
    becomes(lambda: paths_from(host, sources), [None, true_path(host, 2)], 2)


def test_an_address_moves_between_ports(shared_fabric):
    host = shared_fabric.host(1)
    (other,) = host.plug(1, 8)
    host.add_interface("ib1", other)
    start_acmd(host, hosts=HOSTS)
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
    host.configure(f"address add {host.ip}/16 dev ib1", f"address del {host.ip}/16 dev ib0")
    becomes(lambda: lookup(host, dst(node_ip(2))), true_path(host, 2, sgid=other.gid), 2)
    assert paths_from(host, [host.ip]) == [true_path(host, 2, sgid=other.gid)]


def test_thousands_of_changes_that_overflow_netlink_are_all_found(shared_fabric):
    daemon = start_acmd(shared_fabric.host(1), hosts=HOSTS)
    host = daemon.host
    sources = [f"198.19.{n // 250}.{n % 250 + 1}" for n in range(3000)]

    def has_overflowed():
        return any(int(line.split()[8]) for line in host.run("cat", "/proc/net/netlink").stdout.splitlines()[1:])

    daemon.process.send_signal(signal.SIGSTOP)
    for _ in range(100):  # noise, of which the buffer holds tens of thousands of events
        host.configure(*[f"route {verb} 198.19.255.1/32 dev ib0" for verb in ("add", "del")] * 2500)
        if overflowed := has_overflowed():
            break
    host.configure(*(f"address add {source}/32 dev ib0" for source in sources), f"address del {host.ip}/16 dev ib0")
    daemon.process.send_signal(signal.SIGCONT)

    assert overflowed, "the test did not overflow the daemon's socket"
    becomes(lambda: paths_from(host, [sources[-1], host.ip]), [true_path(host, 2), None])
    assert set(paths_from(host, sources)) == {true_path(host, 2)}


def test_addresses_outlive_a_change_of_the_subnet_prefix(fabric):
    host = start_acmd(fabric.host(1), hosts=f"{node_ip(2)} {node_gid(2, PREFIX)}").host
    fabric.set_opensm_options(f"subnet_prefix {PREFIX:#x}")
    (port,) = host.ports
    port.gid = fabric.gid(1)
    port.notice_changes(Event.CLIENT_REREGISTER)
    # IPoIB takes on the new prefix a moment later, and sends no rtnetlink message.
    host.write_sysfs("net/ib0", {"address": f"80:00:00:48:{port.gid.packed.hex(':')}"})
    expected = true_path(host, dgid=fabric.gid(2), sgid=port.gid)
    becomes(lambda: paths_from(host, [host.ip]), [expected])
