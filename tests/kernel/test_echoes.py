"""A peer's own kernel confirms a path, with no daemon there and no answer from the SA.

The SL of each path also shows that the daemon reached the SA over the chosen transport, from inside its sandbox.
"""

import pytest

from tests.kernel.clients import dlid_in, path_request
from tests.kernel.subnet import (
    DEFAULT_PKEY,
    FIRST,
    OTHER_PEER,
    PARTITION,
    PEER,
    SECOND,
    SL_FROM_ACMD,
    SL_FROM_KERNEL_QUERY,
    SM,
    Port,
)

BOUND_S = 10
SL_BY_TRANSPORT = {"verbs": SL_FROM_ACMD, "umad": SL_FROM_KERNEL_QUERY}
PATHS = [(peer, pkey) for peer in (SM, PEER, OTHER_PEER) for pkey in (DEFAULT_PKEY, PARTITION)]


@pytest.fixture
def askers(kernel, make_crowd) -> dict:
    """How to get a DLID, by source port. Each client has its own, as one port's echo would confirm for both."""
    client = make_crowd()

    def ask_as_program(peer: Port, pkey: int) -> int | None:
        client.send(path_request(peer, pkey))
        [reply] = client.receive()
        return dlid_in(reply)

    def ask_as_kernel(peer: Port, pkey: int) -> int | None:
        return kernel.route_ib(peer, SECOND, pkey).dlid or None

    return {FIRST: ask_as_program, SECOND: ask_as_kernel}


@pytest.fixture(params=["verbs", "umad"])
def transport(request, service) -> str:
    service.configure(f"sa_transport {request.param}")
    service.start()
    return request.param


def test_echoes_confirm_the_paths_that_still_hold_and_no_others(guest, subnet, service, transport, askers):
    for ask in askers.values():
        assert [ask(peer, pkey) for peer, pkey in PATHS] == [peer.lid for peer, _ in PATHS]
    guest.sleep(BOUND_S)
    assert subnet.take_packets("echo") == []

    # Nothing has changed, and the SA gives no path to anybody.
    subnet.set_sa(ignore=["acmd", "kernel"])
    sl = SL_BY_TRANSPORT[transport]
    for source, ask in askers.items():
        assert [ask(peer, pkey) for peer, pkey in PATHS] == [peer.lid for peer, _ in PATHS]
        echoes = subnet.take_packets("echo")
        assert {(each.dlid, each.dgid, each.pkey) for each in echoes} == {(p.lid, p.gid, pkey) for p, pkey in PATHS}
        assert {(each.slid, each.sl, each.taken) for each in echoes} == {(source.lid, sl, True)}
        assert {each.source_qpn == 1 for each in echoes} == {transport == "umad"}

    # Two peers swap their LIDs, and the third leaves the partition. No event tells our node.
    subnet.change_port(PEER, lid=OTHER_PEER.lid)
    subnet.change_port(OTHER_PEER, lid=PEER.lid)
    subnet.change_port(SM, pkey=0)
    subnet.set_sa(moved={PEER.lid: OTHER_PEER.lid, OTHER_PEER.lid: PEER.lid}, outside=[SM.lid])
    guest.sleep(BOUND_S)
    # Slower than an echo, so that one that was wrongly believed would come first.
    subnet.set_sa(ignore=[], delay_s=0.05)
    for ask in askers.values():
        assert ask(SM, DEFAULT_PKEY) == SM.lid
        assert ask(SM, PARTITION) is None
        assert ask(PEER, DEFAULT_PKEY) == OTHER_PEER.lid
        assert {(each.dlid, each.dgid, each.pkey, each.taken) for each in subnet.take_packets("echo")} == {
            (SM.lid, SM.gid, DEFAULT_PKEY, True),
            (SM.lid, SM.gid, PARTITION, False),
            (PEER.lid, PEER.gid, DEFAULT_PKEY, True),  # by the other peer's kernel, which has no such GID
        }
        assert ask(PEER, PARTITION) == OTHER_PEER.lid
        assert ask(OTHER_PEER, DEFAULT_PKEY) == ask(OTHER_PEER, PARTITION) == PEER.lid
        subnet.take_packets("echo")
    assert "ib_create_ah_from_wc error -2" in service.journal()  # what that peer logs
