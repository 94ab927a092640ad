"""With default options and no restart, answers follow the fabric. The truth is what saquery says at that moment."""

import random
import time

import pytest

from tests.lab.client import Client, dst, lookup, lookups_in_turn, path, resolve, src
from tests.lab.clock import hurried, skip_time
from tests.lab.daemons import ACMD, WITHOUT_PYVERBS, has_joined, listens, start_acmd, start_ibacm
from tests.lab.fabric.nodes import hosts_file, node_ip, partition
from tests.lab.fabric.port import Event
from tests.lab.programs import sa_path, true_path
from tests.lab.waiting import becomes, stays, wait_for, within

BLUE = 0x8123
HOSTS = hosts_file(range(2, 9))
# An event takes a moment to reach the daemon. This is far below the age at which a recheck could hide a missed one.
EVENT_SECONDS = 1


class Watch:
    """Lookups of some nodes by IP and by GID, and of some LIDs."""

    def __init__(self, host, nodes, lids=()):
        self.host = host
        self.nodes = nodes
        self.lids = [*(host.fabric.lids()[node] for node in nodes), *lids]

    def answers(self):
        by_node = [request for node in self.nodes for request in (dst(node_ip(node)), path(dgid=node))]
        return lookups_in_turn(self.host, by_node + [path(dlid=lid) for lid in self.lids])

    def truth(self):
        by_node = [found for node in self.nodes for found in [sa_path(self.host, node)] * 2]
        return by_node + [sa_path(self.host, dlid=lid) for lid in self.lids]

    def assert_right(self):
        self.before = self.truth()
        assert self.answers() == self.before

    def assert_follows(self):
        """After a change that raises no event here, the first answers 10 s later are right."""
        before = self.before
        skip_time(10)
        self.assert_right()
        assert self.before != before, "the test changed nothing"

    def assert_recovers(self):
        """After an event, the port needs a moment to find the SA again."""
        truth = self.truth()
        assert truth != self.before, "the test changed nothing"
        becomes(self.answers, truth)


def watching(fabric, *nodes, lids=(), command=ACMD):
    watch = Watch(start_acmd(fabric.host(1), hosts=HOSTS, command=command).host, nodes, lids)
    watch.assert_right()
    return watch


# ---- Other nodes change, and this one gets no event ----


def test_a_peer_leaves_and_comes_back(fabric):
    watch = watching(fabric, 2)
    fabric.unlink(2)
    watch.assert_follows()
    fabric.relink(2)
    watch.assert_follows()


def test_a_peer_arrives(fabric):
    fabric.unlink(2)
    watch = watching(fabric, 2)
    fabric.relink(2)
    watch.assert_follows()


def test_a_peer_returns_with_another_lid(fabric):
    watch = watching(fabric, 2, lids=[100])
    fabric.unlink(2)
    fabric.restart_sm(lids={2: 100}, reregister=False)
    fabric.relink(2)
    watch.assert_follows()


def test_two_peers_swap_lids(fabric):
    watch = watching(fabric, 2, 3)
    fabric.swap_lids(2, 3, reregister=False)
    watch.assert_follows()


def test_a_peer_is_dropped_from_a_partition(make_fabric):
    fabric = make_fabric(partitions=partition(BLUE, [1, 2]))
    host = fabric.host(1)
    host.add_interface("ib0.8123", host.ports[0], "198.19.0.1/24", pkey=BLUE)
    start_acmd(host, hosts=HOSTS)
    requests = [
        [src("198.19.0.1"), dst(node_ip(2))],
        [path(dgid=2, pkey=BLUE)],
        [path(dlid=fabric.lids()[2], pkey=BLUE)],
    ]
    assert [lookup(host, *request) for request in requests] == [true_path(host, 2, pkey=BLUE)] * 3
    fabric.set_partitions(partition(BLUE, [1]))
    assert sa_path(host, 2, pkey=BLUE) is None
    skip_time(10)
    assert [lookup(host, *request) for request in requests] == [None] * 3
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)


def test_a_path_from_the_multicast_group_follows_a_peers_lid(fabric):
    peer = start_acmd(fabric.host(2), ready=has_joined).host
    host = start_acmd(fabric.host(1), "route_prot acm", ready=has_joined).host
    assert lookup(host, dst(peer.ip)).dlid == peer.lid
    fabric.restart_sm(lids={2: 100}, reregister=False)
    wait_for(lambda: has_joined(peer), "the peer to join again")
    skip_time(10)
    assert lookup(host, dst(peer.ip)).dlid == 100


# ---- This node's own port changes ----


