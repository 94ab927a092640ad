"""The ways in which the lab's SA and peers can be made to misbehave. The wire does this to them."""

import random
import struct
from dataclasses import dataclass

from tests.lab.fabric.frames import GSI_QKEY

# Methods
GET = 0x01
SET = 0x02
REPORT = 0x06
GET_TABLE = 0x12
DELETE = 0x15
RESPONSE = 0x80

# Statuses
BUSY = 0x0001
REDIRECT = 0x0002
NO_RESOURCES = 0x0100

SA_CLASS = 3
SA_HEADER_SIZE = 56
MAD_SIZE = 256
REDIRECT_QPN = 0xFFFFFE  # above any that adapter.c hands out
KINDS = {0x01: "probe", 0x02: "report", 0x03: "subscription", 0x31: "service", 0x35: "path", 0x38: "join"}

chance = random.Random(1).random


def kind_of(mad: bytes) -> str:
    """What an SA request or reply is about: one of KINDS, "table" (of paths) or "other"."""
    kind = KINDS.get(int.from_bytes(mad[16:18], "big"), "other")
    return "table" if kind == "path" and mad[3] & ~RESPONSE == GET_TABLE else kind


def refusal(request: bytes, status: int) -> bytes:
    method = RESPONSE | (GET if request[3] == SET else request[3])
    return request[:3] + struct.pack(">BH", method, status) + request[6:]


def redirection(request: bytes, lid: int) -> bytes:
    class_port_info = struct.pack(">BB26xHHII", 1, 2, lid, 0xFFFF, REDIRECT_QPN, GSI_QKEY)
    return (refusal(request, REDIRECT)[:SA_HEADER_SIZE] + class_port_info).ljust(MAD_SIZE, b"\0")


@dataclass
class Faults:
    delay_s: float = 0  # before each request reaches the SA
    loss: float = 0  # the share of requests that are dropped
    busy: float = 0  # the share of requests that are answered BUSY
    redirect: bool = False  # requests to QP 1 are sent on to another queue pair
    only_qp1: bool = False  # requests from any other queue pair are dropped
    ignore: str = ""  # a kind of request that is dropped
    refuse: str = ""  # a kind of request that is answered "no resources"
    truncate: str = ""  # a kind of reply that is cut short, in the middle of a record
    hold: str = ""  # a kind of reply that is kept back until the faults next change
    always_redirect: bool = False  # every request is sent on, wherever it went
    echo_loss: float = 0  # the share of echoes that get no reply
    echo_any_gid: bool = False  # a port answers, from its own GID, an echo that names another

    def drops(self, request: bytes, source_qpn: int) -> bool:
        return kind_of(request) == self.ignore or (self.only_qp1 and source_qpn != 1) or chance() < self.loss

    def drops_echo(self) -> bool:
        return chance() < self.echo_loss

    def reply_instead(self, request: bytes, lid: int, qpn: int) -> bytes | None:
        if self.always_redirect or (self.redirect and qpn == 1):
            return redirection(request, lid)
        if kind_of(request) == self.refuse:
            return refusal(request, NO_RESOURCES)
        return refusal(request, BUSY) if chance() < self.busy else None

    def damaged(self, reply: bytes) -> bytes:
        if kind_of(reply) != self.truncate:
            return reply
        half = (len(reply) - SA_HEADER_SIZE) // 128 * 64
        return reply[: SA_HEADER_SIZE + half + 41]  # ends inside the next path's DLID
