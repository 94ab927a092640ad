"""A QEMU guest with no network, in which systemd is PID 1 and inside/agent.py runs our commands.

The guest's clock counts its instructions while it is busy, one to a nanosecond. So its timeouts, and the times that
the tests assert, mean the same on a slow or busy host as on a fast one.
"""

import json
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tests.kernel.image import INSIDE, Image
from tests.kernel.platforms import CHOSEN

HOST_PATIENCE_S = 400
# Without address randomisation, QEMU can reuse the code that it translated for an earlier process.
KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 norandmaps mitigations=off cryptomgr.notests init_on_alloc=0 audit=0 lsm=capability"
)


class Ended(Exception):
    """A program ended where it should have answered. A negative status is the signal that killed it."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the program ended with status {status}")
        self.status = status


class Guest:
    """The line to the agent in a booted guest. Every wait is by the guest's clock."""

    def __init__(self, channel: socket.socket, console: Path) -> None:
        self._channel = channel
        self._replies = channel.makefile()
        self._console = console
        self._receive()

    def call(self, *request: Any) -> Any:
        self._channel.sendall(f"{json.dumps(request)}\n".encode())
        return self._receive()

    def _receive(self) -> Any:
        try:
            return json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            console = self._console.read_text(errors="replace")[-4000:]
            raise RuntimeError(f"the guest stopped answering; its console ends:\n{console}") from error

    def run(self, command: str, *, check: bool = True, timeout_s: float = 60) -> str:
        """What a shell script prints. It stops at its first failing command."""
        result = self.call("run", command, timeout_s)
        assert not check or result["status"] == 0, f"{command}\nended with {result['status']}:\n{result['output']}"
        return result["output"].strip()

    def succeeds(self, command: str) -> bool:
        return self.call("run", command, 60)["status"] == 0

    def sleep(self, seconds: float) -> None:
        self.call("clock", seconds)

    def now(self) -> float:
        return self.call("clock", 0)

    def wait_until(self, condition: Callable[[], object], within_s: float = 10) -> None:
        deadline = self.now() + within_s
        while not condition():
            assert self.call("clock", 0.1) < deadline, f"still not so after {within_s} s"


class Program:
    """A process in the guest that answers each line with a line of JSON."""

    def __init__(self, guest: Guest, command: str) -> None:
        self._guest = guest
        self.pid = guest.call("start", f"exec {command}")

    def tell(self, line: str) -> None:
        self._guest.call("tell", self.pid, line)

    def hear(self, timeout_s: float = 20) -> Any:
        return json.loads(self._line(timeout_s))

    def rest(self) -> list[str]:
        """The lines, of any kind, that the program prints until it ends."""
        lines = []
        with suppress(Ended):
            while True:
                lines.append(self._line(20))
        return lines

    def _line(self, timeout_s: float) -> str:
        result = self._guest.call("hear", self.pid, timeout_s)
        if "silent" in result:
            raise TimeoutError(f"the program is still waiting after {timeout_s} s")
        if "status" in result:
            raise Ended(result["status"])
        return result["line"]

    def ask(self, line: str) -> Any:
        self.tell(line)
        return self.hear()

    def close(self) -> None:
        self._guest.call("stop", self.pid)


@contextmanager
def boot(image: Image, package: Path, console: Path) -> Iterator[Guest]:
    ours, theirs = socket.socketpair()
    ours.settimeout(HOST_PATIENCE_S)
    command = [*CHOSEN.qemu, "-accel", "tcg", "-icount", "shift=0,sleep=on", "-m", "1024"]
    command += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-kernel", image.kernel, "-initrd", image.initramfs, "-append", KERNEL_ARGUMENTS]
    command += ["-chardev", f"file,id=console,path={console}", "-chardev", f"socket,id=agent,fd={theirs.fileno()}"]
    shares = {"host": CHOSEN.userland(image.tree) / "usr", "package": package, "kernel": image.usr, "inside": INSIDE}
    for tag, path in shares.items():
        command += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"]
    with ours, subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]) as qemu:
        theirs.close()
        try:
            yield Guest(ours, console)
        finally:
            qemu.kill()
