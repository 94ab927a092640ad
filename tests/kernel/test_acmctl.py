"""What acmctl can only show on a real kernel."""

from tests.kernel.subnet import FIRST, PEER


def test_rsockets_connect_with_the_route_that_acmctl_writes(guest, subnet, running, kernel):
    guest.run(f"acmctl resolve --format route {PEER.ipv4} >/tmp/route; systemctl stop acmd.socket")
    subnet.take_path_queries()
    assert kernel.rsocket(PEER.ipv4, "/tmp/route").leads(FIRST, PEER)
    assert subnet.take_path_queries() == []

    guest.run("head -c 72 /dev/zero >/tmp/route")
    assert kernel.rsocket(PEER.ipv4, "/tmp/route").errno


def test_top_names_the_clients_from_inside_the_sandbox(guest, running, program):
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    program.ask(f"loop {PEER.ipv4}")
    assert "rdma_program" in guest.run("acmctl top --count 1 --interval 0.2")
