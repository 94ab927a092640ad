"""The control socket and the metrics server, against what a careless or greedy user sends."""

import socket
from functools import partial

import pytest
import trio

from acmd.admin import control, metrics
from acmd.admin.caches import VERIFY_PER_S, VERIFY_SAMPLE
from acmd.ctl import check
from acmd.host.os.sockets import Credentials
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.control.protocol import from_json
from acmd.wire.control.status import Probed
from acmd.wire.ib import gid_text
from tests.sockets import readable
from tests.unit.rig import Stopwatch, by_gid, gather
from tests.unit.tcp import reserved_port


@pytest.fixture
def unprivileged(monkeypatch):
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, 54321))


@pytest.mark.parametrize(
    "line",
    [
        b"nonsense\n",
        b"[]\n",
        b"\xff\n",
        b"[" * 4000 + b"\n",
        b"x" * 20000,
        b'{"command": 1}\n',
        b'{"command": "nothing"}\n',
        b'{"command": "resolve"}\n',
        b'{"command": "resolve", "dest": 5}\n',
        b'{"command": "resolve", "dest": "\\ud800"}\n',
        b'{"command": "resolve", "dest": "gid:::"}\n',
        b'{"command": "resolve", "dest": "lid:99999"}\n',
        b'{"command": "resolve", "dest": "lid:3", "pkey": 1e99}\n',
        b'{"command": "resolve", "dest": "lid:3", "pkey": true}\n',
        b'{"command": "cache", "origin": "nowhere"}\n',
        b'{"command": "flush", "dest": ["lid:3", 4]}\n',
        b'{"command": "log-level", "level": 3}\n',
        b'{"command": "resolve", "dest": "10.1.0.7@tcp"}\n',
        b'{"command": "names", "gids": ["node7"]}\n',
    ],
    ids=lambda line: repr(line[:50]),
)
async def test_bad_request_is_a_usage_error(rig, line, autojump_clock):
    assert (await rig.control(line))[-1]["kind"] == "usage"
    assert "result" in (await rig.control(command="status"))[-1]


async def test_no_depth_of_nesting_is_an_internal_error(rig, autojump_clock):
    for depth in range(900, 1000):
        line = b'{"command": "cache", "origin": %s}\n' % (b"[" * depth + b"]" * depth)
        assert (await rig.control(line))[-1]["kind"] == "usage"


async def test_slow_sa_is_no_fault_of_this_node(rig, autojump_clock):
    rig.sa.latency_s = 2
    probed = (await rig.control(command="probe"))[-1]["result"]
    assert probed["unanswered"] and [each["severity"] for each in probed["status"]["problems"]] == ["warning"]


@pytest.mark.parametrize("failover_after_s", [0, 0.5])
async def test_check_passes_a_node_in_the_middle_of_a_failover(rig, nursery, failover_after_s, autojump_clock):
    """The port starts again at the SM's event, and is not active while its adapter is being read."""
    device = rig.host.devices["sim0"]
    read_ports = device.ports

    async def read_slowly():
        await trio.sleep(0.9)
        return await read_ports()

    async def fail_over():
        await trio.sleep(failover_after_s)
        rig.subnet.move_sm(9)

    device.ports = read_slowly
    rig.sa.silent = True
    nursery.start_soon(fail_over)
    await trio.sleep(0.01)
    watch = Stopwatch()
    probed = from_json(Probed, (await rig.control(command="probe"))[-1]["result"])
    assert watch.seconds < check.CHECK_TIMEOUT_S - 0.5
    assert check.judge(probed, check.Expected(["sim0/1"]))[0] is check.Verdict.WARNING


async def test_unprivileged_user_reads_but_does_not_change(rig, unprivileged, autojump_clock):
    for command in ("status", "cache", "verify", "probe", "metrics", "history", "config", "activity"):
        assert "result" in (await rig.control(command=command))[-1]
    for command in ("flush", "warm", "reload", "log-level", "doctor"):
        assert (await rig.control(command=command))[-1]["kind"] == "denied"


async def test_unprivileged_user_holds_few_connections(rig, unprivileged, autojump_clock):
    for _ in range(control.MAX_PER_USER):
        await rig.connect("acmd.sock")
    assert b"too many connections" in await (await rig.connect("acmd.sock")).stream.receive_some()
    await trio.sleep(control.IO_TIMEOUT_S + 1)
    assert "result" in (await rig.control(command="status"))[-1]


