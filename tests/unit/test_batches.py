"""One contract for both ways of reading and writing many sockets."""

import random
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from acmd.host.batches import MAX_BATCH, READ_SIZE, Batches, open_batches


@pytest.fixture(params=[Batches, open_batches], ids=["plain", "the best available"])
def batches(request):
    with closing(request.param()) as opened:
        yield opened


@pytest.fixture
def pairs():
    with ExitStack() as stack:
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        yield [[stack.enter_context(end) for end in socket.socketpair(type=kind)] for _ in range(MAX_BATCH)]


def test_each_message_reaches_its_own_socket(batches, pairs):
    chance = random.Random(1)
    for _ in range(300):  # many times round the rings
        chosen = chance.sample(pairs, chance.randint(0, MAX_BATCH))
        messages = [chance.randbytes(chance.randint(1, READ_SIZE)) for _ in chosen]
        assert batches.write([ours.fileno() for ours, _ in chosen], messages) == list(map(len, messages))
        assert batches.read([theirs.fileno() for _, theirs in chosen]) == messages


def test_trouble_on_one_socket_touches_no_other(batches, pairs):
    fds, (_, closed), (full, _) = [ours.fileno() for ours, _ in pairs], pairs[1], pairs[2]
    closed.close()
    for _, theirs in pairs[3:]:
        theirs.send(b"request")
    with suppress(BlockingIOError):
        while True:
            full.send(bytes(4096))
    assert batches.read(fds) == [None, b"", None] + [b"request"] * (MAX_BATCH - 3)
    assert batches.write(fds, [b"reply"] * MAX_BATCH) == [5, 0, 0] + [5] * (MAX_BATCH - 3)
