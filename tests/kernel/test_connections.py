"""Stock programs connect through the kernel's own CM, with acmd's paths.

Each is first given a wrong LID, which the SA tells to acmd alone, and must fail. Nothing else differs when it succeeds.
"""

import errno
from collections.abc import Callable

import pytest

from tests.kernel.clients import without_socket
from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SL_FROM_ACMD, Port

VIA = {"socket": str, "netlink": without_socket}
REFUSED = "rdma_connect: Connection refused"
RDMA_CLIENT_BYTES = 16
RDMA_PROGRAM_BYTES = 40
CONNECTIONS = 100
CMTIME_PORT = 7471


@pytest.fixture
def plant(subnet, service) -> Callable[[dict[Port, Port]], None]:
    def plant(wrong: dict[Port, Port]) -> None:
        subnet.set_sa(planted={port.lid: other.lid for port, other in wrong.items()})
        service.command("flush")
        subnet.take_path_queries()

    return plant


def cache_path(kernel, ip: str) -> None:
    """On its socket acmd gives librdmacm only a path that is cached, and sends it to the kernel for any other."""
    assert not kernel.route(ip).errno


def kernel_answers(service) -> int:
    return service.command("status")["kernel"]["answered"]


def cm_messages_sent(guest, kind: str) -> int:
    return int(guest.run(f"cat /sys/class/infiniband/{FIRST.device}/ports/1/cm_tx_msgs/{kind}"))


def messages(subnet, size: int = RDMA_CLIENT_BYTES) -> list[tuple[int, int, int]]:
    """The source, destination and SL of each message that arrived over a connection."""
    packets = subnet.take_packets("rc")
    return [(each.slid, each.dlid, each.sl) for each in packets if each.taken and each.size == size]


def there_and_back(client: Port, server: Port, sl: int = SL_FROM_ACMD) -> list[tuple[int, int, int]]:
    return [(client.lid, server.lid, sl), (server.lid, client.lid, sl)]


@pytest.mark.parametrize("via", VIA)
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rdma_client_and_server_exchange_their_messages(guest, subnet, running, kernel, serve, plant, via, family):
    ip = getattr(PEER, family)
    server = serve(PEER, f"rdma_server -s {ip}")
    client = VIA[via](f"rdma_client -s {ip}")

    plant({PEER: OTHER_PEER})
    cache_path(kernel, ip)
    assert REFUSED in guest.run(client, check=False)
    assert messages(subnet) == []

    plant({})
    cache_path(kernel, ip)
    answers = kernel_answers(running)
    assert guest.run(client).endswith("rdma_client: end 0")
    assert server.rest() == ["rdma_server: start", "rdma_server: end 0"]
    assert messages(subnet) == there_and_back(FIRST, PEER)
    if family == "ipv4":  # with IPv6, IPoIB asks for paths of its own
        assert kernel_answers(running) - answers == (1 if via == "netlink" else 0)


@pytest.mark.parametrize("via", VIA)
def test_cmtime_makes_100_connections_for_at_most_two_sa_queries(guest, subnet, running, serve, plant, via):
    # The cmtime of rdma-core 56 differs from that of 44. It keeps in step with its server over TCP, makes one
    # connection to warm up and then two rounds of them, and gives up at the first rejection.
    in_rounds = "num_threads" in guest.run("cmtime -h", check=False)

    def cmtime(connections: int) -> tuple[str, int]:
        """What the client prints, which ends with its status, and how many connections it established."""
        # cmtime spins while it waits, so it gets only the time that nothing else wants.
        command = f"chrt --idle 0 cmtime -c {connections} -p {CMTIME_PORT}"
        server = serve(PEER, f"{command} -b {PEER.ipv4}", CMTIME_PORT if in_rounds else 0)
        before = cm_messages_sent(guest, "rtu")
        output = guest.run("set +e; " + VIA[via](f"{command} -s {PEER.ipv4}") + "; echo status $?")
        guest.run(f"kill {server.pid}")
        server.rest()
        return output, cm_messages_sent(guest, "rtu") - before

    # IPoIB gets its paths from acmd too, and keeps them. It needs the true one, or TCP would never reach the server.
    guest.run(f"busybox ping -c 1 {PEER.ipv4}")

    plant({PEER: OTHER_PEER})
    output, established = cmtime(3)
    assert output.count("RDMA_CM_EVENT_REJECTED") == (1 if in_rounds else 3)
    assert established == 0

    plant({})
    output, established = cmtime(CONNECTIONS)
    assert "error" not in output
    assert output.endswith("status 0")
    assert established == (1 + 2 * CONNECTIONS if in_rounds else CONNECTIONS)
    assert [query.asker for query in subnet.take_path_queries()] in (["acmd"], ["acmd", "acmd"])


