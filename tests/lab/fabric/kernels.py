"""The kernel of every cabled node, whether or not it is a host, as far as an echo meets it.

Its reply is the refusal of a Get that no agent takes, which Linux sends only if the port has the GID in the GRH.
"""

from typing import NamedTuple

from tests.lab.fabric.faults import GET, refusal

CM_CLASS = 7
UNSUPPORTED = 0x000C
FULL_MEMBER = 0x8000


def is_echo(mad: bytes) -> bool:
    return mad[1] == CM_CLASS and mad[3] == GET


def reply_to(echo: bytes) -> bytes:
    return refusal(echo, UNSUPPORTED)


def admits(own_pkeys: list[int], pkey: int) -> bool:
    """Both ends must be in the partition, and one of them a full member."""
    partition = pkey & ~FULL_MEMBER
    shared = [own for own in own_pkeys if own & ~FULL_MEMBER == partition]
    return bool(partition) and any((pkey | own) & FULL_MEMBER for own in shared)


class Kernel(NamedTuple):
    """What the subnet manager gave a node's port."""

    node: str
    lids: list[int]
    gids: list[str]  # in hexadecimal: the port's own, then its aliases
    pkeys: list[int]
