"""Every kind of change and fault, mixed at random with client traffic. The promises are checked after each step."""

import math
import random
from collections import defaultdict
from functools import partial

import pytest
import trio

from acmd.paths import finder
from acmd.paths.confirmations import Confirmation, Confirmations
from acmd.serve.memo import Memo
from acmd.sim.model import node_gid, node_ip, number_of_gid
from acmd.sim.subnet import Subnet
from acmd.wire.path import PathRecord
from acmd.wire.question import Origin
from tests.unit.rig import Stopwatch, gather, ip_request, path_in, path_request

PEERS = range(2, 26)
OTHERS = range(31, 200)  # They come and go together, which changes the subnet's size.
SERVICES = {"lustre": 0x0106_0000 + 988, "ephemeral": 0x0106_0000 + 40_000}
RIGHT_WITHIN_S = 10
SL_MTU_AND_RATE_WITHIN_S = 15 * 60
REPLY_WITHIN_S = 15


class BrokenPromise(AssertionError):
    pass


def require(holds, promise):
    if not holds:
        raise BrokenPromise(promise)


def place_of(path):
    return path and (path.dgid, path.dlid, path.slid, path.pkey)


def treatment_of(path):
    return path and (path.sl, path.mtu, path.rate)


def service_of(kind, number):
    return SERVICES.get(kind, 0) + (number if kind == "ephemeral" else 0)


