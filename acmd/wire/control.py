"""The control socket's protocol: one JSON object a line.

A request is {"command": NAME, ...}. Its reply is any number of {"item": ...} and {"progress": [done, total]}
lines, and then {"result": ...} or {"error": TEXT, "kind": USAGE, DENIED or FAILED}.
"""

from __future__ import annotations

import json

RUN_DIR = "/run"
CONTROL_SOCKET = "acmd.sock"
USAGE, DENIED, FAILED = "usage", "denied", "failed"
WARNING, CRITICAL = "warning", "critical"  # the severities of a status report's problems
MAX_REQUEST_LINE = 4096


class ControlError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def encode_line(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"
