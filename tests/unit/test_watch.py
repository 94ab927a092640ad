"""Watch mode's estimate and reports. The kernel tier has the real queries."""

import json
import struct
import sys

import pytest

from acmd.fabric.pace import SubnetSize
from acmd.main import main
from acmd.paths.cache import MAX_SINGLE_PATHS
from acmd.sim.model import node_gid
from acmd.watch.command import Watch, json_report, text_report
from acmd.watch.estimate import Estimate
from acmd.wire.kernel import IP_RESOLVE, RESOLVE
from acmd.wire.netlink import REQUEST, Message, attribute
from acmd.wire.question import Qos, Question

PORT = ("mlx5_0", 1)
TCP = 0x0106_0000


def question(peer, tcp_port=7471, pkey=0xFFFF):
    return Question(dgid=peer.to_bytes(16, "big"), pkey=pkey, qos=Qos(TCP + tcp_port, 0), port=PORT)


@pytest.fixture(autouse=True)
def draw_the_middle(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.5)


def spared(timed_questions):
    """On 320 ports a table costs 10 queries, and is fetched after 15."""
    size = SubnetSize()
    size.note_count(320)
    estimate = Estimate(size)
    for at, each in timed_questions:
        estimate.add(each, at)
    return estimate.by_port[PORT]["repeats"], estimate.by_port[PORT]["by_tables"]


@pytest.mark.parametrize(
    ("timed_questions", "expected"),
    [
        ([(0, question(n % 600, 40000 + n)) for n in range(1200)], (15, 1169)),
        ([(0, question(n)) for n in range(15)], (0, 0)),
        ([(0, question(n, pkey=0x8001 + n % 2)) for n in range(600)], (0, 568)),
        ([(4 * n, question(n)) for n in range(600)], (0, 0)),
        ([(0, question(n)) for n in range(20)] + [(899, question(20)), (901, question(21))], (0, 5)),
        ([(at, question(1, 1000 + at)) for at in (0, 100, 899, 901, 902)], (3, 0)),
    ],
    ids=[
        "one table serves all services",
        "a small job gets none",
        "each partition has its burst",
        "a pause ends a burst",
        "a table lasts 15 minutes",
        "so does an answer",
    ],
)
def test_what_counts_as_spared(timed_questions, expected):
    assert spared(timed_questions) == expected


def test_the_oldest_answers_are_forgotten():
    many = [(0, question(n, pkey=n % 30000)) for n in range(MAX_SINGLE_PATHS + 1)]
    assert spared([*many, many[0], many[-1]]) == (1, 0)


def query(sequence, device=b"mlx5_0", flags=REQUEST):
    payload = struct.pack("64sBBH", device, 1, 2, 0) + attribute(4, node_gid(2))
    return Message(RESOLVE, flags, sequence, payload).encode().ljust(192, b"\0")


def test_only_path_queries_count_and_a_gap_in_their_numbers_is_reported():
    watch = Watch()
    others = [query(7, flags=0), Message(IP_RESOLVE, REQUEST, 9, bytes(4) + attribute(9, bytes(4))).encode(), b"x"]
    for datagram in [query(2**32 - 1), *others, query(1), query(0), query(5)]:
        watch.hear(0, datagram)
    report = json.loads(json_report(watch, 1, final=True))
    assert report["ports"] == [{"port": "mlx5_0/1", "queries": 4, "spared": 3, "repeats": 3, "by_tables": 0}]
    assert report["missed"] == 3 and "3 more came" in text_report(watch, 1, final=False)


def test_a_devices_name_stays_text():
    watch = Watch()
    watch.hear(0, query(1, b"a\x1b[2J\n"))
    assert "a\\x1b[2J\\n/1: 1 path queries" in text_report(watch, 1, final=False)


@pytest.mark.parametrize(
    "arguments", ["--json", "--interval 5", "--ports 64", "--interval 0", "--watch --check-config"]
)
def test_flags_that_do_not_go_together_are_refused(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["acmd", "--check-config", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
