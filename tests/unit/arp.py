"""The first half of a launch, on the simulator: every node finds every other's IPv4 address, as its kernel would."""

import random
from functools import partial

import trio

from acmd.addresses.overhearing import Overhearing
from acmd.host.interfaces import Neighbour
from acmd.lookup.context import Observer
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from tests.unit.rig import gather

IFINDEX = 1
ROUND_TRIP_S = 0.001
STARTS_WITHIN_S = 0.1
ROUTE_S = 0.1  # A rank resolves the route before it turns to its next peer, and a launch keeps the SA busy.


class Link:
    """One IPoIB partition, which loses nothing. Every node hears each broadcast."""

    def __init__(self, nodes):
        subnet = Subnet(nodes)
        self.networks = {number: subnet.host(number).network for number in range(1, nodes + 1)}
        self.overhearers = []
        self.broadcasts = 0

    def broadcast(self, sender):
        self.broadcasts += 1
        address = node_ip(sender)
        gid = node_gid(sender)
        for network in self.overhearers:
            network.hear_request(IFINDEX, address, gid)

    def learn(self, number, peer):
        self.networks[number].set_neighbour(IFINDEX, node_ip(peer), Neighbour(node_gid(peer), trio.current_time()))

    async def run_rank(self, number, peers):
        for peer in peers:
            if not self.networks[number].neighbour(IFINDEX, node_ip(peer)):
                self.broadcast(number)
                self.learn(peer, number)
                await trio.sleep(ROUND_TRIP_S)
                self.learn(number, peer)
            assert self.networks[number].neighbour(IFINDEX, node_ip(peer)).gid == node_gid(peer)
            await trio.sleep(ROUTE_S)

    async def run_node(self, number, ranks):
        peers = [peer for peer in self.networks if peer != number]
        random.shuffle(peers)
        await trio.sleep(random.uniform(0, STARTS_WITHIN_S))
        await gather(*(partial(self.run_rank, number, peers[rank::ranks]) for rank in range(ranks)))

    async def run_kernel(self, number, *, overhears):
        """Tell acmd's overhearing of each new neighbour, and broadcast its announcements."""
        network = self.networks[number]
        overhearing = Overhearing(network, Observer())

        async def announce(ifindex):
            self.broadcast(number)

        def changed(ifindex, address, old_gid, new):
            if new and new.gid != old_gid:
                overhearing.neighbour_found(ifindex, address, new)

        if overhears:
            self.overhearers.append(network)
            network.announce = announce
            overhearing.use_interfaces(network.interfaces)
        await gather(overhearing.run, partial(network.watch, lambda: None, changed))


async def broadcasts_in_a_launch(nodes, ranks, *, overhears):
    """How many all nodes send together, until each knows every other."""
    random.seed(1)
    link = Link(nodes)
    async with trio.open_nursery() as kernels:
        for number in link.networks:
            kernels.start_soon(partial(link.run_kernel, number, overhears=overhears))
        await trio.sleep(1)
        await gather(*(partial(link.run_node, number, ranks) for number in link.networks))
        kernels.cancel_scope.cancel()
    return link.broadcasts
