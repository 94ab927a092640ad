"""acmctl's end of the control socket, and the destinations that it asks about. Any failure is a ControlError."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from acmd.ctl.destinations import readings
from acmd.ctl.output import progress
from acmd.wire.control.protocol import (
    CONTROL_SOCKET,
    MAX_REQUEST_LINE,
    RUN_DIR,
    Command,
    ControlError,
    Item,
    Refusal,
    Result,
    WrongShape,
    encode_line,
    from_json,
)

if TYPE_CHECKING:  # `check` must start quickly, and has no use for these.
    from acmd.wire.control.entries import Flushed, Listed
    from acmd.wire.control.history import HistoryExtent

TIMEOUT_S = 10.0
LOOKUP_TIMEOUT_S = 330.0  # The daemon bounds its own waits. This one only notices a daemon that hangs.
_RETRY_S = 0.1
_LISTENING = b"00010000"  # in /proc/net/unix, where the connections that acmd's keeper holds have the same path
_HUNG_UP = "acmd closed the connection", "if it is restarting, try again"
_SEE_STATUS = "see: systemctl status acmd"


class Unreachable(ControlError):
    """No answer came from the daemon, not even a refusal."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(Refusal.FAILED, cause, remedy)


class Absent(Unreachable):
    """The daemon is not there, or has left in the middle. It may be restarting."""


class Daemon(NamedTuple):
    """The daemon that listens in a directory. Each call is a connection of its own."""

    run_dir: str

    def call(
        self,
        command: Command[Result, Item],
        *,
        timeout_s: float = TIMEOUT_S,
        on_item: Callable[[Item], object] = lambda item: None,
        on_progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Result:
        """`timeout_s` bounds each silence, not the whole command."""
        result_type, item_type = command.reply_types()
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(timeout_s)
            self._attempt(connection.connect, self._path)
            self._attempt(_send, connection, encode_line(command=command.name, **vars(command)))
            while (line := self._attempt(replies.readline)).endswith(b"\n"):
                reply = json.loads(line)
                if "item" in reply:
                    on_item(_read(item_type, reply["item"]))
                elif "progress" in reply:
                    on_progress(*reply["progress"])
                elif "error" in reply:
                    cause, remedy = (_read(str, reply.get(key)) for key in ("cause", "remedy"))
                    raise ControlError(_read(Refusal, reply["kind"]), cause, remedy)
                else:
                    result: Result = _read(result_type, reply["result"])
                    return result
        raise Absent(*_HUNG_UP)

    def call_across_restart(self, command: Command[Result, None], within_s: float = TIMEOUT_S) -> Result:
        """As `call`, but a daemon that is absent gets `within_s` to come back."""
        deadline = time.monotonic() + within_s
        while True:
            try:
                return self.call(command, timeout_s=max(_RETRY_S, deadline - time.monotonic()))
            except Absent:
                if time.monotonic() + 2 * _RETRY_S > deadline:
                    raise
            time.sleep(_RETRY_S)

    @property
    def _path(self) -> str:
        return os.path.join(self.run_dir, CONTROL_SOCKET)

    def _attempt(self, operation: Callable[..., Any], *arguments: object) -> Any:
        try:
            return operation(*arguments)
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            raise Absent(f"acmd is not running (nothing listens on {self._path})", self._how_to_start()) from None
        except ConnectionResetError:
            raise Absent(*_HUNG_UP) from None
        except PermissionError:
            raise Unreachable(f"you may not use {self._path}", "try again with sudo") from None
        except (TimeoutError, BlockingIOError):
            raise Unreachable("acmd does not answer, and may be hung", _SEE_STATUS) from None
        except OSError as error:
            raise Unreachable(f"cannot talk to acmd at {self._path}: {error.strerror or error}", _SEE_STATUS) from None

    def _how_to_start(self) -> str:
        # Where /proc hides other users' processes, ibacm shows by its socket. acmd.socket listens on both of these.
        has_ibacms_socket = self._listens("ibacm-unix.sock") and not self._listens("ibacm.sock")
        if has_ibacms_socket or (self.run_dir == RUN_DIR and ibacm_pids()):
            return "ibacm serves this node, and starting acmd would kill its clients; --doctor and --watch are safe"
        return "start it with: systemctl start acmd"

    def _listens(self, name: str) -> bool:
        """Whether anybody listens on that socket. Connecting to find out would make systemd start a daemon."""
        path = os.fsencode(os.path.join(self.run_dir, name))
        with suppress(OSError), open("/proc/net/unix", "rb") as sockets:
            return any(row[-1:] == [path] and row[3] == _LISTENING for row in map(bytes.split, sockets))
        return False


def ibacm_pids() -> list[str]:
    """The processes of ibacm, without those that are seen to be in another network namespace."""
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as command:
            namespace = f"/proc/{pid}/ns/net"  # only root can follow this link
            is_elsewhere = os.path.exists(namespace) and not os.path.samefile(namespace, "/proc/self/ns/net")
            if command.read() == b"ibacm\n" and not is_elsewhere:
                pids.append(pid)
    return pids


def _send(connection: socket.socket, line: bytes) -> None:
    try:
        connection.sendall(line)
    except BrokenPipeError:  # the daemon has turned us away already, and said why
        return


def _read(kind: Any, value: object) -> Any:
    try:
        return from_json(kind, value)
    except WrongShape as error:
        cause = f"acmd's reply is of another release ({error})"
        raise ControlError(Refusal.FAILED, cause, "run: systemctl restart acmd") from None


# ---- Destinations ----

T = TypeVar("T")

_AT_ONCE = 8  # well within the connections that a user may hold


def for_each(dests: list[str], work: Callable[[str], T], label: str) -> list[T]:
    """Do the work for several destinations at once, and return the results in order."""
    if len(dests) == 1:
        return [work(dests[0])]
    from concurrent.futures import ThreadPoolExecutor

    results = []
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        with progress(label) as advance:
            for result in pool.map(work, dests):
                results.append(result)
                advance(len(results), len(dests))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # an interrupt must not wait for a daemon that hangs
    return results


class Batches:
    """The destinations' readings, in lists that each fit in one request. With no destination, None asks for all."""

    def __init__(self, dests: list[str]) -> None:
        batches: list[list[str]] = [[]]
        size = 0
        self._host_names = set()
        for found in for_each(dests, readings, "Reading names") if dests else ():
            if size > MAX_REQUEST_LINE // 2:
                batches.append([])
                size = 0
            batches[-1] += found
            size += len(json.dumps(found))
            if len(found) > 1:
                self._host_names.add(found[-1])
        self.each = [tuple(batch) or None for batch in batches]

    def misspelt(self, results: Iterable[Listed | Flushed | HistoryExtent]) -> tuple[str, ...]:
        """The names that neither the daemon nor the system's resolver knows."""
        return tuple(name for result in results for name in result.unknown if name not in self._host_names)


def refuse_misspelt(names: tuple[str, ...]) -> None:
    """A result that lacks a name would hide that it was misspelt. Call this after showing the result for the rest."""
    if names:
        more = f", nor are {len(names) - 1} more" if names[1:] else ""
        cause = f"{names[0]!r} is neither a host name nor a name that acmd has cached{more}"
        raise ControlError(Refusal.USAGE, cause, "give an address, a GID or lid:N, or all")
