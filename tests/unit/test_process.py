"""The daemon as a process: reloads, its memory limit, and what it tells systemd."""

import math
import socket
import threading
from contextlib import suppress

import pytest
import trio

from acmd.config.settings import Settings
from acmd.host.os.memory import free_bytes
from acmd.host.os.systemd import Notifier
from acmd.serve import reloads
from acmd.serve.reloads import Reloads, Unreadable, read_unless_blocked
from acmd.wire.control.protocol import ControlError
from tests.unit.rig import gather


async def start_reloads(nursery, read):
    async def apply(settings):
        return settings.problems

    started = Reloads(read, apply)
    nursery.start_soon(started.run)
    return started


async def test_requests_during_a_reading_share_the_next_one(nursery):
    readings = []
    go_on = threading.Event()

    def read(room_bytes):
        readings.append(f"reading {len(readings)}")
        go_on.wait()
        return Settings(problems=readings[-1:])

    running = await start_reloads(nursery, read)
    running.request()
    while not readings:
        await trio.sleep(0.01)
    go_on.set()
    assert await gather(*[running.reload] * 40) == [["reading 1"]] * 40


async def test_a_fault_in_the_reader_costs_only_that_reload(nursery):
    outcomes = iter([lambda: 1 / 0, Settings])
    running = await start_reloads(nursery, lambda room_bytes: next(outcomes)())
    with pytest.raises(ControlError, match="ZeroDivisionError"):
        await running.reload()
    assert await running.reload() == []


def test_blocked_readers_are_given_up_and_bounded(monkeypatch):
    monkeypatch.setattr(reloads, "BLOCKED_S", 0.01)
    go_on = threading.Event()
    before = set(threading.enumerate())
    try:
        for _ in range(reloads.MAX_BLOCKED_READERS):
            with pytest.raises(Unreadable, match="gave nothing"):
                read_unless_blocked(lambda room_bytes: go_on.wait())
        with pytest.raises(Unreadable, match="still blocked"):
            read_unless_blocked(lambda room_bytes: Settings())
    finally:
        go_on.set()
        for thread in set(threading.enumerate()) - before:
            thread.join()


V2 = {
    "proc/self/cgroup": "0::/system.slice/acmd.service",
    "sys/fs/cgroup/system.slice/memory.max": "1000",
    "sys/fs/cgroup/system.slice/memory.current": "900",
    "sys/fs/cgroup/system.slice/memory.stat": "anon 500\ninactive_file 30\nactive_file 20",
    "sys/fs/cgroup/system.slice/acmd.service/memory.max": "max",
    "sys/fs/cgroup/system.slice/acmd.service/memory.current": "400",
    "sys/fs/cgroup/system.slice/acmd.service/memory.stat": "inactive_file 0\nactive_file 0",
}
V1 = {
    "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/\n0::/",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/job/memory.stat": "total_inactive_file 1\ntotal_active_file 2",
}


@pytest.mark.parametrize(
    ("files", "free"),
    [(V2, 150), (V2 | {"sys/fs/cgroup/system.slice/acmd.service/memory.high": "300"}, 0), (V1, 303), ({}, math.inf)],
    ids=["a parent's limit", "over its own", "version 1", "no /proc"],
)
def test_free_memory_is_that_of_the_tightest_cgroup(tmp_path, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_bytes(tmp_path) == free


async def test_systemd_that_does_not_read_stalls_nobody_and_misses_nothing(short_dir, monkeypatch, start, nursery):
    monkeypatch.setenv("NOTIFY_SOCKET", str(short_dir / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(str(short_dir / "notify"))
        notifier = Notifier()
        for _ in range(1000):
            notifier.notify_nowait("STATUS=filling the queue")
        rig = await start(notifier=notifier, settle_s=0)
        assert (await rig.control(command="status"))[-1]["result"]
        heard = b""
        with trio.fail_after(5):
            while b"READY=1" not in heard:
                await trio.lowlevel.wait_readable(systemd)
                with suppress(BlockingIOError):
                    heard = systemd.recv(999)
