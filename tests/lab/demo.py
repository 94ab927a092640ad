"""A miss and then a hit, through stock librdmacm and a real OpenSM. Usage: python -m tests.lab.demo"""

import sys

from tests.lab.client import PathRecord
from tests.lab.daemons import has_joined, start_acmd, start_ibacm
from tests.lab.fabric.subnet import Fabric
from tests.lab.fabric.tools import why_unavailable
from tests.lab.programs import librdmacm_path, true_path

NODES = 16


def describe(path: PathRecord | None) -> str:
    if path is None:
        return "no path"
    return f"{path.dgid}, LID {path.slid} -> {path.dlid}, P_Key {path.pkey:#x}, SL {path.sl}, MTU {128 << path.mtu}"


def main() -> int | str:
    if reason := why_unavailable():
        return reason
    print(f"Starting OpenSM on a subnet of {NODES} nodes; the switches and adapters are simulated.")
    with Fabric(NODES) as fabric:
        host = start_acmd(fabric.host(1), ready=has_joined).host
        peer = start_ibacm(fabric.host(2)).host
        print(f"{host.name} runs acmd with no configuration; {peer.name} runs stock ibacm.\n")
        truth = true_path(host, peer.number)
        answers = []
        for _ in range(2):
            before = fabric.sent(host.number, "path")
            answers.append(librdmacm_path(host, peer.ip))
            asked = fabric.sent(host.number, "path") - before
            print(f"rdma_getaddrinfo({peer.ip}): {'miss' if asked else 'hit'}, SA queries: {asked}")
            print(f"  {describe(answers[-1])}")
        print(f"saquery:\n  {describe(truth)}")
    return 0 if answers == [truth] * 2 else "acmd's path is not the SA's"


if __name__ == "__main__":
    sys.exit(main())
