"""Hears a netlink multicast group without receiving from it.

Once one of its path queries has reached any socket, the kernel waits 2 s for a reply. So this socket has an eBPF
filter, which copies each message to a queue and then drops it. The kernel finds that the message reached nobody, and
asks the SA at once. If ibacm has received it, the kernel waits for ibacm as it always does. No process has to run for
any of that, so a reader that is slow or suspended delays nothing.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import resource
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

QUEUE_LENGTH = 32768  # messages, in 6 MiB of the kernel's memory; when the queue is full, the oldest is dropped
_MESSAGE_SIZE = 192  # a path query with every attribute has 160 bytes
_ENTRY = struct.Struct(f"Q{_MESSAGE_SIZE}s")  # when it was sent, in nanoseconds of the monotonic clock; the message

# The C library has no wrapper for bpf(2). These machines are all little-endian, as `_instruction` assumes.
_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_MAP_CREATE = 0
_PROG_LOAD = 5
_MAP_LOOKUP_AND_DELETE_ELEM = 21
_MAP_TYPE_QUEUE = 22
_PROG_TYPE_SOCKET_FILTER = 1
_SO_ATTACH_BPF = 50

# The eBPF opcodes that the filter uses. A name that ends in CONSTANT takes its operand from the instruction.
_MOVE = 0xBF
_MOVE_CONSTANT = 0xB7
_ADD_CONSTANT = 0x07
_LOAD_32 = 0x61
_LOAD_64_CONSTANT = 0x18  # it takes the room of two instructions
_STORE_64 = 0x7B
_STORE_64_CONSTANT = 0x7A
_SKIP_IF_ABOVE_CONSTANT = 0x25
_SKIP_IF_BELOW_CONSTANT = 0xA5
_CALL = 0x85
_EXIT = 0x95
_STACK = 10  # the register that points just past the stack
_IS_MAP_FD = 1

# The kernel's functions that the filter calls. They take their arguments in registers 1 to 4, and return in 0.
_KTIME_GET_NS = 5
_SKB_LOAD_BYTES = 26
_MAP_PUSH_ELEM = 87
_DROP_OLDEST = 2


def _instruction(opcode: int, target: int = 0, source: int = 0, *, offset: int = 0, constant: int = 0) -> bytes:
    return struct.pack("<BBhi", opcode, source << 4 | target, offset, constant)


def _filter_program(queue_fd: int) -> list[bytes]:
    """Build an entry on the stack, push it to the queue, and return 0, which drops the message."""
    packet = 6  # a register that survives calls
    start_entry = [
        _instruction(_MOVE, packet, 1),
        _instruction(_CALL, constant=_KTIME_GET_NS),
        _instruction(_STORE_64, _STACK, 0, offset=-_ENTRY.size),
        *(_instruction(_STORE_64_CONSTANT, _STACK, offset=at) for at in range(-_MESSAGE_SIZE, 0, 8)),
        _instruction(_LOAD_32, 4, packet),  # the packet's first field is its length
    ]
    copy_and_push = [
        _instruction(_MOVE, 1, packet),
        _instruction(_MOVE_CONSTANT, 2),
        _instruction(_MOVE, 3, _STACK),
        _instruction(_ADD_CONSTANT, 3, constant=-_MESSAGE_SIZE),
        _instruction(_CALL, constant=_SKB_LOAD_BYTES),
        _instruction(_LOAD_64_CONSTANT, 1, _IS_MAP_FD, constant=queue_fd),
        _instruction(0),
        _instruction(_MOVE, 2, _STACK),
        _instruction(_ADD_CONSTANT, 2, constant=-_ENTRY.size),
        _instruction(_MOVE_CONSTANT, 3, constant=_DROP_OLDEST),
        _instruction(_CALL, constant=_MAP_PUSH_ELEM),
    ]
    return [
        *start_entry,
        _instruction(_SKIP_IF_ABOVE_CONSTANT, 4, offset=len(copy_and_push) + 1, constant=_MESSAGE_SIZE),
        _instruction(_SKIP_IF_BELOW_CONSTANT, 4, offset=len(copy_and_push), constant=1),
        *copy_and_push,
        _instruction(_MOVE_CONSTANT, 0),
        _instruction(_EXIT),
    ]


_libc = ctypes.CDLL(None, use_errno=True)


def _bpf(command: int, attributes: bytes) -> int:
    number = _BPF_SYSCALLS.get(platform.machine())
    if number is None:
        raise OSError(errno.ENOSYS, f"bpf(2) is not known on {platform.machine()}")
    result: int = _libc.syscall(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _load_filter(queue_fd: int) -> int:
    program = _filter_program(queue_fd)
    code = ctypes.create_string_buffer(b"".join(program))
    licence = ctypes.create_string_buffer(1)  # since Linux 5.8, none of the functions that it calls needs one
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    return _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_SOCKET_FILTER, len(program), *addresses))


class Tap:
    """The reading end of the filter's queue."""

    def __init__(self, queue_fd: int) -> None:
        self._entry = ctypes.create_string_buffer(_ENTRY.size)
        self._pop = struct.pack("IQQ", queue_fd, 0, ctypes.addressof(self._entry))

    def take(self) -> Iterator[tuple[float, bytes]]:
        """Empty the queue, oldest first. Yields each message's `time.monotonic`, and the message padded with zeros."""
        for _ in range(QUEUE_LENGTH):
            try:
                _bpf(_MAP_LOOKUP_AND_DELETE_ELEM, self._pop)
            except FileNotFoundError:
                return
            sent_ns, message = _ENTRY.unpack(self._entry.raw)
            yield sent_ns / 1e9, message


@contextmanager
def open_tap(protocol: int, group_mask: int) -> Iterator[Tap]:
    """Raises OSError, and then has not joined the group."""
    with suppress(ValueError):  # before Linux 5.11, the queue counts as locked memory
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol))
        queue_fd = _bpf(_MAP_CREATE, struct.pack("IIII", _MAP_TYPE_QUEUE, 0, _ENTRY.size, QUEUE_LENGTH))
        stack.callback(os.close, queue_fd)
        filter_fd = _load_filter(queue_fd)
        stack.callback(os.close, filter_fd)
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_BPF, filter_fd)
        listener.bind((0, group_mask))  # last, so that no message arrives unfiltered
        yield Tap(queue_fd)
