"""The history: what is kept, what is folded, and who may see it."""

import os
import pwd
import subprocess
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from acmd.admin import control
from acmd.admin.history import FOLD_WITHIN_S, MAX_ACCOUNTS, MAX_ENTRIES, Accounts, History
from acmd.ctl.arguments import parse
from acmd.ctl.history import with_last_repeats
from acmd.ctl.top import rates
from acmd.host.os.askers import KERNEL, READ_TIMEOUT_S, Identity, Process, glance_at, job_in, with_job, with_user
from acmd.host.os.sockets import Credentials
from acmd.host.os.threads import Worker
from acmd.serve.statistics import ServingStatistics
from acmd.wire.acm import QUERY_SA
from acmd.wire.address import Address
from acmd.wire.control.diagnosis import Activity
from acmd.wire.control.history import PastEvent, PastLookup
from acmd.wire.control.protocol import from_json
from acmd.wire.question import Question, Step
from tests.unit.rig import by_gid, by_ip, gather, ip_request, path_request


@pytest.fixture(autouse=True)
def no_threads(monkeypatch):
    """The virtual clock does not wait for a thread, so on a busy machine every read would seem to hang."""

    async def run(worker, work):
        return work()

    monkeypatch.setattr(Worker, "run", run)


def failure(at, **fields):
    usual = PastLookup(0, at, at, 1, "lookup", "node7", None, 0.01, Step.PATH, True, "no path", 10, "mpi", 1000)
    return replace(usual, **fields)


def event(at, text):
    return PastEvent(0, at, at, 1, "event", text)


def history_of(*entries):
    history = History()
    for entry in entries:
        history.add(entry)
    return history


def test_repeats_are_folded_and_keep_the_longest_wait():
    waits = [failure(100, wait_s=2, pid=1), event(101, "x"), failure(102, wait_s=17, pid=2), failure(103, wait_s=3)]
    folded, between = history_of(*waits).entries()
    assert (folded.time, folded.last_time, folded.count, folded.wait_s, folded.pid) == (100, 103, 3, 17, 2)
    assert between.text == "x"


def test_flapping_port_is_listed_briefly_and_its_last_state_comes_last():
    flaps = history_of(*(event(at, "up" if at % 2 else "down") for at in range(101)))
    shown = [each.text.partition(" since")[0] for each in with_last_repeats(flaps.entries())]
    assert shown == ["down", "up", "up (50 times", "down (51 times"]


def test_different_stories_are_not_folded():
    others = [{"uid": 1}, {"job": "7"}, {"command": "x"}, {"dest": "x"}, {"cause": "x"}, {"wait_s": 5}, {"port": 2}]
    assert len(history_of(failure(0), *(failure(1, **each) for each in others)).entries()) == 1 + len(others)
    assert len(history_of(failure(0), failure(FOLD_WITHIN_S + 1)).entries()) == 2
    assert len(history_of(*(failure(at) for at in range(0, 7000, 10))).entries()) == 2


def test_flood_pushes_out_only_its_own_kind():
    precious = [event(0, "the SA is silent"), failure(1, uid=2000), failure(2, wait_s=17)]
    history = history_of(*precious, *(failure(3, dest=f"n{n}") for n in range(2 * MAX_ENTRIES)))
    assert [replace(each, number=0) for each in history.entries()[:3]] == precious
    assert history.entries()[-1].dest == f"n{2 * MAX_ENTRIES - 1}"
    assert (len(history.entries()), history.dropped) == (MAX_ENTRIES, MAX_ENTRIES + 3)


async def told(rig, **request):
    await trio.sleep(2 * READ_TIMEOUT_S + 0.1)
    return [line["item"] for line in (await rig.control(command="history", **request))[:-1]]


async def activity_of(rig):
    return from_json(Activity, (await rig.control(command="activity"))[-1]["result"])


async def lookups(rig, **request):
    return [each for each in await told(rig, **request) if each["kind"] == "lookup"]


async def test_slow_lookup_is_remembered_logged_and_measured(rig, caplog, autojump_clock):
    client = await rig.connect()
    await client.ask(ip_request(4))
    rig.sa.latency_s = 2.5
    await client.ask(ip_request(5))
    await client.ask(ip_request(5))
    await client.stream.aclose()

    (slow,) = await lookups(rig)
    command = Path("/proc/self/comm").read_text().strip()
    assert (slow["dest"], slow["step"], slow["failed"], slow["count"]) == ("198.18.0.5", "path", False, 1)
    assert (slow["pid"], slow["command"], slow["uid"]) == (os.getpid(), command, os.getuid())
    assert slow["wait_s"] == pytest.approx(2.5, abs=0.1)
    assert (
        f"slow lookup: 198.18.0.5 was answered after 2.5 s, for command '{command}', pid {os.getpid()}" in caplog.text
    )
    metrics = (await rig.control(command="metrics"))[-1]["result"]
    for sample in ('bucket{le="1.0"} 1.0', 'bucket{le="3.0"} 2.0', "count 2.0"):
        assert f"acmd_wait_seconds_{sample}\n" in metrics


