"""An InfiniBand subnet without hardware: ibsim switches, a real OpenSM, and hosts in namespaces.

    with Fabric(nodes=64) as fabric:
        host = fabric.host(1)
        print(host.run("saquery", "PR", "--slid", host.lid).stdout)

Unmodified ibacm, ib_acme, saquery, librdmacm, libibumad and pyverbs run on a host: adapter.c is preloaded as its
adapter, and wire.py carries the packets. From a shell, `python -m tests.lab.fabric -- COMMAND` runs one command so.

What it does not prove:
- `ib0` is a veth. It is IPoIB according to /sys/class/net only, and has no 20-byte neighbours.
- There is no RDMA netlink and no rdma_cm device, so `rdma_getaddrinfo` works but connections do not.
- Port events, BUSY and redirects are synthetic. Tables arrive already reassembled.
- Peers' kernels are a model (kernels.py), and P_Keys are enforced only for their echoes and for multicast.
- /var/lib and /var/cache are shared between hosts. An adapter has only the verbs in adapter.c.
"""
