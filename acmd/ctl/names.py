"""The names that acmctl shows beside peers' GIDs and LIDs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from acmd.ctl.connection import Daemon
from acmd.wire.control.entries import MOST_DESCRIPTIONS, GetNames, PeerName
from acmd.wire.control.protocol import ControlError

_GIDS_PER_REQUEST = 256  # well within the longest request


class Names:
    """The names of the peers that one command is about to show."""

    def __init__(self, daemon: Daemon, gids: Iterable[str | None], *, ask_sa_for: int = MOST_DESCRIPTIONS) -> None:
        """The SA is asked for the first `ask_sa_for` peers that have no name on this node."""
        self._found: dict[str | None, PeerName] = {}
        wanted = [gid for gid in dict.fromkeys(gids) if gid]
        with suppress(ControlError):  # What was asked for is still worth showing without names.
            if wanted:
                is_many = len(wanted) > _GIDS_PER_REQUEST
                command = GetNames((), all_known=True) if is_many else GetNames(tuple(wanted))
                self._found = {peer.gid: peer for peer in daemon.call(command)}
            unnamed = [gid for gid in wanted if gid not in self._found][:ask_sa_for]
            for start in range(0, len(unnamed), MOST_DESCRIPTIONS):
                command = GetNames(tuple(unnamed[start : start + MOST_DESCRIPTIONS]), ask_sa=True)
                self._found |= {peer.gid: peer for peer in daemon.call(command)}

    @classmethod
    def for_output(cls, daemon: Daemon, gids: Iterable[str | None], *, as_json: bool) -> Names:
        """JSON is for scripts, which may run often and on every node. So it gets only the names that cost no query."""
        return cls(daemon, gids, ask_sa_for=0 if as_json else MOST_DESCRIPTIONS)

    def of(self, gid: str | None) -> str | None:
        return self._found[gid].name if gid in self._found else None

    def is_switch(self, gid: str) -> bool:
        return gid in self._found and self._found[gid].is_switch


def with_name(shown: str, name: str | None) -> str:
    return f"{shown} ({name})" if name and name != shown else shown