async def test_verify_is_paced_and_runs_once_at_a_time(start, autojump_clock):
    rig = await start(subnet=Subnet(399))
    await rig.control(command="warm")
    rig.subnet.set_lids({5: rig.lid(6), 6: rig.lid(5)})
    watch = Stopwatch()
    replies = await gather(*[partial(rig.control, command="verify")] * 2)
    refused, done = sorted(replies, key=len)
    assert "another verify" in refused[0]["error"]
    assert done[-1]["result"] == {"checked": 400, "different": 2, "unchecked": 0}
    assert watch.seconds >= 399 / VERIFY_PER_S
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


async def test_user_verifies_only_a_sample(start, monkeypatch, autojump_clock):
    rig = await start(subnet=Subnet(399))
    await rig.control(command="warm")
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, 54321))
    before = rig.path_queries
    result = (await rig.control(command="verify"))[-1]["result"]
    assert result == {"checked": VERIFY_SAMPLE, "different": 0, "unchecked": 400 - VERIFY_SAMPLE}
    assert rig.path_queries - before == VERIFY_SAMPLE


COSTLY = {
    "verify": lambda turn: {},
    "probe": lambda turn: {},
    "ping": lambda turn: {"dest": "lid:9"},
    "resolve": lambda turn: {"dest": "lid:9", "no_cache": True},
    "names": lambda turn: {"gids": [gid_text(node_gid(1000 + turn))], "ask_sa": True},
}


@pytest.mark.parametrize("command", COSTLY)
async def test_loop_of_commands_costs_the_sa_only_the_users_budget(rig, monkeypatch, command, autojump_clock):
    uid = 54321
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, uid))
    monkeypatch.setattr(control, "USER_BURST", 20)
    await rig.resolve(by_gid(5))
    before = rig.sa_requests
    watch = Stopwatch()
    for turn in range(60):
        await trio.sleep(0.001)
        assert "result" in (await rig.control(command=command, **COSTLY[command](turn)))[-1]
    assert 20 <= rig.sa_requests - before <= 20 + 2 + watch.seconds * control.USER_REQUESTS_PER_S

    for uid in (12345, 0):  # read by the credentials above
        await trio.sleep(0.001)
        before = rig.sa_requests
        watch = Stopwatch()
        await rig.control(command=command, **COSTLY[command](100 + uid))
        assert rig.sa_requests > before and watch.seconds < 0.05


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


async def get(port, path):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        return b"".join([data async for data in stream])


async def test_metrics_are_served_over_http(start, port, autojump_clock):
    rig = await start(f"metrics_port {port}")
    await rig.resolve(by_gid(5))
    autojump_clock.autojump_threshold = 5
    assert rig.listeners.metrics.getsockname()[0] == "127.0.0.1"
    assert b'\nacmd_cached_paths{device="sim0",port="1"} 1.0\n' in await get(port, "/metrics")
    assert (await get(port, "/other")).startswith(b"HTTP/1.1 404")


@pytest.mark.parametrize("count", [16, 3 * metrics.MAX_CONNECTIONS])
async def test_idle_connections_do_not_take_the_metrics_port_away(start, port, cleanup, count, autojump_clock):
    await start(f"metrics_port {port}")
    autojump_clock.autojump_threshold = 5
    idle = [cleanup.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)]
    watch = Stopwatch()
    assert (await get(port, "/metrics")).startswith(b"HTTP/1.1 200")
    assert watch.seconds == 0
    closed = readable(idle)
    assert count - len(closed) < metrics.MAX_CONNECTIONS


async def test_fault_costs_only_its_command(start, port, monkeypatch, caplog, autojump_clock):
    rig = await start(f"metrics_port {port}")
    with monkeypatch.context() as patch:
        patch.setattr(rig.daemon.reporter, "status", lambda: 1 / 0)
        assert "internal error" in (await rig.control(command="status"))[-1]["error"]
        assert (await rig.control(command="resolve", dest="lid:3"))[-1]["result"]["path"]["dlid"] == 3
        autojump_clock.autojump_threshold = 5
        assert (await get(port, "/metrics")).startswith(b"HTTP/1.1 500")
    assert caplog.text.count("ZeroDivisionError") == 2
    assert b"\nacmd_internal_errors_total 2.0\n" in await get(port, "/metrics")
