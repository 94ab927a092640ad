"""The history: what is kept, what is folded, and who may see it."""

from dataclasses import replace

from acmd.control.history import FOLD_WITHIN_S, MAX_ENTRIES, History
from acmd.wire.history import PastEvent, PastLookup
from acmd.wire.origins import Step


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


def test_different_stories_are_not_folded():
    others = [{"uid": 1}, {"job": "7"}, {"command": "x"}, {"dest": "x"}, {"cause": "x"}, {"wait_s": 5}]
    assert len(history_of(failure(0), *(failure(1, **each) for each in others)).entries()) == 1 + len(others)
    assert len(history_of(failure(0), failure(FOLD_WITHIN_S + 1)).entries()) == 2
    assert len(history_of(*(failure(at) for at in range(0, 7000, 10))).entries()) == 2


def test_flood_pushes_out_only_its_own_kind():
    precious = [event(0, "the SA is silent"), failure(1, uid=2000), failure(2, wait_s=17)]
    history = history_of(*precious, *(failure(3, dest=f"n{n}") for n in range(2 * MAX_ENTRIES)))
    assert [replace(each, number=0) for each in history.entries()[:3]] == precious
    assert history.entries()[-1].dest == f"n{2 * MAX_ENTRIES - 1}"
    assert (len(history.entries()), history.dropped) == (MAX_ENTRIES, MAX_ENTRIES + 3)
