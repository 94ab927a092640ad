"""The control socket. Anyone may read; only root, or the daemon's own user, may change anything."""

from __future__ import annotations

import json
import os
import socket
from typing import Any

from acmd.serve.call import Call
from acmd.serve.commands import Commands
from acmd.serve.streams import LineStream, LineTooLong, serve_lines
from acmd.wire.control import DENIED, FAILED, MAX_REQUEST_LINE, USAGE, ControlError, encode_line


async def serve_control(listener: socket.socket, commands: Commands) -> None:
    async def converse(stream: LineStream) -> None:
        try:
            while line := await stream.read_line():
                await stream.send(await _execute(commands, stream, line))
        except LineTooLong:
            await stream.send(encode_line(error=f"a request is at most {MAX_REQUEST_LINE} bytes", kind=USAGE))

    busy = encode_line(error="you have too many connections to acmd; close some", kind=FAILED)
    await serve_lines(listener, MAX_REQUEST_LINE, converse, busy)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or not isinstance(request.get("command"), str):
        raise ControlError(USAGE, 'a request is a JSON object, such as {"command": "status"}')
    return request


async def _execute(commands: Commands, stream: LineStream, line: bytes) -> bytes:
    try:
        request = _parse(line)
        name = request["command"]
        if name in commands.changing and stream.uid not in (0, os.geteuid()):
            raise ControlError(DENIED, f"only root may use {name}; try again with sudo")
        if not (command := commands.reading.get(name) or commands.changing.get(name)):
            raise ControlError(USAGE, f"there is no command {name!r}")
        return encode_line(result=await command(Call(request, stream)))
    except ControlError as error:
        return encode_line(error=str(error), kind=error.kind)
