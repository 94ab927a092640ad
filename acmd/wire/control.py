"""The control socket's protocol: one JSON object a line.

A request is {"command": NAME, ...}, with the fields of a `Command`. Its reply is any number of
{"item": ...} and {"progress": [done, total]} lines, and then {"result": ...} or {"error": TEXT, "kind": ...}.
"""

from __future__ import annotations

import json
from enum import Enum

from acmd.wire.codec import to_json

RUN_DIR = "/run"
CONTROL_SOCKET = "acmd.sock"
MAX_REQUEST_LINE = 16384


class Refusal(Enum):
    USAGE = "usage"
    DENIED = "denied"
    FAILED = "failed"


class ControlError(Exception):
    """Why a command was not carried out, in words for an operator."""

    def __init__(self, kind: Refusal, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def encode_line(**fields: object) -> bytes:
    return json.dumps(fields, default=to_json).encode() + b"\n"
