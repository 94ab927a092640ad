"""Jobs launch on sites that are drawn at random, and every answer is compared with the SA's own for that node."""

import random
from functools import partial

import pytest
import trio

from acmd.lookup.errors import ResolveError
from acmd.paths.qos import QosPolicy
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import sharing
from acmd.wire.path import PathRecord
from acmd.wire.question import Qos
from tests.unit.rig import Stopwatch, by_gid, gather
from tests.unit.test_sharing import start_cluster

NODES = 300
DAEMONS = 10
TCP = 0x0106_0000
SEEDS = range(16)


class WrongPath(AssertionError):
    pass


def draw_site(seed, chance):
    """The cabling, the links, the partitions, the routing engine and the policy. Returns the subnet and a P_Key."""
    subnet = Subnet(NODES, lmc=chance.choice([0, 0, 2]))
    sa = subnet.sa
    per_switch = chance.choice([4, 16, 40])
    cabled = chance.choice([subnet.ports, chance.sample(subnet.ports, len(subnet.ports))])
    for place, port in enumerate(cabled):
        port.switch = place // per_switch
    switches = range(NODES // per_switch + 1)

    for port in chance.sample(subnet.ports, chance.choice([0, 5, 60])):
        unusual = chance.choice([{"rate_code": 16}, {"mtu_code": 4}, {"is_virtual": True, "grh_required": True}])
        for name, value in unusual.items():
            setattr(port, name, value)
    share = chance.choice([0, 1 / 40, 0.3])
    sa.degraded = {(near, far): 7 for near in switches for far in range(NODES) if chance.random() < share}

    pkeys = chance.choice([[], [0x8001], [0x8001, 0x8002, 0x8003]])
    members = chance.choice([1, 0.8])
    for port in subnet.ports:
        own = [pkey & chance.choice([0xFFFF] * 9 + [0x7FFF]) for pkey in pkeys if chance.random() < members]
        port.pkeys = (0xFFFF, *own)
    sa.sl_by_partition = {pkey & 0x7FFF: chance.randrange(3) for pkey in pkeys}
    sa.sl_by_switches = chance.choice([None, lambda near, far: 4 * (abs(near - far) > 2)])

    sources, destinations = (set(chance.sample(range(NODES), 60)) for _ in range(2))
    rules = [
        lambda source, dest, service: 3 if source.number in sources and dest.number in destinations else None,
        lambda source, dest, service: 3 if 50_000 <= service - TCP < 52_000 else None,
    ]
    # The seeds take these in turn, so that a few of them are sure to have each.
    settings = [({}, None), ({}, rules[0]), (None, None), ({}, rules[1]), ({}, None)]
    sa.sl_by_service, sa.sl_rule = settings[seed % len(settings)]
    return subnet, chance.choice([0xFFFF, *pkeys[-1:]])


async def run_rank(rig, peers, pkey, chance):
    port = rig.host.devices["sim0"].port
    for number in peers:
        service = TCP + chance.choice([987, chance.randrange(1024, 61000)])
        path = await rig.as_kernel(by_gid(number, pkey=pkey, qos=Qos(service, 0)))
        own_pkey = next((each for each in port.pkeys if each | 0x8000 == pkey), pkey)
        true = rig.sa.path(port, PathRecord(node_gid(number), pkey=own_pkey, service_id=service))
        ours = None if isinstance(path, ResolveError) else path._replace(service_id=0)
        if ours != (true and PathRecord.decode(true)._replace(service_id=0)):
            raise WrongPath(f"from {port} to {number}: {path}, where the SA has {true and PathRecord.decode(true)}")


async def run_site(start, seed):
    """Two jobs, a minute apart. Returns how many ports have used another's table."""
    chance = random.Random(seed)
    random.seed(seed)
    subnet, pkey = draw_site(seed, chance)
    by_switch = sorted(subnet.ports[1:], key=lambda port: port.switch)
    ports = chance.choice([by_switch[50:70], by_switch[50:70], by_switch[50:130]])
    job = [port.number for port in chance.sample(ports, DAEMONS)]
    rigs = [await start(subnet=subnet, host=subnet.host(number), settle_s=0) for number in job]
    subnet.sa.latency_s = 0.03
    for _ in range(2):
        await trio.sleep(60)
        peers = chance.sample(range(NODES), 64)
        ranks = chance.choice([1, 4])
        await gather(*(partial(run_rank, rig, peers[at::ranks], pkey, chance) for rig in rigs for at in range(ranks)))
    users = sum(rig.port_report.sa_counters.shared_tables_used for rig in rigs)
    for rig in rigs:
        assert rig.daemon.counters.faults == 0
        rig.daemon.stop()
    return users


async def test_every_answer_is_the_sas_own(start, autojump_clock):
    users = [await run_site(start, seed) for seed in SEEDS]
    assert sum(map(bool, users)) > len(SEEDS) / 3  # Otherwise a daemon that shares nothing would pass.


def topic_without_the_switch(pkeys, qos, topic_of=sharing.topic_of, **fields):
    return topic_of(pkeys, qos, **fields | {"switch_lid": 1})


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(sharing, "topic_of", topic_without_the_switch), (QosPolicy, "service_matters", False)],
    ids=["sharing across switches", "ignoring the policy"],
)
async def test_planted_fault_is_caught(start, monkeypatch, owner, name, fault, autojump_clock):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(Exception) as caught:
        for seed in SEEDS:
            await run_site(start, seed)
    assert caught.group_contains(WrongPath)


