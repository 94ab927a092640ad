"""Kinds of case.

`run` gives the answer, and says whether it is of the kind that stock ibacm should give: a broken lab, on which both
daemons fail alike, must not count as agreement.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tests.lab.client import SUCCESS, Client
from tests.lab.conformance.views import Answer, View, exact
from tests.lab.fabric.host import Host
from tests.lab.programs import getaddrinfo_command

REPLY_SECONDS = 60  # only a daemon that is silent takes this long, however busy the machine is


@dataclass
class Raw:
    name: str
    requests: bytes | list[bytes]
    stock_status: int | None = SUCCESS  # of the last reply; None: anything but success
    view: View = exact

    def run(self, host: Host) -> tuple[Answer, bool]:
        requests = [self.requests] if isinstance(self.requests, bytes) else self.requests
        with Client(host, timeout_s=REPLY_SECONDS) as client:
            replies = [client.exchange(request) for request in requests]
        status = replies[-1][2] if len(replies[-1]) > 2 else None
        expected = status != SUCCESS if self.stock_status is None else status == self.stock_status
        return self.view(requests, replies), expected


@dataclass
class Program:
    name: str
    argv: list[str]
    stock_prints: str
    view: Callable[[str], str] = str

    def run(self, host: Host) -> tuple[Answer, bool]:
        done = host.run(*self.argv, timeout=REPLY_SECONDS)
        output = f"{done.stdout}{done.stderr}exit status {done.returncode}\n"
        return self.view(output), self.stock_prints in output


def acme(name: str, arguments: str, stock_prints: str, view: Callable[[str], str] = str) -> Program:
    return Program(f"ib_acme-{name}", ["ib_acme", *arguments.split()], stock_prints, view)


def rdmacm(name: str, stock_prints: str, node: object, **hints: object) -> Program:
    return Program(f"getaddrinfo-{name}", getaddrinfo_command(node, **hints), stock_prints)
