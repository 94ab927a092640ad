"""A hand-driven ACM peer on the lab's wire, for packets that no daemon would send. It hears every multicast group."""

from __future__ import annotations

import ipaddress
import socket
import struct

from tests.lab.client import DEST, ENTRY, address
from tests.lab.fabric import frames
from tests.lab.fabric.frames import DATAGRAM_HEADER, GSI_QKEY, MULTICAST_QPN
from tests.lab.fabric.host import Host

BASE_GROUP = ipaddress.IPv6Address("ff15:4001:ffff:3:400::").packed  # default partition, min_rate and min_mtu
MESSAGE = struct.Struct(">BBBBHHQBBBBB3x64s64s16s88x")
ACM_CLASS = 0x2C
REQUEST = 0x01
REPLY = 0x81
QPN = 0xFFFFF8


def peer_request(source: str, wanted: str, tid: int = 1) -> bytes:
    (_, source_type, _, source_info), (_, wanted_type, _, wanted_info) = (
        ENTRY.unpack(address(DEST, text)) for text in (source, wanted)
    )
    types = wanted_type, 64, source_type, 64
    return MESSAGE.pack(1, ACM_CLASS, 1, REQUEST, 0, 1, tid, *types, 1, wanted_info, source_info, BASE_GROUP)


def peer_reply(tid: int) -> bytes:
    return MESSAGE.pack(1, ACM_CLASS, 1, REPLY, 0, 1, tid, 0, 0, 0, 0, 1, b"", b"", BASE_GROUP)


class Tap:
    def __init__(self, host: Host) -> None:
        self._wire = socket.socket(socket.AF_UNIX)
        self._wire.connect(str(host.fabric.wire_path))
        self._wire.settimeout(10)
        self._wire.sendall(frames.frame(frames.HELLO, f"tap {host.name} {QPN}".encode()))

    def __enter__(self) -> Tap:
        return self

    def __exit__(self, *error: object) -> None:
        self._wire.close()

    def send(self, message: bytes, lid: int = 0xC001, qpn: int = MULTICAST_QPN) -> None:
        header = DATAGRAM_HEADER.pack(qpn, GSI_QKEY, lid, 0, 0, 1, BASE_GROUP, b"")
        self._wire.sendall(frames.frame(frames.DATAGRAM, header + message))

    def receive(self) -> tuple[int, int, bytes]:
        """The next message from another queue pair: its LID, its number and the message."""
        while True:
            payload = frames.receive_payload(self._wire)
            qpn, _, lid, *_ = DATAGRAM_HEADER.unpack_from(payload)
            if qpn != QPN:
                return lid, qpn, payload[DATAGRAM_HEADER.size :]
