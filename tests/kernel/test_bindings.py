"""Both bindings against the real libibverbs and kernel. Every other test here runs on pyverbs."""

import json
from pathlib import Path

import pytest

from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, PEER, SL_FROM_ACMD
from tests.lab.fabric.tools import PYVERBS
from tests.lab.inside import contract

TOO_SLOW_HERE = {"memory_is_level_over_200_000_packets", "reopening_leaks_nothing"}


@pytest.mark.parametrize("binding", ["pyverbs", "ctypes"])
def test_the_contract_holds(guest, binding):
    checks = [name for name in contract.CHECKS if name not in TOO_SLOW_HERE]
    guest.run(f"cat >/tmp/contract.py <<'END'\n{Path(contract.__file__).read_text()}END")
    program = f"PYTHONPATH=/usr/lib/acmd python3 /tmp/contract.py {binding} {' '.join(checks)}"
    hide = f"mount -t tmpfs none {PYVERBS.parent};" if binding == "ctypes" else ""
    output = guest.run(f"unshare --mount sh -c '{hide} {program}'")
    assert json.loads(output) == dict.fromkeys(checks, "ok")


def test_without_pyverbs_the_daemon_reaches_the_sa_and_stock_ibacm(guest, service, program, cleanup):
    service.override(f"TemporaryFileSystem={PYVERBS.parent}")
    service.configure("sa_transport verbs")
    service.start()
    assert "pyverbs" not in guest.run(f"cat /proc/{service.pid}/maps")
    assert program.route(PEER.ipv4).leads(FIRST, PEER, SL_FROM_ACMD)

    guest.run(f"echo elsewhere {PEER.device} 1 default >/tmp/addr.cfg; echo log_file stderr >/tmp/opts.cfg")
    ibacm = "mount -t tmpfs none /run; exec ibacm -P -A /tmp/addr.cfg -O /tmp/opts.cfg"
    cleanup.callback(Program(guest, f"ip netns exec {PEER.namespace} sh -c '{ibacm}'").close)
    guest.wait_until(lambda: guest.succeeds(f"ib_acme -f n -s node-1 -d elsewhere | grep 'dgid: {PEER.gid}$'"), 20)
