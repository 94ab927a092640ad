"""Neither an adapter nor a log that hangs holds up what does not need it."""

import subprocess

import pytest

from tests.lab.client import Client, lookup, path
from tests.lab.daemons import ACMD, BIN, WITHOUT_PYVERBS, has_joined, resolves_itself, start_acmd, write_files
from tests.lab.fabric.port import Event
from tests.lab.programs import true_path
from tests.lab.waiting import becomes, wait_for, within

HUNG = 7  # the node whose place the second adapter's port takes
PROMPT_S = 3  # far below the 10 s after which a call to the adapter is given up
with_each_binding = pytest.mark.parametrize("command", [ACMD, (*WITHOUT_PYVERBS, *ACMD)], ids=["pyverbs", "ctypes"])


def status(host) -> str:
    return host.run(BIN / "acmctl", "status").stdout


def reports_the_hang(host) -> bool:
    host.fabric.skip_time(11)
    return "has not answered for 10 s" in status(host)


@with_each_binding
def test_an_adapter_hangs_while_the_other_serves_and_then_recovers(fabric, command):
    host = fabric.host(1)
    (port,) = host.plug(1, HUNG)
    daemon = start_acmd(host, command=command, ready=has_joined)
    expected = true_path(host, 2, sgid=port.gid)
    becomes(lambda: lookup(host, path(sgid=HUNG, dgid=2)), expected)
    wait_for(lambda: fabric.has_joined(HUNG), "the second adapter's join")

    with host.hung(1):
        for peer in range(2, 6):
            port.raise_events(Event.CLIENT_REREGISTER)
            assert within(PROMPT_S, lambda peer=peer: lookup(host, path(sgid=1, dgid=peer))) == true_path(host, peer)
        assert within(PROMPT_S, lambda: lookup(host, path(sgid=HUNG, dgid=2))) is None

        fabric.swap_lids(1, 3)
        becomes(lambda: lookup(host, path(sgid=1, dgid=3)), true_path(host, 3))
        wait_for(lambda: reports_the_hang(host), "the hang to be reported")
    becomes(lambda: lookup(host, path(sgid=HUNG, dgid=2)), expected)

    wait_for(lambda: fabric.has_joined(HUNG), "the second adapter's join")
    with host.hung(1):
        assert daemon.stop() == 0


@with_each_binding
def test_an_adapter_that_hangs_from_the_start_delays_neither_the_other_nor_a_stop(fabric, command):
    host = fabric.host(1)
    (port,) = host.plug(1, HUNG)
    with host.hung(0):
        daemon = start_acmd(host, command=command, ready=lambda host: lookup(host, path(sgid=HUNG, dgid=2)))
        assert "has not answered for" not in daemon.log(), "it served only once it had given up on the other"
        assert lookup(host, path(sgid=HUNG, dgid=3)) == true_path(host, 3, sgid=port.gid)
        assert within(PROMPT_S, lambda: lookup(host, path(sgid=1, dgid=2))) is None
        wait_for(lambda: reports_the_hang(host), "the hang to be reported")
        assert daemon.stop() == 0


def test_a_log_pipe_that_nobody_reads_silences_no_client(fabric):
    host = fabric.host(1)
    write_files(host, "log_file stdout\nlog_level 2")
    with host.start(*ACMD, stdout=subprocess.PIPE) as daemon:
        try:
            wait_for(lambda: (host.run_dir / "acmd.sock").exists() and resolves_itself(host), "the daemon")
            with Client(host) as client:
                for _ in range(6000):
                    assert client.ask(path(sgid=999, dgid=2)).path is None
                assert client.ask(path(dgid=2)).path == true_path(host, 2)
            metrics = host.run(BIN / "acmctl", "metrics").stdout
            assert float(metrics.partition("\nacmd_log_lines_lost_total ")[2].split()[0]) > 0
            daemon.terminate()
            assert daemon.wait(10) == 0
        finally:
            daemon.kill()
