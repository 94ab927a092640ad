"""`addr_prot sa`: addresses published in, and looked up from, the SA's service records."""

import pytest

from tests.lab.client import dst, lookup
from tests.lab.clock import skip_time
from tests.lab.daemons import ACMD, WITHOUT_PYVERBS, start_acmd
from tests.lab.programs import saquery, true_path
from tests.lab.waiting import becomes, wait_for, within

ENDLESS_LEASE = 0xFFFFFFFF
EXTRA = "198.18.77.77"


def records(host):
    return [record for record in saquery(host, "SR") if record["ServiceGID"] == str(host.gid)]


def start(host, command=ACMD):
    return start_acmd(host, "addr_prot sa", command=command, ready=lambda host: len(records(host)) >= 2)


@pytest.mark.parametrize("command", [ACMD, (*WITHOUT_PYVERBS, *ACMD)], ids=["with pyverbs", "without pyverbs"])
def test_peers_are_found_through_leased_records_and_no_multicast(fabric, command):
    host, peer = (start(fabric.host(number), command).host for number in (1, 2))
    for address in (peer.ip, peer.ip6):
        becomes(lambda address=address: lookup(host, dst(address)), true_path(host, 2), 3)
    assert within(10, lambda: lookup(host, dst(EXTRA))) is None  # ARP alone takes 3 s to give up
    assert fabric.sent(1, "multicast") == 0
    for record in records(peer):
        assert record["ServiceName"] == "DAPL Address Translation Service"
        assert 0 < int(record["ServiceLease"], 0) < ENDLESS_LEASE


def test_an_address_that_moves_is_withdrawn_and_published_again(fabric):
    host, old, new = (start(fabric.host(number)).host for number in (1, 2, 3))
    old.configure(f"address add {EXTRA}/16 dev ib0")
    becomes(lambda: lookup(host, dst(EXTRA)), true_path(host, 2))
    old.configure(f"address del {EXTRA}/16 dev ib0")
    new.configure(f"address add {EXTRA}/16 dev ib0")
    becomes(lambda: len(records(new)), 3)
    skip_time(10)
    assert lookup(host, dst(EXTRA)) == true_path(host, 3)


def test_an_address_taken_over_from_a_dead_node_resolves_to_the_new_one(fabric):
    host, old, new = (start(fabric.host(number)) for number in (1, 2, 3))
    old.host.configure(f"address add {EXTRA}/16 dev ib0")
    becomes(lambda: lookup(host.host, dst(EXTRA)), true_path(host.host, 2))
    old.kill()
    new.host.configure(f"address add {EXTRA}/16 dev ib0")
    becomes(lambda: len(records(new.host)), 3)
    skip_time(10)
    assert lookup(host.host, dst(EXTRA)) == true_path(host.host, 3)


def test_records_are_published_again_to_a_new_sm(fabric):
    host, peer = (start(fabric.host(number)).host for number in (1, 2))
    fabric.restart_sm(5)
    wait_for(lambda: records(peer), "the records", 10)
    becomes(lambda: lookup(host, dst(peer.ip)), true_path(host, 2))


def test_nothing_is_published_by_default(fabric):
    host = start_acmd(fabric.host(1), "timeout 100\nretries 0").host
    assert lookup(host, dst(EXTRA)) is None
    assert fabric.sent(1, "service") == 0
