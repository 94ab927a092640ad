"""A stand-in for systemd on a lab host: it holds the sockets, and starts the daemon and the keeper when told to.

It is for runs too large for the kernel tier, which has the real units under the real systemd.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from tests.lab import activator
from tests.lab.client import ACME_SOCKET, RDMACM_SOCKET, TCP_PORT
from tests.lab.daemons import resolves_itself
from tests.lab.fabric.host import Host
from tests.lab.waiting import wait_for

BACKLOG = 4096
RELEASE = "import sys; from acmd.keeper.main import release; sys.exit(release())"


class Service:
    def __init__(self, host: Host, *command: str) -> None:
        self.pid = 0
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(30)
        self._output = host.root / f"output-{command[0]}"
        with theirs, self._output.open("w") as output:
            host.start(sys.executable, "-I", activator.__file__, *command, stdin=theirs, stdout=output, stderr=output)

    def start(self, named_fds: Sequence[tuple[str, int]]) -> None:
        names, fds = zip(*named_fds, strict=True)
        socket.send_fds(self._channel, [":".join(names).encode()], fds)
        self.pid = int(self._channel.recv(16))

    def signal(self, number: int) -> None:
        assert self.pid
        os.kill(self.pid, number)

    def wait(self) -> int:
        status = int(self._channel.recv(16))
        self.pid = 0
        return status

    def end(self, number: int) -> int:
        with suppress(ProcessLookupError):
            self.signal(number)
        return self.wait()

    def output(self) -> str:
        return self._output.read_text()

    def close(self) -> None:
        if self.pid:
            self.end(signal.SIGKILL)
        self._channel.close()


class Units:
    def __init__(self, host: Host) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.host = host
        self.listeners = [self._listen(ACME_SOCKET, 0o666), self._listen(RDMACM_SOCKET, 0o666), host.open_socket()]
        self.listeners[-1].bind(("127.0.0.1", TCP_PORT))
        self.listeners[-1].listen(BACKLOG)
        self._keeper_listener: socket.socket | None = None
        self.keeper = Service(host, "acmd.keeper.main")
        self.daemon = Service(host, "acmd.main", "--systemd")

    def _listen(self, name: str, mode: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
        listener = self.host.open_socket(socket.AF_UNIX, kind)
        listener.bind(str(self.host.run_dir / name))
        (self.host.run_dir / name).chmod(mode)
        listener.listen(BACKLOG)
        return listener

    def start_keeper(self) -> None:
        self._keeper_listener = self._keeper_listener or self._listen("acmd-keeper.sock", 0o600, socket.SOCK_SEQPACKET)
        self.keeper.start([("acmd-keeper.socket", self._keeper_listener.fileno())])

    def launch_daemon(self) -> None:
        self.daemon.start([("acmd.socket", listener.fileno()) for listener in self.listeners])

    def start_daemon(self) -> None:
        self.launch_daemon()
        wait_for(self._serves, "the daemon")

    def _serves(self) -> bool:
        with suppress(ConnectionError):
            return resolves_itself(self.host)
        return False

    def stop_sockets(self) -> None:
        self.host.run(sys.executable, "-c", RELEASE, check=True)
        while self.listeners:
            self.listeners.pop().close()

    def close(self) -> None:
        self.daemon.close()
        self.keeper.close()
        for listener in filter(None, [*self.listeners, self._keeper_listener]):
            listener.close()
