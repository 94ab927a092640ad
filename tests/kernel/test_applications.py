"""Stock applications run twice with acmd's defaults, under an SA with QoS and one without.

The first run gets its paths from acmd, and the second costs the SA no query that it has already answered.
"""

import re
from collections.abc import Callable

import pytest

from tests.kernel.subnet import FIRST, PEER, SECOND, SL_FROM_ACMD, PathQuery, Port

FIRST_EPHEMERAL_PORT = 32768
FI_PINGPONG_PORT = 47592
NFS_GRACE_S = 10
# Without this, libfabric probes for the hardware of all its other providers.
LIBFABRIC = "env FI_PROVIDER=verbs,ofi_rxm"
DATA = "/tmp/data"
DATA_SIZE = 1 << 20
NEW_DATA = f"head -c {DATA_SIZE} /dev/urandom >{DATA}"


def service_id(query: PathQuery) -> int:
    """For rdma_cm its low 16 bits are the server's port."""
    return int(query.record[:16], 16)


@pytest.fixture(params=[False, True], ids=["no-policy", "policy"])
def policy(request, subnet, running) -> bool:
    subnet.set_sa(qos=True, policy=request.param)
    running.forget()
    subnet.take_path_queries()
    return request.param


@pytest.fixture
def run_twice(subnet, policy) -> Callable[..., None]:
    def run_twice(run: Callable[[], object], server: Port = PEER) -> None:
        run()
        first = subnet.take_path_queries()
        assert {query.asker for query in first} == {"acmd"}
        # See inside/sa.py. These SLs show that the node's connections were made with acmd's paths.
        given = {8 + service_id(query) % 8 if policy else SL_FROM_ACMD for query in first}
        sent = [each for each in subnet.take_packets("rc") if (each.slid, each.dlid) == (FIRST.lid, server.lid)]
        assert given & {each.sl for each in sent if each.taken}

        run()
        # Under a policy, a server that listens on a new ephemeral port is a new service, whose path may differ.
        for query in subnet.take_path_queries():
            assert policy and query.asker == "acmd"
            assert service_id(query) & 0xFFFF >= FIRST_EPHEMERAL_PORT
            assert service_id(query) not in map(service_id, first)

    return run_twice


def test_rsockets_with_rdma_getaddrinfo(guest, serve, run_twice):
    rstream = "rstream -T r -T verify -S 4096 -C 10 -I 1"

    def run() -> None:
        server = serve(PEER, f"{rstream} -b {PEER.ipv4}")
        assert re.search(r"custom +4k +10 ", guest.run(f"{rstream} -s {PEER.ipv4}"))
        server.rest()

    run_twice(run)


def test_libfabric(guest, serve, run_twice):
    pingpong = f"{LIBFABRIC} fi_pingpong -p verbs -e msg -c -S 4096 -I 5"

    def run() -> None:
        server = serve(PEER, pingpong, FI_PINGPONG_PORT)
        assert re.search(r"4k +5 +=5 ", guest.run(f"{pingpong} {PEER.ipv4}"))
        server.rest()
        # The path is cached by now. Were it given to rdma_getaddrinfo, the format would be FI_SOCKADDR_IB.
        info = guest.run(f"{LIBFABRIC} fi_info -v -p verbs -t FI_EP_MSG -n {PEER.ipv4}")
        assert set(re.findall(r"addr_format: (\w+)", info)) == {"FI_SOCKADDR_IN"}

    run_twice(run)


def test_perftest(guest, serve, run_twice):
    write = "ib_write_bw --rdma_cm --CPU-freq --size 65536 --iters 20"

    def run() -> None:
        server = serve(PEER, f"{write} --ib-dev {PEER.device}")
        assert re.search(r"65536 +20 ", guest.run(f"{write} --ib-dev {FIRST.device} {PEER.ipv4}"))
        server.rest()

    run_twice(run)


def test_open_mpi_over_libfabric(guest, subnet, run_twice):
    # Both ranks connect at once, and libfabric keeps the connection from the higher address. That must be the node's,
    # which has acmd's path. The SA's delay makes sure that each rank has begun before the other's request comes.
    high = "10.0.1.200"
    subnet.set_sa(delay_s=0.1)
    # With several addresses on a node, the ranks reconnect for ever, with or without a daemon.
    guest.run(f"""
        ip address flush dev {FIRST.interface}
        ip address flush dev {SECOND.interface}
        ip address add {high}/24 dev {FIRST.interface}
        {PEER.ip} -6 address flush dev {PEER.interface}
        {PEER.ip} link set lo up
    """)
    mpirun = (
        f"{LIBFABRIC} mpirun --allow-run-as-root --host {high},{PEER.ipv4} -x FI_PROVIDER"
        " --mca plm_rsh_agent /mnt/inside/peer-shell --mca btl self"
        " --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'"
    )
    # NetPIPE checks the content of messages of 32, 48 and 64 KiB.
    netpipe = "NPopenmpi -i -l 32768 -u 65536 -p 0 -n 3 -o /dev/null"

    def run() -> None:
        assert guest.run(f"{mpirun} {netpipe}").count("Integrity check passed") == 3

    run_twice(run)


def test_nfs_over_rdma(guest, serve, run_twice, cleanup):
    guest.run("modprobe -a nfsd nfsv4 rpcrdma; mkdir -p /tmp/export /tmp/nfs; mount -t tmpfs none /tmp/export")
    cleanup.callback(guest.run, "umount /tmp/export")
    server = serve(PEER, f"/mnt/inside/nfs-server /tmp/export {FIRST.ipv4}")
    grace_is_over = f"nsenter --target {server.pid} --mount grep Y /proc/fs/nfsd/v4_end_grace"
    guest.sleep(NFS_GRACE_S)
    guest.wait_until(lambda: guest.succeeds(grace_is_over))
    options = f"vers=4.2,proto=rdma,port=20049,addr={PEER.ipv4},clientaddr={FIRST.ipv4},soft"
    script = f"""
        {NEW_DATA}
        busybox mount -t nfs4 -o {options} {PEER.ipv4}:/ /tmp/nfs
        trap 'umount /tmp/nfs' EXIT
        cp {DATA} /tmp/nfs/file
        cmp {DATA} /tmp/export/file
        dd if=/tmp/nfs/file bs={DATA_SIZE} iflag=direct | cmp {DATA}
    """
    run_twice(lambda: guest.run(script))


def test_nvme_over_fabrics(guest, run_twice, cleanup):
    target = f"/tmp/disk {SECOND.interface} {SECOND.ipv4} {FIRST.interface} {FIRST.ipv4}"
    guest.run(f"modprobe -a nvmet-rdma nvme-rdma; truncate --size {DATA_SIZE} /tmp/disk")
    guest.run(f"/mnt/inside/nvme-target start {target}")
    cleanup.callback(guest.run, f"/mnt/inside/nvme-target stop {target}")
    script = f"""
        {NEW_DATA}
        echo transport=rdma,traddr={SECOND.ipv4},trsvcid=4420,nqn=test >/dev/nvme-fabrics
        trap 'echo 1 | tee /sys/class/nvme/*/delete_controller' EXIT
        until [ -b /dev/nvme*n1 ]; do sleep 0.05; done
        disk=$(echo /dev/nvme*n1)
        dd if={DATA} of=$disk bs={DATA_SIZE} oflag=direct
        cmp {DATA} /tmp/disk
        dd if=$disk bs={DATA_SIZE} iflag=direct | cmp {DATA}
    """
    run_twice(lambda: guest.run(script), SECOND)
