"""What is compared: each function turns a case's replies into what must be equal. All but `exact` are exceptions."""

import re
from collections.abc import Callable, Sequence

from tests.lab.client import ENODATA, HEADER, RESOLVE, SUCCESS, TID, stated_length

Answer = bytes | str
View = Callable[[Sequence[bytes], Sequence[bytes]], Answer]


def blank(reply: bytes, start: int, end: int) -> bytes:
    return reply[:start] + bytes(len(reply[start:end])) + reply[end:]


def exact(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """Everything, even that ibacm sets the ACK bit on some replies and not on others."""
    return b"".join(replies)


def well_formed(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """Only the framing: for requests that stock ibacm fails although it ought to serve them."""
    request = requests[-1]
    reply = replies[-1]
    if len(reply) >= HEADER.size:
        framing = reply[0], reply[1] & 0x7F, stated_length(reply), reply[8:16]
        if framing == (1, request[1], len(reply), request[8:16]):
            return "any well-formed reply"
    return reply


def refusal(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """Any well-formed failure: for requests to which stock ibacm's status is wrong or undefined."""
    if isinstance(well_formed(requests, replies), str) and replies[-1][2] != SUCCESS:
        return "any well-formed refusal"
    return replies[-1]


def without_counters(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """Counter values depend on how a daemon caches. How many there are is still compared."""
    return blank(replies[-1], HEADER.size, len(replies[-1]))


def without_provider(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """The provider's name is the daemon's own, and ibacm leaves two reserved bytes uninitialised."""
    return blank(blank(replies[-1], 26, 28), 32, 96)


def without_service_id(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """ibacm drops the service ID before it asks the SA, which would have echoed it."""
    return blank(replies[-1], 24, 32)


def early_or_nodata(requests: Sequence[bytes], replies: Sequence[bytes]) -> Answer:
    """NODELAY, then the same request waiting. A daemon that already knows the path may say so at once."""
    first, second = replies
    return (HEADER.pack(1, RESOLVE, ENODATA, b"", HEADER.size, TID) if first == second else first) + second


def without_provider_text(output: str) -> str:
    return re.sub(r"^((?:[^,\n]*,){4}\d+,)[^,\n]*", r"\1PROVIDER", output, flags=re.MULTILINE)


def without_counters_text(output: str) -> str:
    return re.sub(r"(,| : )\d+", r"\1N", output)


def without_reason_text(output: str) -> str:
    """ib_acme prints the status as an errno; see `refusal`."""
    return re.sub(r"failed: .*", "failed", output)
