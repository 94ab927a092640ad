"""acmctl's end of the control socket. Whatever goes wrong becomes one ControlError."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from acmd.wire.control.protocol import (
    CONTROL_SOCKET,
    Command,
    ControlError,
    Item,
    Refusal,
    Result,
    WrongShape,
    encode_line,
    from_json,
)

TIMEOUT_S = 10.0
LOOKUP_TIMEOUT_S = 330.0  # the daemon has its own bound, of 5 minutes at most
_RETRY_S = 0.1
_HUNG_UP = "acmd closed the connection; if it is restarting, try again"


class Unreachable(ControlError):
    """No answer came from the daemon, not even a refusal."""

    def __init__(self, message: str) -> None:
        super().__init__(Refusal.FAILED, message)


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
                    raise ControlError(_read(Refusal, reply["kind"]), reply["error"])
                else:
                    result: Result = _read(result_type, reply["result"])
                    return result
        raise Absent(_HUNG_UP)

    def call_across_restart(self, command: Command[Result, None], within_s: float = TIMEOUT_S) -> Result:
        """A daemon that is absent has until then to come back."""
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
            cause = f"acmd is not running (nothing listens on {self._path}); start it with: systemctl start acmd"
            raise Absent(cause) from None
        except ConnectionResetError:
            raise Absent(_HUNG_UP) from None
        except PermissionError:
            cause = f"you may not use {self._path}; try again with sudo"
        except (TimeoutError, BlockingIOError):
            cause = "acmd does not answer, and may be hung; see: systemctl status acmd"
        except OSError as error:
            cause = f"cannot talk to acmd at {self._path}: {error.strerror or error}; see: systemctl status acmd"
        raise Unreachable(cause)


def _send(connection: socket.socket, line: bytes) -> None:
    try:
        connection.sendall(line)
    except BrokenPipeError:  # the daemon has turned us away already, and said why
        return


def _read(kind: Any, value: object) -> Any:
    try:
        return from_json(kind, value)
    except WrongShape as error:
        cause = f"acmd's reply is of another release ({error}); run: systemctl restart acmd"
        raise ControlError(Refusal.FAILED, cause) from None