@pytest.mark.parametrize("seed", range(4))
async def test_faults_and_clients_that_leave_hang_nobody_and_leak_nothing(start, seed, autojump_clock):
    chance = random.Random(seed)
    subnet = Subnet(300)
    subnet.sa.sl_by_service = chance.choice([None, {}, {1: 3}])
    for port in subnet.ports:
        port.pkeys = (0xFFFF, 0x8001, 0x8002)
    rigs = await start_cluster(start, subnet, [64, 65, 66])
    longest = [0]

    async def ask(rig):
        question = by_gid(chance.randrange(1, 310), pkey=chance.choice([0xFFFF, 0x8002]), qos=Qos(chance.randrange(2)))
        watch = Stopwatch()
        with trio.move_on_after(chance.choice([0.01, 0.3, 1000, 1000])):
            if chance.random() < 0.7:
                await rig.as_kernel(question, ipoib=chance.random() < 0.2)
            else:
                await rig.attempt(question, may_wait=chance.random() < 0.8)
        longest[0] = max(longest[0], watch.seconds)

    async with trio.open_nursery() as nursery:
        for _ in range(40):
            for _ in range(chance.choice([1, 5, 40])):
                nursery.start_soon(ask, chance.choice(rigs))
            await trio.sleep(chance.choice([0.001, 0.02, 0.1, 0.1, 0.5, 4, 900]))
            event = chance.randrange(14)
            if event == 0:
                await chance.choice(rigs).control(command="flush")
            elif event == 1:
                subnet.move_sm(0)
            elif event == 2:
                subnet.sa.silent = chance.random() < 0.4
            elif event == 3:
                subnet.sa.latency_s = chance.choice([0.001, 0.05, 0.6])
            elif event == 4:
                subnet.sa.loss = subnet.sa.busy = subnet.echo_loss = chance.choice([0, 0.2])
            elif event == 5:
                subnet.sa.tables = chance.choice(["yes", "yes", "refuse", "ignore", "cut"])
    subnet.sa.silent = False
    await trio.sleep(300)
    assert longest[0] < 100
    for rig in rigs:
        paths, resolver = rig.daemon.node.directory.active[0].paths, rig.daemon.resolver
        assert not (
            resolver._waiting or paths._turns or resolver._counters.faults or resolver._counters.lookups.pending
        )
        assert not paths._sa.window.requests and not any(group.listeners for group in paths.sharing._groups.values())