def test_rsockets_connect_with_the_route_that_acmctl_writes(guest, subnet, running, kernel, plant, cleanup):
    server = Program(guest, without_socket("rdma_program", PEER))
    cleanup.callback(server.close)
    server.ask(f"rserve {PEER.ipv4}")
    for name, wrong in {"wrong": {PEER: OTHER_PEER}, "right": {}}.items():
        plant(wrong)
        guest.run(f"acmctl resolve --format route {PEER.ipv4} >/tmp/{name}")
    guest.run("head -c 72 /dev/zero >/tmp/empty")

    # From here on, a path from anywhere but the file would show at the SA.
    plant({})
    assert kernel.rsocket(PEER.ipv4, "/tmp/empty").errno
    assert kernel.rsocket(PEER.ipv4, "/tmp/wrong").errno == errno.ECONNREFUSED
    assert kernel.rsocket(PEER.ipv4, "/tmp/right").leads(FIRST, PEER)
    assert messages(subnet, RDMA_PROGRAM_BYTES) == there_and_back(FIRST, PEER)
    assert subnet.take_path_queries() == []


def test_a_port_that_requires_a_grh_cannot_connect_on_a_path_with_hop_limit_0(guest, subnet, serve):
    """With no daemon: this is the kernel's rule, which the tests of such a port rely on."""
    subnet.change_port(FIRST, grh=1)
    server = serve(FIRST, f"rdma_server -s {FIRST.ipv4}")
    client = f"rdma_client -s {FIRST.ipv4}"
    assert "Invalid argument" in guest.run(client, check=False)
    subnet.require_grh(FIRST)
    guest.run(client)
    assert server.rest()[-1] == "rdma_server: end 0"


@pytest.mark.parametrize("via", VIA)
def test_a_port_that_requires_a_grh_connects_to_a_peer(guest, subnet, running, kernel, serve, via):
    subnet.require_grh(FIRST)
    running.wait_for_ports()
    cache_path(kernel, PEER.ipv4)
    server = serve(PEER, f"rdma_server -s {PEER.ipv4}")
    guest.run(VIA[via](f"rdma_client -s {PEER.ipv4}"))
    assert server.rest()[-1] == "rdma_server: end 0"
    assert messages(subnet) == there_and_back(FIRST, PEER)


@pytest.mark.parametrize(("via", "sl"), [("socket", 0), ("netlink", SL_FROM_ACMD)])
def test_a_port_that_requires_a_grh_connects_to_its_own_address(guest, subnet, running, kernel, serve, via, sl):
    subnet.change_port(FIRST, grh=1)  # the SA does not know, and gives hop limit 0
    running.wait_for_ports()
    server = serve(FIRST, f"rdma_server -s {FIRST.ipv4}")
    client = VIA[via](f"rdma_client -s {FIRST.ipv4}")

    # acmd checks its own LID against the port's, so here the port moves afterwards, and no event says so.
    assert kernel.route(FIRST.ipv4).leads(FIRST, FIRST)
    requests = cm_messages_sent(guest, "req")
    subnet.change_port(FIRST, lid=77, quietly=True)
    assert guest.run(f"timeout 0.5 {client} || echo $?").endswith("124")
    assert cm_messages_sent(guest, "req") > requests
    assert messages(subnet) == []

    subnet.change_port(FIRST, lid=FIRST.lid, quietly=True)
    assert guest.run(client).endswith("rdma_client: end 0")
    assert server.rest() == ["rdma_server: start", "rdma_server: end 0"]
    assert messages(subnet) == there_and_back(FIRST, FIRST, sl)
