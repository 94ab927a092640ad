"""usage: activator.py MODULE [ARGUMENT...]

Runs the module's `main` as systemd would, once for each packet of names and descriptors on standard input, and
answers with the pid and later the exit status. Each run is a fork, so that hundreds take little time.
"""

import fcntl
import importlib
import os
import socket
import sys

FIRST_FD = 3
MOST_FDS = 253


def become_service(names: str, fds: list[int]) -> None:
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, FIRST_FD + len(fds)) for fd in fds]
    for number, fd in enumerate(moved, FIRST_FD):
        os.dup2(fd, number)
        os.set_blocking(number, True)  # as systemd does, and so for every process that holds the socket
    os.closerange(FIRST_FD + len(fds), max(moved) + 1)
    os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(fds)), LISTEN_FDNAMES=names)


def main() -> int:
    del sys.argv[0]
    module = importlib.import_module(sys.argv[0])
    channel = socket.socket(fileno=0)
    while True:
        names, fds, _, _ = socket.recv_fds(channel, 65536, MOST_FDS)
        if not names:
            return 0
        if not (pid := os.fork()):
            channel.detach()
            become_service(names.decode(), fds)
            return module.main()
        for fd in fds:
            os.close(fd)
        channel.send(b"%d" % pid)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    sys.exit(main())
