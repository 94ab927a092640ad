"""A stand-in for systemd's descriptor store, in which a service leaves descriptors for its next process."""

import os
import socket
import threading
from pathlib import Path

MOST_FDS = 253  # the most that Linux passes in one message


class DescriptorStore:
    """Listens where the service's NOTIFY_SOCKET points. `held` has the name and number of each stored descriptor."""

    def __init__(self, address: Path) -> None:
        self.held: list[tuple[str, int]] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(address))
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def _listen(self) -> None:
        while True:
            message, fds, _, _ = socket.recv_fds(self._socket, 4096, MOST_FDS)
            if not message:
                return
            fields = dict(line.split("=", 1) for line in message.decode().splitlines())
            if "FDSTORE" in fields:
                self.held += [(fields["FDNAME"], fd) for fd in fds]
                continue
            if "FDSTOREREMOVE" in fields:
                self._remove(fields["FDNAME"])
            # The sender of BARRIER=1 waits for its descriptor to be closed.
            for fd in fds:
                os.close(fd)

    def _remove(self, name: str) -> None:
        for each in [each for each in self.held if each[0] == name]:
            os.close(each[1])
            self.held.remove(each)

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()
        for _, fd in self.held:
            os.close(fd)
