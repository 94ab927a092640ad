"""The names that acmctl shows beside peers' GIDs and LIDs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache as memoised

from acmd.ctl.connection import Daemon
from acmd.wire.control.entries import MOST_DESCRIPTIONS, GetNames, KnownNames
from acmd.wire.control.protocol import ControlError
from acmd.wire.ib import gid_text

_GIDS_PER_REQUEST = 256  # well within the longest request


@memoised
def gid_from_hex(digits: str) -> str:
    """A GID in its usual form. A listing has each peer's several times: with its addresses, paths and name."""
    return gid_text(bytes.fromhex(digits))


class Names:
    """The names of the peers that one command is about to show."""

    def __init__(self, daemon: Daemon, gids: Iterable[str | None], *, ask_sa_for: int = MOST_DESCRIPTIONS) -> None:
        """The SA is asked for the first `ask_sa_for` peers that have no name on this node."""
        self._daemon = daemon
        self._names: dict[str | None, str] = {}
        self._switches: set[str] = set()
        wanted = [gid for gid in dict.fromkeys(gids) if gid]
        with suppress(ControlError):  # What was asked for is still worth showing without names.
            if wanted:
                is_many = len(wanted) > _GIDS_PER_REQUEST
                self._ask(GetNames((), all_known=True) if is_many else GetNames(tuple(wanted)))
            unnamed = [gid for gid in wanted if gid not in self._names][:ask_sa_for]
            for start in range(0, len(unnamed), MOST_DESCRIPTIONS):
                self._ask(GetNames(tuple(unnamed[start : start + MOST_DESCRIPTIONS]), ask_sa=True))

    def _ask(self, command: GetNames) -> None:
        peers = self._daemon.call(command, on_item=self._note)
        self._names.update((peer.gid, peer.name) for peer in peers)
        self._switches.update(peer.gid for peer in peers if peer.is_switch)

    def _note(self, known: KnownNames) -> None:
        self._names.update(zip(map(gid_from_hex, known.gids), known.names, strict=True))

    @classmethod
    def for_output(cls, daemon: Daemon, gids: Iterable[str | None], *, as_json: bool) -> Names:
        """JSON is for scripts, which may run often and on every node. So it gets only the names that cost no query."""
        return cls(daemon, gids, ask_sa_for=0 if as_json else MOST_DESCRIPTIONS)

    def of(self, gid: str | None) -> str | None:
        return self._names.get(gid)

    def is_switch(self, gid: str) -> bool:
        return gid in self._switches


def with_name(shown: str, name: str | None) -> str:
    return f"{shown} ({name})" if name and name != shown else shown
