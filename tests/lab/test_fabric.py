"""The lab itself: other tests prove nothing if its peers answer every echo, or its clock stands still."""

import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.clock import skip_time
from tests.lab.fabric import frames
from tests.lab.fabric.frames import DATAGRAM_HEADER, GSI_QKEY, UMAD_ADDRESS, UMAD_CONTROL, UMAD_ROUTE, UMAD_SIZE
from tests.lab.fabric.nodes import node_gid, partition
from tests.lab.fabric.topologies import fat_tree
from tests.lab.programs import sa_paths
from tests.lab.waiting import wait_for

BLUE = 0x8123
ECHO = struct.pack(">4B4xQH238x", 1, 7, 2, 1, 99, 1)


def echo(host, transport, lid, gid, pkey_index=0):
    """The GID that replies, if any."""
    if transport == "verbs":
        hello = f"qp {host.name} 77"
        request = frames.frame(
            frames.DATAGRAM, DATAGRAM_HEADER.pack(1, GSI_QKEY, lid, pkey_index, 0, 1, gid.packed, b"") + ECHO
        )
    else:
        hello = f"umad {host.name} 0"
        header = UMAD_CONTROL.pack(0, 0, 9000, 0, 0) + UMAD_ADDRESS.pack(1, GSI_QKEY, lid)
        header += UMAD_ROUTE.pack(0, 1, gid.packed, pkey_index)
        request = frames.frame(frames.MAD, header.ljust(UMAD_SIZE, b"\0") + ECHO)
    with socket.socket(socket.AF_UNIX) as wire:
        wire.connect(str(host.fabric.wire_path))
        # The wire answers in order, so the reply to a control frame shows that no other is coming.
        wire.sendall(frames.frame(frames.HELLO, hello.encode()) + request + frames.frame(frames.CONTROL, b"{}"))
        reply = frames.receive_payload(wire)
    if reply.startswith(b'{"counts"'):
        return None
    assert reply[-256:][:6] == bytes([1, 7, 2, 0x81, 0, 0x0C])
    return type(gid)(reply[32:48] if transport == "verbs" else reply[36:52])


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_an_echo_is_answered_only_at_the_right_lid_and_gid_in_a_shared_partition(make_fabric, transport):
    fabric = make_fabric(opensm_options="lmc 1", partitions=partition(BLUE, full=[2], limited=[1, 3]))
    host = fabric.host(1)
    lids = fabric.lids()
    blue = host.ports[0].pkeys.index("0x0123")
    alias = fabric.add_alias(2, 1, 0xABC)

    assert echo(host, transport, lids[2], node_gid(2)) == node_gid(2)
    assert echo(host, transport, lids[2] + 1, alias) == alias
    assert echo(host, transport, lids[3], node_gid(2)) is None
    in_blue = [echo(host, transport, lids[node], node_gid(node), blue) for node in (2, 3, 4)]
    assert in_blue == [node_gid(2), None, None]
    fabric.unlink(2)
    assert echo(host, transport, lids[2], node_gid(2)) is None
    fabric.set_faults(echo_loss=1)
    assert echo(host, transport, lids[3], node_gid(3)) is None
    assert fabric.sent(1, "echo", transport=transport) == 8
    assert fabric.sent(1) == 0


def test_a_skip_wakes_a_sleeper_and_later_sleeps_keep_their_length(fabric):
    program = "import select, time; print(flush=True); select.epoll().poll(3000); time.sleep(0.01)"
    sleeper = fabric.host(1).start(sys.executable, "-c", program, stdout=subprocess.PIPE)
    sleeper.stdout.readline()
    wait_for(lambda: Path(f"/proc/{sleeper.pid}/stat").read_text().split()[2] == "S", "its sleep")
    skip_time(3600)
    assert sleeper.wait(30) == 0


def test_rates_can_be_mixed_and_a_table_is_counted(make_fabric):
    fabric = make_fabric(cabling=fat_tree(99, slow_every=7), opensm_options="enable_quirks TRUE")
    host = fabric.host(1)
    paths = sa_paths(host)
    assert {found.rate for found in paths} >= {2, 7, 12, 16, 17}  # 2.5, 40, 56, 100 and 200 Gb/s
    assert len({found.mtu for found in paths}) == 2

    assert host.run("saquery", "PR", "--slid", host.lid).returncode == 0
    assert fabric.sent(1, "table") == 1
