"""The control socket and the metrics door, against what a careless or greedy user sends."""

import socket
from functools import partial

import pytest
import trio

from acmd.serve import streams
from acmd.serve.connection import Credentials
from acmd.serve.inspection import VERIFY_PER_S
from acmd.sim.subnet import Subnet
from tests.unit.rig import Stopwatch, by_gid, gather


@pytest.fixture
def unprivileged(monkeypatch):
    monkeypatch.setattr(streams, "credentials", lambda connected: Credentials(1, 54321))


@pytest.mark.parametrize(
    "line",
    [
        b"nonsense\n",
        b"[]\n",
        b"\xff\n",
        b"[" * 4000 + b"\n",
        b"x" * 5000,
        b'{"command": 1}\n',
        b'{"command": "nothing"}\n',
        b'{"command": "resolve"}\n',
        b'{"command": "resolve", "dest": 5}\n',
        b'{"command": "resolve", "dest": "\\ud800"}\n',
        b'{"command": "resolve", "dest": "gid:::"}\n',
        b'{"command": "resolve", "dest": "lid:99999"}\n',
        b'{"command": "resolve", "dest": "lid:3", "pkey": 1e99}\n',
        b'{"command": "log-level", "level": 3}\n',
    ],
    ids=lambda line: repr(line[:50]),
)
async def test_bad_request_is_a_usage_error(rig, line, autojump_clock):
    assert (await rig.control(line))[-1]["kind"] == "usage"
    assert "result" in (await rig.control(command="status"))[-1]


async def test_unprivileged_user_reads_but_does_not_change(rig, unprivileged, autojump_clock):
    for command in ("status", "cache", "verify", "probe", "metrics"):
        assert "result" in (await rig.control(command=command))[-1]
    for command in ("flush", "warm", "reload", "log-level"):
        assert (await rig.control(command=command))[-1]["kind"] == "denied"


async def test_unprivileged_user_holds_few_connections(rig, unprivileged, autojump_clock):
    for _ in range(streams.MAX_PER_USER):
        await rig.connect("acmd.sock")
    assert b"too many connections" in await (await rig.connect("acmd.sock")).stream.receive_some()
    await trio.sleep(streams.IO_PATIENCE_S + 1)
    assert "result" in (await rig.control(command="status"))[-1]


async def test_verify_is_paced_and_runs_once_at_a_time(start, autojump_clock):
    rig = await start(subnet=Subnet(399))
    await rig.control(command="warm")
    rig.subnet.set_lids({5: rig.lid(6), 6: rig.lid(5)})
    watch = Stopwatch()
    replies = await gather(*[partial(rig.control, command="verify")] * 2)
    refused, done = sorted(replies, key=len)
    assert "another verify" in refused[0]["error"]
    assert done[-1]["result"] == {"checked": 400, "different": 2}
    assert watch.seconds >= 399 / VERIFY_PER_S
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


async def test_metrics_are_served_over_http(start, autojump_clock):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rig = await start(f"metrics_port {port}")
    await rig.resolve(by_gid(5))
    autojump_clock.autojump_threshold = 5

    async def get(path):
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            return b"".join([data async for data in stream])

    assert rig.listeners.metrics.getsockname()[0] == "127.0.0.1"
    assert b'\nacmd_cached_paths{device="sim0",port="1"} 1.0\n' in await get("/metrics")
    assert (await get("/other")).startswith(b"HTTP/1.1 404")
