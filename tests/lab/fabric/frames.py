"""Frames to and from wire.py; frame.h is the same for C."""

import socket
import struct

HELLO, MAD, REGISTER, DATAGRAM, ATTACH, DETACH, EVENT, CONTROL, UNREGISTER = range(9)
FRAME = struct.Struct("=II")  # length of the payload, kind
DATAGRAM_HEADER = struct.Struct("=IIHHBB2x16s16s")  # QPN, Q_Key, LID, P_Key index, SL, has GRH, DGID, SGID
GSI_QKEY = 0x80010000
MULTICAST_QPN = 0xFFFFFF

# The header of a umad file's packets, in three parts.
UMAD_CONTROL = struct.Struct("=5I")  # agent, status, timeout_ms, retries, length
UMAD_ADDRESS = struct.Struct(">IIH")  # QPN, Q_Key, LID
UMAD_ROUTE = struct.Struct("=BxB3x16s4xH")  # SL, has GRH, GID, P_Key index
UMAD_SIZE = 64


def frame(kind: int, payload: bytes) -> bytes:
    return FRAME.pack(len(payload), kind) + payload


def receive_payload(connection: socket.socket) -> bytes:
    length, _ = FRAME.unpack(connection.recv(FRAME.size, socket.MSG_WAITALL))
    return connection.recv(length, socket.MSG_WAITALL)
