"""The names and IP addresses that ACM resolves. Equal addresses compare equal: names are kept in lower case."""

from __future__ import annotations

from ipaddress import ip_address
from typing import NamedTuple

# The type codes of the client and the peer protocol.
NAME, IPV4, IPV6 = 1, 2, 3
FIELD_SIZE = 64
IP_SIZES = {IPV4: 4, IPV6: 16}


class Address(NamedTuple):
    kind: int
    value: bytes

    @classmethod
    def parse(cls, text: str) -> Address:
        if ":" in text or text.replace(".", "").isdigit():
            try:
                return cls.of_ip(ip_address(text).packed)
            except ValueError:
                raise ValueError(f"{text!r} is not a valid IP address") from None
        if not (text.isprintable() and 0 < len(text.encode()) < FIELD_SIZE):
            raise ValueError(f"{text[:80]!r} is not a name of 1 to {FIELD_SIZE - 1} printable characters")
        return cls(NAME, text.encode().lower())

    @classmethod
    def of_ip(cls, packed: bytes) -> Address:
        return cls(IPV4 if len(packed) == 4 else IPV6, packed)

    @classmethod
    def from_field(cls, kind: int, field: bytes) -> Address:
        return cls(kind, field[: IP_SIZES[kind]] if kind in IP_SIZES else field.partition(b"\0")[0].lower())

    @property
    def field(self) -> bytes:
        return self.value.ljust(FIELD_SIZE, b"\0")

    @property
    def is_ip(self) -> bool:
        return self.kind in IP_SIZES

    @property
    def is_link_local(self) -> bool:
        return self.kind == IPV6 and self.value.startswith(b"\xfe\x80")

    def __str__(self) -> str:
        if self.kind == IPV4:  # `ipaddress` takes five times as long, and a listing may have one for each peer.
            return "{}.{}.{}.{}".format(*self.value)
        return str(ip_address(self.value)) if self.is_ip else self.value.decode(errors="replace")
