"""Programs that look up addresses through stock librdmacm, with SIGPIPE as C programs have it. Run on a lab host.

lookups.py ask                   looks up each address that it reads, and prints the path's GID, or null
lookups.py crowd IP=GID...       runs short programs, a few at a time, until its input ends; then prints their fates
"""

import ctypes
import json
import os
import random
import select
import signal
import socket
import sys
import time
from collections import Counter

from getaddrinfo import IBV_QPT_RC, RDMA_PS_TCP, AddrInfo

AT_ONCE = 4
HUNG_S = 20
FATES = {0: "served", 11: "refused", 12: "cut off", 13: "misled", -signal.SIGPIPE: "killed", -signal.SIGALRM: "hung"}
library = ctypes.CDLL("librdmacm.so.1")


def gid_of(ip: str) -> str | None:
    found = ctypes.POINTER(AddrInfo)()
    hints = AddrInfo(0, socket.AF_INET, IBV_QPT_RC, RDMA_PS_TCP)
    assert library.rdma_getaddrinfo(ip.encode(), b"7471", ctypes.byref(hints), ctypes.byref(found)) == 0
    route = found.contents.contents_of("route")
    library.rdma_freeaddrinfo(found)
    return socket.inet_ntop(socket.AF_INET6, route[16:32]) if route else None


def short_program(gids: dict[str, str]) -> int:
    """Its fate. It connects at its first lookup."""
    signal.alarm(HUNG_S)
    outcomes = []
    for _ in range(random.choice([3, 10, 100])):
        ip = random.choice(list(gids))
        outcomes.append(gid_of(ip))
        if outcomes[-1] not in (None, gids[ip]):
            return 13
        time.sleep(random.choice([0, 0, 0, 0.001]))
    if all(outcomes):
        return 0
    return 12 if any(outcomes) else 11


def crowd(gids: dict[str, str]) -> None:
    fates = Counter()
    running = 0
    print("{}", flush=True)
    while (go_on := not select.select([sys.stdin], [], [], 0)[0]) or running:
        if go_on and running < AT_ONCE:
            running += 1
            if not os.fork():
                os._exit(short_program(gids))
        else:
            status = os.waitstatus_to_exitcode(os.wait()[1])
            fates[FATES.get(status, status)] += 1
            running -= 1
    print(json.dumps(fates))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.argv[1] == "crowd":
        crowd(dict(word.split("=") for word in sys.argv[2:]))
    else:
        for line in sys.stdin:
            print(json.dumps(gid_of(line.strip())), flush=True)
