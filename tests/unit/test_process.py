"""The daemon as a process: reloads, and what it tells systemd."""

import gc
import itertools
import resource
import socket
import threading
import weakref
from contextlib import suppress

import pytest
import trio

from acmd.config import hosts
from acmd.config.settings import Files, Settings
from acmd.host.os import process
from acmd.host.os.systemd import Notifier
from acmd.serve import reloads
from acmd.serve.admission import user_budget
from acmd.serve.reloads import Reloads, SettingsReader, Unreadable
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

    def read():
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
    running = await start_reloads(nursery, lambda: next(outcomes)())
    with pytest.raises(ControlError, match="ZeroDivisionError"):
        await running.reload()
    assert await running.reload() == []


async def test_blocked_readers_are_given_up_and_bounded(autojump_clock):
    autojump_clock.autojump_threshold = 0.01  # for each thread to begin its reading
    go_on = threading.Event()
    blocked = []

    def block():
        blocked.append(threading.current_thread())
        go_on.wait()

    reader = SettingsReader(block)
    try:
        (problem,) = (await reader.read_what_it_can()).problems
        assert problem.startswith("the defaults apply until a reload: reading a file took over 5 s")
        with trio.fail_after(1000):
            while "still blocked" not in problem:
                (problem,) = (await reader.read_what_it_can()).problems
        assert len(blocked) == reloads.MAX_BLOCKED_READERS
    finally:
        go_on.set()


async def test_a_hosts_file_over_its_limit_fails_a_reload_and_is_left_out_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "MAX_HOSTS", 2)
    (tmp_path / "ibacm_opts.cfg").write_text(f"retries 7\naddr_preload acm_hosts\naddr_data_file {tmp_path}/hosts")
    reader = SettingsReader(Files(directory=tmp_path).read_without_hosts)
    (tmp_path / "hosts").write_text("a fe80::1\nb fe80::2\n")
    assert len((await reader.read()).hosts) == 2
    (tmp_path / "hosts").write_text("a fe80::1\nb fe80::2\nc fe80::3\n")
    with pytest.raises(Unreadable, match="hosts:3: over the limit of 2 addresses"):
        await reader.read()
    first = await reader.read_what_it_can()
    assert (first.options.retries, len(first.hosts)) == (7, 0) and "hosts is not used" in first.problems[0]


@pytest.mark.parametrize(("limit", "served", "held"), [(65536, 16384, 20480), (40960, 16384, 20480), (1024, 409, 512)])
def test_a_users_budget_is_as_the_manual_says(monkeypatch, limit, served, held):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (limit, limit))
    assert user_budget() == (served, held)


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


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize(("cpu_s_each_second", "collected_at"), [(0, 61), (0.5, 120)], ids=["quiet", "busy"])
async def test_old_garbage_waits_for_a_quiet_second_but_not_for_ever(
    nursery, monkeypatch, cpu_s_each_second, collected_at, autojump_clock
):
    monkeypatch.setattr(process.time, "process_time", itertools.count(0, cpu_s_each_second).__next__)
    nursery.start_soon(process.collect_garbage_when_quiet)
    await trio.sleep(0.5)
    cycle = Cycle()
    gc.collect()
    garbage = weakref.ref(cycle)
    del cycle
    # With so many new objects, Python would have made a full collection.
    grown = [[] for _ in range(len(gc.get_objects()) + 200_000)]
    await trio.sleep(collected_at - 1)
    assert grown and garbage()
    await trio.sleep(1)
    assert garbage() is None
