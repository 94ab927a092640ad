"""acmd gives the SA's own answer, in every byte, for every peer, under many OpenSM configurations.

Each kind of client meets a fresh daemon and makes two launches, the second to ephemeral TCP ports. The reference is
the single query that this client would have sent with no daemon.
"""

import functools
import ipaddress

import pytest

from tests.lab.agreement import questions
from tests.lab.agreement.configurations import CONFIGURATIONS, FIRST_PORT, TCP_SERVICES
from tests.lab.agreement.questions import PATH_RECORD, Record
from tests.lab.client import ACME_SOCKET, PATH, RDMACM_SOCKET, Client, dst, entry, src
from tests.lab.costs import start_slowed
from tests.lab.daemons import address_lines
from tests.lab.fabric.faults import GET
from tests.lab.fabric.nodes import node_ip
from tests.lab.fabric.subnet import Fabric

OWN_IP = "198.19.0.1"
NODE_RECORD = 0x11
NODE_RECORD_SIZE = 112
FULL_MEMBER = 0x8000
MOST_ERRORS = 8  # a partition's table costs one for each port that the asker sees and the partition lacks
DRAWS = 200
FIRST_EPHEMERAL_PORT = 40000


class Subnet:
    """Node 1's view of a running configuration: all that it could ask for, and what the SA says to that."""

    def __init__(self, host, configuration, sa):
        fabric = host.fabric
        self.fabric = fabric
        self.configuration = configuration
        self.host = host
        self.sa = sa
        self.reference = functools.cache(self.ask_sa)

        visible = sa.table(NODE_RECORD, NODE_RECORD_SIZE)  # switches too
        gids = [*configuration.far_gids]
        if configuration.aliases:
            gids += [fabric.add_alias(node, n, node << 8 | n).packed for node in range(2, 12) for n in (1, 2)]
        gids += [fabric.gid(node).packed for node in range(fabric.nodes + 1)]
        gids += [self.host.gid.packed[:8] + record[24:32] for record in visible]
        self.gids = list(dict.fromkeys(gids))
        self.ips = {gid: node_ip(2 + n) for n, gid in enumerate(self.gids) if gid != self.host.gid.packed}
        lids = {int.from_bytes(record[:2], "big") for record in visible}
        self.lids = sorted(lids.union(*fabric.lid_ranges().values()))

    def ask_sa(self, question):
        reply = self.sa.ask(GET, PATH_RECORD, question.mask, question.record.packed())
        return reply and Record.parse(reply)

    def launch(self, kind, number):
        own_gid = self.host.gid.packed
        pkey = self.configuration.pkey
        if kind == "LID":
            return [questions.by_lid(self.host.lid, lid, pkey) for lid in self.lids]
        if kind == "IPoIB":
            return [questions.from_ipoib(own_gid, gid, pkey) for gid in self.gids]
        first_service = TCP_SERVICES + (FIRST_PORT, FIRST_EPHEMERAL_PORT)[number]
        gids = self.ips if kind == "librdmacm" else self.gids
        return [questions.from_rdma_cm(own_gid, gid, pkey, first_service + n) for n, gid in enumerate(gids)]

    def start_acmd(self):
        partition = self.configuration.pkey | FULL_MEMBER
        own_pkey = next(pkey for pkey in self.host.ports[0].pkeys if int(pkey, 16) | FULL_MEMBER == partition)
        return start_slowed(
            self.host,
            "support_ips_in_addr_cfg 1",
            addresses=address_lines(OWN_IP, pkey=own_pkey),
            hosts="".join(f"{ip} {ipaddress.IPv6Address(gid)}\n" for gid, ip in self.ips.items()),
        )

    def ask_acmd(self, client, kind, question):
        if kind == "librdmacm":
            reply = client.ask(src(OWN_IP), dst(self.ips[question.record.dgid]))
        else:
            reply = client.ask(entry(0, PATH, question.record.packed()))
        return reply.path and Record.parse(reply.entries[0][2])

    def agrees(self, question, ours):
        theirs = self.reference(question)
        if not (ours and theirs):
            return ours == theirs
        if ours.pkey | FULL_MEMBER == theirs.pkey | FULL_MEMBER:  # the kernel ignores that bit
            ours = ours._replace(pkey=theirs.pkey)
        if "dfsssp" in self.configuration.subnet["opensm_options"]:  # it draws the SL for each query
            return any(self.ask_sa(question) == ours for _ in range(DRAWS))
        return ours == theirs


@pytest.fixture(scope="module", params=CONFIGURATIONS)
def subnet(request):
    configuration = CONFIGURATIONS[request.param]
    with Fabric(**configuration.subnet) as fabric:
        host = fabric.host(1)
        with fabric.observer(host.number) as sa:
            yield Subnet(host, configuration, sa)


@pytest.mark.parametrize("kind", ["librdmacm", "rdma_cm", "IPoIB", "LID"])
def test_every_answer_is_the_sas_own(subnet, kind):
    fabric = subnet.fabric
    configuration = subnet.configuration
    first = subnet.launch(kind, 0)
    reachable = [question for question in first + subnet.launch(kind, 1) if subnet.reference(question)]
    unreachable = [question for question in first if not subnet.reference(question)]
    assert len(reachable) >= 100
    if configuration.varies and kind != "LID":
        assert len({getattr(subnet.reference(question), configuration.varies) for question in reachable}) > 1

    socket = RDMACM_SOCKET if kind == "librdmacm" else ACME_SOCKET
    with subnet.start_acmd() as daemon, Client(subnet.host, socket) as client:
        queries = fabric.sent(1, "path")
        errors = len(fabric.sm_errors())
        answers = [(question, subnet.ask_acmd(client, kind, question)) for question in reachable]
        queries = fabric.sent(1, "path") - queries
        errors = fabric.sm_errors()[errors:]
        answers += [(question, subnet.ask_acmd(client, kind, question)) for question in unreachable]
    assert "Traceback" not in daemon.output() + daemon.log()

    if kind == "librdmacm" and configuration.refuses_another_sl:
        assert not any(ours for _, ours in answers), "librdmacm must be sent on to the kernel"
    else:
        wrong = [(ours, subnet.reference(asked)) for asked, ours in answers if not subnet.agrees(asked, ours)]
        assert not wrong, f"{len(wrong)} of {len(answers)} differ; the first is\n{wrong[0][0]}, not\n{wrong[0][1]}"
    assert len(errors) <= MOST_ERRORS, errors[0]
    if configuration.most_queries and kind != "LID":
        assert queries <= configuration.most_queries