async def test_wait_of_a_client_that_gave_up_is_remembered(rig, autojump_clock):
    rig.sa.latency_s = 4
    client = await rig.connect()
    await client.stream.send_all(ip_request(5))
    await trio.sleep(3)
    await client.stream.aclose()
    (left,) = await lookups(rig)
    assert left["failed"] and "the client left" in left["cause"] and left["wait_s"] == pytest.approx(3, abs=0.1)


async def test_query_past_the_cache_is_remembered_too(rig, autojump_clock):
    rig.sa.latency_s = 2
    client = await rig.connect()
    await client.ask(path_request(QUERY_SA, slid=2, dlid=7))
    with trio.move_on_after(1.5):
        await client.ask(path_request(QUERY_SA, slid=2, dlid=8))
    await client.stream.aclose()
    assert [(each["dest"], each["failed"]) for each in await lookups(rig)] == [("lid:7", False), ("lid:8", True)]


async def test_commands_name_stays_text_in_the_log(rig, tmp_path, caplog, autojump_clock):
    hostile = tmp_path / "\x1b[2J\n, pid 1"
    hostile.symlink_to("/bin/sh")
    rig.sa.latency_s = 2
    with subprocess.Popen([hostile], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"echo\n")
        process.stdin.flush()
        process.stdout.readline()
        await rig.resolve(by_gid(5), asker=Process(process.pid, 0))
    assert (await lookups(rig))[0]["command"] == hostile.name
    assert f"command '\\x1b[2J\\n, pid 1', pid {process.pid}" in caplog.text


async def test_everyday_refusals_stay_out_and_events_stand_between_failures(rig, caplog, autojump_clock):
    await rig.attempt(Question(dest=Address.parse("192.0.2.1")))
    await rig.attempt(by_gid(7), may_wait=False)
    await rig.attempt(by_gid(999))
    await rig.control(command="warm")
    rig.subnet.set_link(1, up=False)
    await trio.sleep(2)
    await rig.attempt(by_ip(7))
    stories = [each.get("text") or each["cause"] for each in await told(rig)]
    expected = ["active", "the SA has no path", "loaded 65 paths", "not active", "not active"]
    assert all(part in story for part, story in zip(expected, stories, strict=True))
    assert "slow lookup" not in caplog.text and caplog.text.count("failed lookup") == 2


async def test_outage_stands_before_the_failure_that_it_caused(rig, autojump_clock):
    rig.sa.silent = True
    await rig.attempt(by_gid(7), asker=KERNEL)
    _, outage, failed = await told(rig)
    assert "no reply from the SA" in outage["text"] and (failed["command"], failed["failed"]) == ("(kernel)", True)


async def test_destination_is_found_by_any_of_its_names(rig, autojump_clock):
    rig.sa.latency_s = 1.5
    await gather(*(partial(rig.resolve, question) for question in (by_ip(5), by_gid(5), by_gid(6))))
    for dest in ("198.18.0.5", "fe80::2:c903:0:b"):
        assert {each["dest"] for each in await lookups(rig, dest=[dest])} == {"198.18.0.5", "fe80::2:c903:0:b"}


async def test_user_sees_only_own_processes(rig, monkeypatch, autojump_clock):
    await rig.attempt(by_gid(998), asker=Process(os.getpid(), 54321))
    await rig.attempt(by_gid(999), asker=Process(os.getpid(), 12345))
    await (await rig.connect()).ask(ip_request(5))
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, 54321))
    own, other = await lookups(rig)
    assert (own["uid"], own["pid"]) == (54321, os.getpid())
    assert [other[name] for name in ("pid", "command", "uid", "user", "job")] == [None] * 5
    activity = (await rig.control(command="activity"))[-1]["result"]
    assert {each["uid"] for each in activity["sa_accounts"]} == {54321, None}
    assert {"command": "(other users)", "requests": 2}.items() <= activity["sa_accounts"][-1].items()
    assert activity["processes"] == [{"pid": 0, "name": "(other users)", "requests": 1}]


