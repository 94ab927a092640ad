"""acmd answers as stock ibacm does.

One host runs stock ibacm, then acmd, with the same files; its peers run stock ibacm throughout. Both get the same raw
requests, `ib_acme` runs and `rdma_getaddrinfo` calls, and the answers are compared byte for byte, apart from the
exceptions in conformance/views.py.
"""

import functools
import subprocess
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.lab.client import dst, lookup, src
from tests.lab.conformance import cases
from tests.lab.conformance.cases import BLUE, BLUE_NODES, HOST, NODES, PEERS, blue_ip, blue_name
from tests.lab.daemons import ACMD, IBACM, WITHOUT_PYVERBS, Daemon, address_lines, write_files
from tests.lab.fabric.nodes import hosts_file, partition

PATIENT = "timeout 50000\nretries 0"  # so that a slow SA or peer changes no answer
IMPATIENT = "timeout 400\nretries 2"
SETUPS = (cases.plain, cases.unanswered, cases.partitioned, cases.preloaded)
CASES = [pytest.param(setup, case.name, id=case.name) for setup in SETUPS for case in setup(defaultdict(int))]


def start(host, command, *, blue: bool, hosts: str = "", timeouts: str = PATIENT) -> Daemon:
    names = [host.name]
    addresses = address_lines(host.name, host.ip, host.ip6)
    if blue:
        names.append(blue_name(host.number))
        addresses += address_lines(names[-1], blue_ip(host.number), pkey=f"{BLUE:#x}")
    write_files(host, f"support_ips_in_addr_cfg 1\n{timeouts}", addresses, hosts)
    return Daemon(host, command).wait_until(lambda host: all(lookup(host, src(name), dst(name)) for name in names))


def run(case, host):
    try:
        return case.run(host)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"no answer: {error}", False


@pytest.fixture(scope="module")
def answers(make_module_fabric):
    """Gives a daemon's answers to all of a setup's cases, by name."""
    fabric = make_module_fabric(NODES, partitions=partition(BLUE, BLUE_NODES))

    @functools.cache
    def answers(command, setup):
        host = fabric.host(HOST)
        hosts = hosts_file([5, 6]) if setup is cases.preloaded else ""
        timeouts = IMPATIENT if setup is cases.unanswered else PATIENT
        with ExitStack() as daemons:
            # Fresh peers each time: a stock peer that overheard the daemon's predecessor answers to its queue pair.
            for node in () if setup is cases.unanswered else PEERS:
                daemons.enter_context(start(fabric.host(node), IBACM, blue=node in BLUE_NODES))
            daemons.enter_context(start(host, command, blue=setup is cases.partitioned, hosts=hosts, timeouts=timeouts))
            return {case.name: run(case, host) for case in setup(fabric.lids())}

    return answers


@pytest.mark.parametrize(("setup", "name"), CASES)
@pytest.mark.parametrize("command", [ACMD, (*WITHOUT_PYVERBS, *ACMD)], ids=["pyverbs", "ctypes"])
def test_same_answer_as_ibacm(answers, command, setup, name):
    stock, is_as_known = answers(IBACM, setup)[name]
    assert is_as_known, f"no reference: stock ibacm did not answer as it should on this lab: {stock!r}"
    assert answers(command, setup)[name][0] == stock