def test_own_port_goes_down_and_up(fabric):
    daemon = start_acmd(fabric.host(1), hosts=HOSTS)
    watch = Watch(daemon.host, [2])
    watch.assert_right()
    fabric.set_faults(hold="path")
    with Client(daemon.host) as waiting:
        waiting.send(resolve(path(dgid=4)))
        wait_for(fabric.held_replies, "the query")
        fabric.unlink(1)
        assert within(EVENT_SECONDS, waiting.receive).path is None
    fabric.set_faults()
    assert within(1, watch.answers) == [None] * 3
    daemon.assert_idle()

    fabric.swap_lids(2, 3)
    fabric.relink(1)
    assert not {*watch.answers()} & {*watch.before}
    watch.assert_recovers()


def test_own_port_is_down_at_the_start(fabric):
    host = fabric.host(1)
    fabric.unlink(1)
    daemon = start_acmd(host, hosts=HOSTS, ready=listens)
    assert within(1, lambda: lookup(host, dst(node_ip(2)))) is None
    daemon.assert_idle()
    fabric.relink(1)
    becomes(lambda: lookup(host, dst(node_ip(2))), true_path(host, 2))
    wait_for(lambda: has_joined(host), "the join, and the host's own name", 10)


@pytest.mark.parametrize(
    ("command", "seconds"), [(ACMD, EVENT_SECONDS), ((*WITHOUT_PYVERBS, *ACMD), 10)], ids=["pyverbs", "no pyverbs"]
)
def test_own_lid_changes(fabric, command, seconds):
    watch = watching(fabric, 1, 2, command=command)
    fabric.restart_sm(lids={1: 100}, reregister=False)
    becomes(lambda: {*watch.answers()} & {*watch.before}, set(), seconds)
    watch.assert_recovers()


def test_own_partitions_change(make_fabric):
    fabric = make_fabric(partitions=partition(BLUE, [1, 2]))
    host = fabric.host(1)
    host.add_interface("ib0.8123", host.ports[0], "198.19.0.1/24", pkey=BLUE)
    start_acmd(host, hosts=HOSTS)

    def blue_path():
        return lookup(host, src("198.19.0.1"), dst(node_ip(2)))

    assert blue_path() == true_path(host, 2, pkey=BLUE)
    fabric.set_partitions(partition(BLUE, [2]))
    becomes(blue_path, None, EVENT_SECONDS)
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
    fabric.set_partitions(partition(BLUE, [2], limited=[1]))
    becomes(blue_path, true_path(host, 2, pkey=BLUE & 0x7FFF))


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_a_reply_from_before_an_event_is_not_believed(fabric, transport):
    host = start_acmd(fabric.host(1), f"sa_transport {transport}", ready=has_joined).host
    fabric.set_faults(hold="path")
    with Client(host) as waiting:
        waiting.send(resolve(path(dgid=2)))
        wait_for(fabric.held_replies, "the query")
        fabric.swap_lids(2, 3)
        time.sleep(0.3)
        fabric.set_faults()
        assert waiting.receive().path in (None, true_path(host, 2))
    assert lookup(host, path(dgid=2)) == true_path(host, 2)


def test_events_in_any_order_leave_it_serving(fabric):
    stock = start_ibacm(fabric.host(2)).host
    daemon = start_acmd(fabric.host(1), ready=has_joined)
    host = daemon.host
    chance = random.Random(1)
    descriptors = daemon.descriptors()
    expected = true_path(host, 3)
    events = [event for event in Event if event != Event.DEVICE_FATAL]
    for _ in range(50):
        host.ports[0].raise_events(*chance.choices(events, k=chance.randint(1, 4)))
        assert lookup(host, path(dgid=3)) in (None, expected)
    becomes(lambda: lookup(host, dst(stock.ip)), true_path(host, 2))
    stays(lambda: lookup(host, path(dgid=3)), expected, 0.5)
    becomes(lambda: daemon.descriptors() <= descriptors, True, 3)


# ---- The subnet manager changes ----


@pytest.mark.parametrize("transport", ["verbs", "umad"])
@pytest.mark.parametrize("node", [0, 6], ids=["restarts", "moves"])
def test_paths_joins_and_peers_recover_when_the_sm(fabric, node, transport):
    host, peer = (start_acmd(fabric.host(n), f"sa_transport {transport}", ready=has_joined).host for n in (1, 2))
    assert lookup(host, dst(peer.ip)) == true_path(host, 2)
    fabric.restart_sm(node, lids={2: 100})
    becomes(lambda: lookup(host, dst(peer.ip)), true_path(host, 2))
    becomes(lambda: lookup(host, path(dgid=3)), true_path(host, 3))
    becomes(lambda: lookup(peer, dst(host.ip6)), true_path(peer, 1))
    assert fabric.has_joined(1)
    assert fabric.has_joined(2)


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_an_sm_that_moved_with_no_event_is_found(fabric, transport):
    host = start_acmd(fabric.host(1), f"sa_transport {transport}", ready=has_joined).host
    fabric.move_sm_unannounced(6)
    expected = true_path(host, 3)
    with hurried():
        becomes(lambda: lookup(host, path(dgid=3)), expected, 20)
        wait_for(lambda: fabric.has_joined(1), "the join at the new SM", 10)
