"""Reloading the whole RDMA stack, as NVIDIA's `openibd restart` does, with the steps that the manual gives."""

from contextlib import closing

from tests.kernel.clients import RdmaProgram, dlid_in, path_request
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER

# Each module goes after those that use it.
UNLOAD_THE_CORE = """
unload() {
    for user in $(ls /sys/module/$1/holders); do [ ! -e /sys/module/$user ] || (unload $user); done
    rmmod $1
}
unload ib_core
"""


def test_with_its_socket_stopped_acmd_lets_go_of_every_module_and_keeps_its_clients(guest, subnet, service, make_crowd):
    service.start()
    connected = make_crowd()
    connected.send(path_request(PEER))
    assert [dlid_in(reply) for reply in connected.receive()] == [PEER.lid]

    # Stopping the service alone will not do: the path query for one ping starts it again.
    guest.run(f"systemctl stop acmd.service; busybox ping -c 1 {PEER.ipv4}")
    guest.wait_until(lambda: service.show("SubState") == "running")

    guest.run(f"systemctl stop acmd.socket acmd.service; busybox ping -c 1 {OTHER_PEER.ipv4}")
    subnet.unload_driver()
    try:
        guest.run(UNLOAD_THE_CORE)
        assert not guest.succeeds("test -e /sys/module/ib_core")
    finally:
        subnet.load_driver()
    assert service.show("ActiveState") == "inactive"
    service.start()

    connected.send(path_request(PEER))
    assert [dlid_in(reply) for reply in connected.receive()] == [PEER.lid]
    with closing(RdmaProgram(guest, kernel_only=True)) as kernel:
        assert kernel.route(PEER.ipv4).leads(FIRST, PEER)
