"""One request on the control socket: its arguments, checked, and the way to send items back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from acmd.serve.streams import LineStream
from acmd.wire.address import Address
from acmd.wire.control import USAGE, ControlError, encode_line
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid, parse_gid


class Target(NamedTuple):
    """A port as a user names it: by one of these."""

    address: Address | None = None
    gid: Gid = NO_GID
    lid: int = 0


def parse_target(text: str, subnet_prefixes: Iterable[bytes]) -> Target:
    """A GID looks like an IPv6 address. It is one if it has a local subnet's prefix, unless gid: or ip: says."""
    scheme, _, rest = text.partition(":")
    if scheme.lower() == "lid":
        try:
            lid = int(rest, 16 if rest[:2].lower() == "0x" else 10)
        except ValueError:
            lid = 0
        if lid not in UNICAST_LIDS:
            raise ValueError(f"{rest!r} is not a LID from 1 to {UNICAST_LIDS[-1]}")
        return Target(lid=lid)
    if scheme.lower() == "gid":
        return Target(gid=parse_gid(rest))
    if scheme.lower() == "ip":
        return Target(Address.parse(rest))
    address = Address.parse(rest if scheme.lower() == "name" else text)
    is_gid = address.is_ip and (address.is_link_local or address.value[:8] in subnet_prefixes)
    return Target(gid=address.value) if is_gid else Target(address)


class Call:
    def __init__(self, request: dict[str, Any], stream: LineStream) -> None:
        self._request, self._stream = request, stream

    def text(self, name: str) -> str | None:
        value = self._request.get(name)
        if not isinstance(value, str | None):
            raise ControlError(USAGE, f"{name} must be text")
        return value

    def number(self, name: str, limit: int) -> int | None:
        value = self._request.get(name)
        if value is not None and not (isinstance(value, int) and 0 <= value < limit):
            raise ControlError(USAGE, f"{name} must be a number from 0 to {limit - 1}")
        return value

    def flag(self, name: str) -> bool:
        return bool(self._request.get(name))

    def target(self, name: str, subnet_prefixes: Iterable[bytes]) -> Target | None:
        text = self.text(name)
        try:
            return None if text is None else parse_target(text, subnet_prefixes)
        except ValueError as error:
            raise ControlError(USAGE, str(error)) from None

    async def send_items(self, items: Iterable[object]) -> None:
        await self._stream.send(b"".join(encode_line(item=item) for item in items))

    async def send_progress(self, done: int, total: int) -> None:
        await self._stream.send(encode_line(progress=[done, total]))
