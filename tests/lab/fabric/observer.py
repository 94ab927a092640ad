"""The tests' own requests to the SA, straight on the wire, which neither counts them nor applies faults to them."""

import itertools
import socket
import struct
from pathlib import Path

from tests.lab.fabric import frames
from tests.lab.fabric.faults import GET_TABLE, SA_CLASS, SA_HEADER_SIZE
from tests.lab.fabric.frames import GSI_QKEY, UMAD_ADDRESS, UMAD_CONTROL, UMAD_SIZE

REQUEST = struct.Struct(">4B4xQH18xQ4xQ")  # versions, class and method; transaction id, attribute, SM_Key, mask
TRUSTED = 1  # OpenSM's default sa_key
TIMEOUT_MS = 30_000


class Observer:
    """Asks from one node's QP 1. It shares no code with acmd."""

    def __init__(self, wire_path: Path, node: str, sm_lid: int, sm_key: int = 0) -> None:
        self._sm_lid = sm_lid
        self._sm_key = sm_key
        self._tids = itertools.count(1)
        self._wire = socket.socket(socket.AF_UNIX)
        self._wire.connect(str(wire_path))
        self._wire.sendall(frames.frame(frames.HELLO, f"observer {node} 0".encode()))

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *error: object) -> None:
        self._wire.close()

    def ask(self, method: int, attribute: int, mask: int, record: bytes = b"") -> bytes | None:
        """What follows the SA's header in the reply; None if the SA refuses."""
        header = UMAD_CONTROL.pack(0, 0, TIMEOUT_MS, 0, 0) + UMAD_ADDRESS.pack(1, GSI_QKEY, self._sm_lid)
        request = REQUEST.pack(1, SA_CLASS, 2, method, next(self._tids), attribute, self._sm_key, mask)
        self._wire.sendall(frames.frame(frames.MAD, header.ljust(UMAD_SIZE, b"\0") + request + record))
        payload = frames.receive_payload(self._wire)
        _, error, *_ = UMAD_CONTROL.unpack_from(payload)
        if error:
            raise TimeoutError("the SA did not answer the observer")
        reply = payload[UMAD_SIZE:]
        return None if any(reply[4:6]) else reply[SA_HEADER_SIZE:]

    def table(self, attribute: int, record_size: int, mask: int = 0) -> list[bytes]:
        """The records whose fields in `mask` are zero."""
        data = self.ask(GET_TABLE, attribute, mask)
        return [data[at : at + record_size] for at in range(0, len(data) - record_size + 1, record_size)]
