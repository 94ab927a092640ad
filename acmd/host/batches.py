"""Reading from and writing to many sockets at once. None of it waits, and the loops run in C.

Entering the kernel twice for each request is what keeps Python behind ibacm, so io_uring takes a whole batch
in one call. Where it is missing or switched off, as RHEL 9 and containers have it, there is a call for each socket.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from array import array
from ctypes import c_uint32
from itertools import accumulate, repeat
from operator import add

MAX_BATCH = 32  # with more, clients sit idle until the whole batch is answered
READ_SIZE = 479  # the most that CPython's small-object allocator holds, and above any stock client's request

_SMALLEST_RING_BATCH = 6  # below this, filling the ring costs more than it saves
_ENTRIES = 2 * MAX_BATCH  # the first half of the submission entries read, and the second half write
_SYS_SETUP, _SYS_ENTER, _GET_EVENTS, _OFFSET_OF_ENTRIES = 425, 426, 1, 0x10000000
_OP_SEND, _OP_RECV, _DONT_WAIT_NO_SIGNAL = 26, 27, 0x4040
_FEATURE_OF_LINUX_5_12 = 1 << 9  # NATIVE_WORKERS; all that we use is older


class Batches:
    def read(self, fds: list[int]) -> list[bytes | None]:
        """What each socket has: empty at its end, and None after an error."""
        found: list[bytes | None] = []
        while len(found) < len(fds):
            try:
                found += map(os.read, fds[len(found) :], repeat(READ_SIZE))
            except OSError:
                found.append(None)
        return found

    def write(self, fds: list[int], messages: list[bytes]) -> list[int]:
        """How many bytes each socket took. No message may exceed READ_SIZE."""
        sent: list[int] = []
        while len(sent) < len(fds):
            try:
                sent += map(os.write, fds[len(sent) :], messages[len(sent) :])
            except OSError:
                sent.append(0)
        return sent

    def close(self) -> None:
        pass


class _Parameters(ctypes.Structure):
    """struct io_uring_params. From `sq_head` on, each field is an offset into the rings' memory."""

    _fields_ = (
        ("sq_entries", c_uint32), ("cq_entries", c_uint32), ("settings", c_uint32 * 3), ("features", c_uint32),
        ("reserved", c_uint32 * 4),
        ("sq_head", c_uint32), ("sq_tail", c_uint32), ("sq_other", c_uint32 * 4), ("sq_array", c_uint32),
        ("sq_reserved", c_uint32 * 3),
        ("cq_head", c_uint32), ("cq_tail", c_uint32), ("cq_other", c_uint32 * 3), ("completions", c_uint32),
        ("cq_reserved", c_uint32 * 4),
    )  # fmt: skip


class RingBatches(Batches):
    """Every operation is non-blocking, and so complete by the time that the call returns."""

    def __init__(self) -> None:
        self._syscall, layout = ctypes.CDLL(None, use_errno=True).syscall, _Parameters()
        self._fd = self._syscall(_SYS_SETUP, _ENTRIES, ctypes.byref(layout))
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "io_uring_setup")
        if not layout.features & _FEATURE_OF_LINUX_5_12:
            self.close()
            raise OSError(errno.ENOSYS, "io_uring is too old")
        end_of_completions = layout.completions + 16 * layout.cq_entries
        rings = memoryview(mmap.mmap(self._fd, max(end_of_completions, layout.sq_array + 4 * _ENTRIES)))
        self._sq_head, self._sq_tail, self._cq_head, self._cq_tail = (
            rings[at : at + 4].cast("I") for at in (layout.sq_head, layout.sq_tail, layout.cq_head, layout.cq_tail)
        )
        self._order = rings[layout.sq_array : layout.sq_array + 4 * _ENTRIES].cast("I")
        self._rotations = memoryview(array("I", range(_ENTRIES)) * 2)
        completions = rings[layout.completions : end_of_completions]
        self._completed, self._results = completions.cast("Q")[::2], completions.cast("i")[2::4]

        # Each view is one field of all the 64-byte submission entries.
        entries = memoryview(mmap.mmap(self._fd, 64 * _ENTRIES, offset=_OFFSET_OF_ENTRIES))
        self._fds, self._sizes, flags = (entries.cast("i")[word::16] for word in (1, 6, 7))
        self._addresses, numbers = (entries.cast("Q")[word::8] for word in (2, 4))
        self._buffer = mmap.mmap(-1, MAX_BATCH * READ_SIZE)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self._starts = [slot * READ_SIZE for slot in range(MAX_BATCH)]
        for number in range(_ENTRIES):
            entries[64 * number] = _OP_RECV if number < MAX_BATCH else _OP_SEND
            flags[number], numbers[number] = _DONT_WAIT_NO_SIGNAL, number
            self._addresses[number], self._sizes[number] = self._base + self._starts[number % MAX_BATCH], READ_SIZE

    def _run(self, first: int, fds: list[int]) -> list[int]:
        """Submit the entries from `first` for these sockets. Each result is a size, or an errno below zero."""
        count, tail, head = len(fds), self._sq_tail[0], self._cq_head[0]
        self._fds[first : first + count] = array("i", fds)
        shift = (first - tail) % _ENTRIES
        self._order[:] = self._rotations[shift : shift + _ENTRIES]
        self._sq_tail[0] = end = (tail + count) % (1 << 32)
        while self._cq_tail[0] != end:  # the two rings advance together
            unsent = (end - self._sq_head[0]) % (1 << 32)
            failed = self._syscall(_SYS_ENTER, self._fd, unsent, count, _GET_EVENTS, None, None) < 0
            if failed and ctypes.get_errno() not in (errno.EINTR, errno.EAGAIN):
                raise OSError(ctypes.get_errno(), "io_uring_enter")
        at = head % len(self._results)
        wrapped = max(0, at + count - len(self._results))
        numbers = self._completed[at : at + count].tolist() + self._completed[:wrapped].tolist()
        results = self._results[at : at + count].tolist() + self._results[:wrapped].tolist()
        self._cq_head[0] = end
        # In practice they complete in order, but nothing promises it.
        return (
            results if numbers == sorted(numbers) else [pair[1] for pair in sorted(zip(numbers, results, strict=True))]
        )

    def read(self, fds: list[int]) -> list[bytes | None]:
        if len(fds) < _SMALLEST_RING_BATCH:
            return super().read(fds)
        sizes = self._run(0, fds)
        if min(sizes) < 0:
            return [None if n < 0 else self._buffer[at : at + n] for at, n in zip(self._starts, sizes, strict=False)]
        return list(map(self._buffer.__getitem__, map(slice, self._starts, map(add, self._starts, sizes))))

    def write(self, fds: list[int], messages: list[bytes]) -> list[int]:
        if len(fds) < _SMALLEST_RING_BATCH:
            return super().write(fds, messages)
        data, sizes = b"".join(messages), array("i", list(map(len, messages)))
        self._buffer[: len(data)] = data
        self._sizes[MAX_BATCH : MAX_BATCH + len(fds)] = sizes
        self._addresses[MAX_BATCH : MAX_BATCH + len(fds)] = array("Q", list(accumulate(sizes[:-1], initial=self._base)))
        sent = self._run(MAX_BATCH, fds)
        return sent if min(sent) >= 0 else [max(0, size) for size in sent]

    def close(self) -> None:
        os.close(self._fd)


def open_batches() -> Batches:
    try:
        return RingBatches()
    except OSError:
        return Batches()