class Story:
    """Keeps, for each question, every answer that was once true and when it stopped being so."""

    def __init__(self, rig, clients, seed):
        self.rig, self.subnet, self.clients, self.chance = rig, rig.subnet, clients, random.Random(seed)
        self.questions = [(kind, number) for kind in ("ip", "gid", "lid", *SERVICES) for number in PEERS]
        self.true_until = defaultdict(dict)
        self.treated_until = defaultdict(dict)
        self.owned_until = defaultdict(dict)
        self.sa_healthy_since = trio.current_time()
        self.asked = self.succeeded = 0

    def truth(self, kind, number):
        owner = self.subnet.owner(node_ip(number)).number if kind == "ip" else number
        wanted = PathRecord(dlid=number + 1) if kind == "lid" else PathRecord(node_gid(owner))
        path = self.subnet.sa.path(
            self.subnet.ports[1], wanted._replace(pkey=0xFFFF, service_id=service_of(kind, number))
        )
        return path and PathRecord.decode(path)

    def note_truth(self):
        for question in self.questions:
            path = self.truth(*question)
            self.true_until[question][place_of(path)] = trio.current_time()
            self.treated_until[question][treatment_of(path)] = trio.current_time()
        for number in PEERS:
            self.owned_until[number][self.subnet.owner(node_ip(number)).number] = trio.current_time()

    def swap_lids(self, number):
        one, other = self.subnet.ports[number], self.subnet.ports[self.chance.choice(PEERS)]
        self.subnet.set_lids({one.number: other.lid, other.number: one.lid})

    def edit_policy(self, number):
        """QoS is switched on or off, or gets a rule on a service, on a destination or on all, with no event."""
        sl = self.chance.randrange(1, 8)
        rules = [
            None,
            lambda source, dest, service: sl if service == SERVICES["lustre"] else None,
            lambda source, dest, service: sl if dest.number == number else None,
            lambda source, dest, service: sl,
        ]
        self.subnet.sa.sl_rule = self.chance.choice(rules)
        self.subnet.sa.sl_by_service = {} if self.subnet.sa.sl_rule or self.chance.random() < 0.5 else None

    def resize(self, *, up):
        for number in OTHERS:
            self.subnet.ports[number].up = up

    def change(self):
        subnet, chance = self.subnet, self.chance
        self.note_truth()
        one, other = (subnet.ports[number] for number in chance.sample(PEERS, 2))
        peer_changes = [
            lambda: subnet.set_link(one.number, up=not one.up),
            lambda: self.swap_lids(one.number),
            lambda: subnet.set_pkeys(one.number, 0x8001 if one.pkeys == (0xFFFF,) else 0xFFFF),
            lambda: subnet.moved.update({node_ip(one.number): other.number}),
            lambda: setattr(one, "mtu_code", chance.choice([3, 4, 5])),
            lambda: setattr(one, "rate_code", chance.choice([7, 16, 17])),
            lambda: self.edit_policy(one.number),
            lambda: self.resize(up=chance.random() < 0.5),
        ]
        own = subnet.ports[1]
        own_events = [
            lambda: subnet.set_link(1, up=not own.up or chance.random() < 0.5),
            lambda: subnet.set_lids({1: chance.randrange(240, 260)}),
            lambda: subnet.set_pkeys(1, *chance.choice([(0xFFFF,), (0xFFFF, 0x8001)])),
            lambda: subnet.move_sm(chance.choice([0, 30])),
        ]
        faults = [
            {"silent": True},
            {"loss": 0.3},
            {"busy": 0.5},
            {"tables": "ignore"},
            {"tables": "cut"},
            {"latency_s": 0.3},
        ]
        roll = chance.random()
        if roll < 0.5:
            chance.choice(peer_changes)()
        elif roll < 0.7:
            chance.choice(own_events)()
            self.true_until.clear()  # an event drops paths; the owner of an address may still be an old one
        elif roll < 0.8:
            vars(subnet.sa).update(chance.choice(faults))
            subnet.echo_loss = chance.choice([0, 0.3])
            self.sa_healthy_since = None
        else:
            vars(subnet.sa).update(silent=False, loss=0, busy=0, tables="yes", latency_s=0.001)
            subnet.echo_loss = 0
            subnet.sa.redirect_to = chance.choice([0, 0, 999])
            self.sa_healthy_since = trio.current_time()

    async def ask(self, client, kind, number):
        request = {
            "ip": ip_request(number),
            "lid": path_request(dlid=number + 1),
        }.get(kind, path_request(dgid=node_gid(number), service_id=service_of(kind, number)))
        watch = Stopwatch()
        reply = await client.ask(request)
        require(reply and watch.seconds <= REPLY_WITHIN_S, "never silent")
        self.asked += 1
        if (path := path_in(reply)) is None:
            return None
        self.succeeded += 1
        require(path.slid == self.subnet.ports[1].lid and self.subnet.ports[1].up, "no path from before an own event")
        if kind == "ip":  # an address and its path age apart, so an old owner may come with a path that is current
            owner = number_of_gid(path.dgid)
            is_owner = self.subnet.owner(node_ip(number)).number == owner
            self.require_recent(is_owner, self.owned_until[number].get(owner))
            kind, number = "gid", owner
        truth = self.truth(kind, number)
        self.require_recent(place_of(path) == place_of(truth), self.true_until[kind, number].get(place_of(path)))
        sa_answers = self.sa_healthy_since is not None and trio.current_time() - self.sa_healthy_since > REPLY_WITHIN_S
        if sa_answers and treatment_of(path) != treatment_of(truth):
            true_until = self.treated_until[kind, number].get(treatment_of(path), -math.inf)
            age_s = trio.current_time() - true_until
            require(age_s < SL_MTU_AND_RATE_WITHIN_S, "its SL, MTU and rate were true within 15 minutes")
        return path

    @staticmethod
    def require_recent(is_true, true_until):
        recent = true_until is not None and trio.current_time() - true_until < RIGHT_WITHIN_S
        require(is_true or recent, "every answer was true within 10 s")

    async def ask_some(self, questions):
        return await gather(*(partial(self.ask, c, *q) for c, q in zip(self.clients, questions, strict=False)))

    async def step(self):
        self.change()
        await trio.sleep(0.001)
        before, asked, watch = self.rig.sa_requests, self.asked, Stopwatch()
        for _ in range(self.chance.randrange(4)):
            await self.ask_some(self.chance.sample(self.questions, len(self.clients)))
            await trio.sleep(self.chance.choice([0, 0.3, 2, 7, 10.5, 10.5, 500]))
        if self.sa_healthy_since is not None and trio.current_time() - watch.seconds - self.sa_healthy_since > 10:
            allowed = self.asked - asked + 16  # Joins, probes, checks and tries for a random SL.
            require(self.rig.sa_requests - before <= allowed, "never more SA load than with no daemon")
            if self.chance.random() < 0.3:
                await self.settle()

    async def settle(self):
        """Let earlier work end; then a few questions must be answered exactly 10 s on, in use or not."""
        await trio.sleep(70)
        before = self.rig.sa_requests
        await trio.sleep(self.chance.choice([30, 1000]))
        require(self.rig.sa_requests == before, "an idle node sends nothing")
        questions = self.chance.sample(self.questions, 3)
        await self.ask_some(questions)
        self.note_truth()
        self.swap_lids(questions[0][1])

        every_s = self.chance.choice([0.25, RIGHT_WITHIN_S])

        async def keep_asking(client, question):
            watch = Stopwatch()
            while watch.seconds < RIGHT_WITHIN_S:
                await self.ask(client, *question)
                await trio.sleep(every_s)
            require(place_of(await self.ask(client, *question)) == place_of(self.truth(*question)), "right within 10 s")

        await gather(*(partial(keep_asking, *pair) for pair in zip(self.clients, questions, strict=False)))


async def tell(start, seed, steps=120):
    random.seed(seed)
    rig = await start(subnet=Subnet(OTHERS[-1]))
    story = Story(rig, [await rig.connect() for _ in range(6)], seed)
    for _ in range(steps):
        await story.step()
    return story


@pytest.mark.parametrize("seed", range(6))
async def test_promises_hold(start, seed, autojump_clock):
    story = await tell(start, seed)
    assert story.succeeded > 300  # or refusing everything would pass


@pytest.mark.parametrize(
    ("owner", "method", "fault", "promise"),
    [
        (finder, "CONFIRMED_FOR_S", 12, "within 10 s"),
        (Confirmations, "latest", lambda *_: Confirmation(trio.current_time(), Origin.ECHO), "within 10 s"),
        (finder, "SA_AGE_S", 1500, "within 15 minutes"),
        (Memo, "expire", lambda *_: None, "within 10 s"),
        (Memo, "clear", lambda *_: None, "own event|within 10 s"),
    ],
)
async def test_planted_fault_is_caught(start, monkeypatch, owner, method, fault, promise, autojump_clock):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(Exception) as caught:
        for seed in range(6):
            await tell(start, seed)
    assert caught.group_contains(BrokenPromise, match=promise)
