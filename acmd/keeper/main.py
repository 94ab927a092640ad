"""The `acm-keeper` command, which only systemd runs. Its name is one that `pkill acmd` does not match."""

from __future__ import annotations

import resource
import sys

from acmd.keeper import protocol
from acmd.keeper.keeper import Keeper
from acmd.keeper.systemd import inherited_sockets

_RELEASE_S = 3.0
_USAGE = "usage: acm-keeper [--release]\nIt is run by acmd-keeper.service and acmd.socket, and not by hand."


def main() -> int:
    if sys.argv[1:] == ["--release"]:
        return release()
    sockets = inherited_sockets()
    if sys.argv[1:] or not sockets:
        print(_USAGE, file=sys.stderr)
        return 2
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Keeper(sockets[0]).run()
    return 0


def release() -> int:
    """Return once the keeper has let go of the listeners."""
    try:
        with protocol.connect(protocol.KEEPER_SOCKET, _RELEASE_S) as link:
            protocol.send(link, protocol.RELEASE)
            protocol.receive(link)
    except (FileNotFoundError, ConnectionRefusedError):
        pass  # there is no keeper
    except OSError as error:
        print(f"acm-keeper: the keeper has not let go of the listeners: {error}", file=sys.stderr)
        return 1
    return 0