async def test_every_sa_request_is_put_down_to_someone(rig, autojump_clock):
    for number in range(2, 6):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as short_lived:
            short_lived.stdin.write(b"\n")
            short_lived.stdout.readline()  # Popen can return before the kernel has renamed the process
            await rig.resolve(by_gid(number), asker=Process(short_lived.pid, 1000))
    await rig.resolve(by_gid(9), asker=KERNEL)
    await told(rig)
    charged = (await rig.control(command="activity"))[-1]["result"]["sa_accounts"]
    assert ("cat", 1000, 4) in [(each["command"], each["uid"], each["requests"]) for each in charged]
    assert sum(each["requests"] for each in charged) == rig.sa_requests


async def test_user_sees_own_process_among_busier_ones(rig, monkeypatch, autojump_clock):
    requests = Counter({(pid, 0): 100 for pid in range(1, 100)} | {(os.getpid(), 54321): 1})
    monkeypatch.setattr(ServingStatistics, "requests_by_process", lambda self: requests)
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, 54321))
    own, others = (await activity_of(rig)).processes
    assert (own.pid, own.requests, others.requests) == (os.getpid(), 1, 9900)


async def test_top_takes_no_old_total_for_a_rate(rig, monkeypatch, autojump_clock):
    """An account or a process may climb into a list that was too short to show it."""
    requests = Counter({(pid, 0): 1000 for pid in range(1, 100)})
    monkeypatch.setattr(ServingStatistics, "requests_by_process", lambda self: requests)
    books = rig.daemon.recorder.accounts
    for _ in range(1000):
        books.charge(Identity("yesterday"), trio.current_time() - 86400)
    for number in range(100):
        books.charge(Identity(f"once{number}"), trio.current_time())
    before = await activity_of(rig)
    await trio.sleep(1)
    for command in ["yesterday"] + ["hammer"] * 23:
        books.charge(Identity(command), trio.current_time())
    requests[99, 0] += 5
    view = rates(before, await activity_of(rig))
    assert [(each.command, round(each.requests_per_s)) for each in view.sa_accounts[:2]] == [
        ("hammer", 23),
        ("yesterday", 1),
    ]
    assert (view.processes[0].pid, round(view.processes[0].requests_per_s)) == (99, 5)


def test_user_whose_name_was_not_to_be_had_is_found_later(monkeypatch):
    directory = {}
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: directory[uid])
    monkeypatch.setattr(pwd, "getpwnam", lambda name: SimpleNamespace(pw_uid=40003))
    assert with_user(Identity("mpi", uid=40003)).user is None
    directory[40003] = SimpleNamespace(pw_name="late")
    assert with_user(Identity("mpi", uid=40003)).user == "late"
    assert parse(["history", "--user", "late"]).user == 40003


def test_accounts_are_bounded_and_rank_by_recent_requests():
    books = Accounts()
    for _ in range(1000):
        books.charge(Identity("yesterday"), 0)
    for number in range(3 * MAX_ACCOUNTS):
        books.charge(Identity("hammer"), 86400)
        books.charge(Identity(f"once{number}", uid=1), 86400)
    busiest = books.busiest(86400)
    assert (busiest[0][0].command, len(busiest)) == ("hammer", MAX_ACCOUNTS)


async def test_hung_directory_server_costs_only_the_users_name(rig, monkeypatch, autojump_clock):
    monkeypatch.undo()
    release = threading.Event()
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: release.wait() and {}[uid])
    try:
        for uid in (40001, 40002):
            await rig.attempt(by_gid(999), asker=Process(os.getpid(), uid))
            assert {"uid": uid, "user": None, "pid": os.getpid()}.items() <= (await lookups(rig))[-1].items()
    finally:
        release.set()


@pytest.mark.parametrize(
    ("cgroups", "job"),
    [
        ("0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_3\n", "4711"),
        ("0::/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D00/step_batch/user/task_0\n", "s5K1KKYAYG5D00"),
        ("5:pids:/system.slice/slurmd.service\n4:freezer:/slurm/uid_1000/job_12/step_extern\n", "12"),
        ("0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0/slurm/job_8\n", "7"),
        ("0::/user.slice/user-1000.slice/user@1000.service/slurm/job_9\n", None),
        ("0::/system.slice/slurmstepd.scope/system\n", None),
    ],
)
def test_job_is_read_from_the_control_group(cgroups, job):
    assert job_in(cgroups) == job


def test_process_that_has_gone_is_no_error():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        identity = glance_at(Process(child.pid, 0))
    assert (identity.parent, with_job(identity).pid) == (os.getpid(), child.pid)
    assert glance_at(Process(child.pid, 0)).command is None
